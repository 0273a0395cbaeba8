"""TensorFlow."""

from __future__ import annotations

import contextlib
import importlib
import os
import random
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from isolate import Backend, Fault, Settings, Usage

from . import xla
from .common import CapBreakers, reveal_opening

_MIB = 1 << 20
_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
_CAP_BREAKERS = CapBreakers("TF_GPU_ALLOCATOR")
# For a copy to the GPU, and for the first operation's own kilobyte.
_NO_ROOM = ("Dst tensor is not initialized", "Failed to allocate scratch buffer for device")
_LARGER = "A trial asked TensorFlow for more GPU memory than its cap. The cap stays."


class TensorFlowBackend(Backend):
    name = "tensorflow"
    module = "tensorflow"
    variables = dict.fromkeys(("TF_USE_LEGACY_KERAS", "TF_DETERMINISTIC_OPS"))
    carries = (
        "tensorflow.*seed",
        "tensorflow.*enable_op_determinism",
        "tensorflow.*enable_tensor_float_32_execution",
        "tensorflow.*keras.*set_global_policy",
        "tensorflow.*keras.*set_floatx",
        "tensorflow.*keras.*register_keras*",
        "tensorflow.*set_verbosity",
        "tensorflow.*set_soft_device_placement",
        "tensorflow.*set_jit",
        "tensorflow.*set_memory_growth",
        "tensorflow.*set_visible_devices",
    )
    per_process = ("tensorflow.*_device_configuration", "tensorflow.*_parallelism_threads")
    _takes_its_cap = _is_capped = False

    def environment(self, settings: Settings) -> Mapping[str, str | None]:
        if settings.memory_limit:
            # Nothing caps TensorFlow in a program that the trial starts. Growing, it spares the neighbours.
            return {_GROWTH: "true"} | _CAP_BREAKERS.remove()
        return {_GROWTH: "true"} if settings.measuring else {}

    def configure(self, settings: Settings) -> None:
        import tensorflow as tf

        if settings.threads:
            if "TF_NUM_INTRAOP_THREADS" not in os.environ:
                tf.config.threading.set_intra_op_parallelism_threads(settings.threads)
            if "TF_NUM_INTEROP_THREADS" not in os.environ:
                tf.config.threading.set_inter_op_parallelism_threads(min(2, settings.threads))
        self._is_capped = bool(settings.memory_limit)
        if settings.gpus:
            at_once = bool(settings.memory_limit) and not settings.measuring
            self._takes_its_cap = _at_first_use(settings, at_once) and at_once

    def seed(self, seed: int) -> None:
        import tensorflow as tf

        tf.random.set_seed(seed)
        generators = sys.modules.get("tensorflow.python.ops.stateful_random_ops")
        if generators and hasattr(generators, "global_generator"):
            # Made at first use, since making it starts the runtime. Unseeded it would ignore `seed`.
            def get_global_generator() -> Any:
                if generators.global_generator is None:
                    with tf.init_scope():
                        tf.random.set_global_generator(tf.random.Generator.from_seed(seed))
                return generators.global_generator

            tf.random.set_global_generator(None)
            tf.random.get_global_generator = get_global_generator

    def save_random(self) -> Callable[[], object]:
        import tensorflow as tf

        seed, stream = _global_seed(), _seed_stream()
        state = stream and stream.getstate()
        generators = sys.modules.get("tensorflow.python.ops.stateful_random_ops")
        generator, getter = getattr(generators, "global_generator", None), tf.random.get_global_generator

        def restore() -> None:
            if _seed_stream() is not stream:  # it has been seeded
                tf.random.set_seed(seed)
                tf.random.set_global_generator(generator)
                tf.random.get_global_generator = getter
            if state:
                _seed_stream().setstate(state)

        return restore

    def random_state(self) -> Any:
        seed, stream = _global_seed(), _seed_stream()
        if seed is None or stream is None or stream.getstate() == random.Random(seed).getstate():
            return seed
        return seed, stream.getstate()

    def advance_random(self) -> None:
        if stream := _seed_stream():
            stream.random()

    def chosen_gpus(self) -> Sequence[int]:
        import tensorflow as tf

        if not (visible := _visible_gpus()) or visible == (present := tf.config.list_physical_devices("GPU")):
            return ()
        return [present.index(gpu) for gpu in visible]

    def reveal_files(self) -> None:
        if module := sys.modules.get("tensorflow.python.checkpoint.checkpoint"):
            reveal_opening(module.TrackableSaver, lambda *_, **__: os.O_WRONLY, method="save")

    def capture(self) -> Any:
        import tensorflow as tf

        config = sys.modules.get("tensorflow.python.framework.config")
        return {
            "tf32": tf.config.experimental.tensor_float_32_execution_enabled(),
            "deterministic": getattr(config, "is_op_determinism_enabled", bool)(),
            "eager": tf.config.functions_run_eagerly(),
            "soft placement": tf.config.get_soft_device_placement(),
            "jit": tf.config.optimizer.get_jit(),
            "hidden": _visible_gpus() == [] and bool(tf.config.list_physical_devices("GPU")),
            "growth": any((getattr(_eager_context(), "_memory_growth_map", None) or {}).values()),
        }

    def inputs(self, names: Collection[str]) -> Mapping[str, Any]:
        return {name: self.capture()[name] for name in ("tf32", "deterministic", "jit")}

    def restore(self, state: Any) -> None:
        import tensorflow as tf

        tf.config.experimental.enable_tensor_float_32_execution(state["tf32"])
        tf.config.run_functions_eagerly(state["eager"])
        if state["soft placement"] != tf.config.get_soft_device_placement():
            tf.config.set_soft_device_placement(state["soft placement"])
        if state["hidden"] and not is_started():
            tf.config.set_visible_devices([], "GPU")
        elif state["growth"] and not is_started() and not self._is_capped:
            for gpu in tf.config.list_physical_devices("GPU"):
                tf.config.experimental.set_memory_growth(gpu, True)
        if state["jit"]:
            tf.config.optimizer.set_jit(state["jit"])
        if state["deterministic"]:
            tf.config.experimental.enable_op_determinism()

    def begin(self) -> None:
        import tensorflow as tf

        for name in _gpus_in_use():
            tf.config.experimental.reset_memory_stats(name)

    def usage(self) -> Usage | None:
        import tensorflow as tf

        peaks = [tf.config.experimental.get_memory_info(name)["peak"] for name in _gpus_in_use()]
        if not peaks:
            return None
        # TensorFlow tells what is in use, never what it has taken. That is known only if it took its cap.
        gpus = tf.config.get_visible_devices("GPU") if self._takes_its_cap and all(peaks) else []
        parts = [tf.config.get_logical_device_configuration(gpu) for gpu in gpus]
        held = [int(sum(part.memory_limit for part in each) * _MIB) for each in parts]
        return Usage(max(peaks), max(held, default=None))

    def diagnose(self, error: BaseException) -> Fault | None:
        return self.diagnose_output(f"{type(error).__name__}: {error}")

    def diagnose_output(self, text: str) -> Fault | None:
        if any(sign in text for sign in _NO_ROOM):
            return xla.exhausted()
        if found := re.search(
            r"ResourceExhaustedError: (.*(OOM|memory|allocat|command buffer).*)", text, re.DOTALL
        ):
            cause = found[1]
            on_host = re.search(r"by allocator (mkl)?cpu", cause) or ("CPU:" in cause and "GPU" not in cause)
            return Fault("host_memory") if on_host else xla.exhausted(cause)
        return xla.diagnose(text)

    def reduce(self, obj: Any, returning: bool) -> Any:
        import tensorflow as tf

        if isinstance(obj, tf.types.experimental.PolymorphicFunction) and hasattr(obj, "python_function"):
            # Once called, it holds graphs that cannot be pickled. The worker traces its own.
            options = {
                "input_signature": obj.input_signature,
                "jit_compile": getattr(obj, "_jit_compile", None),
                "autograph": getattr(obj, "_autograph", True),
                "reduce_retracing": getattr(obj, "_reduce_retracing", False),
            }
            return _function, (obj.python_function, options)
        if returning and isinstance(obj, (tf.Tensor, tf.Variable)) and hasattr(obj, "numpy"):
            # Rebuilding even one tensor would start TensorFlow in the caller, on every GPU.
            return _same, (obj.numpy(),)
        if returning and isinstance(obj, (tf.Operation, tf.Graph)):  # inside an exception
            return _same, (None,)
        return NotImplemented

    def allocate(self, nbytes: int, on_gpu: bool) -> None:
        import numpy
        import tensorflow as tf

        if on_gpu and not tf.config.list_logical_devices("GPU"):
            raise RuntimeError("TensorFlow finds no GPU: install tensorflow[and-cuda]")
        with tf.device("GPU:0" if on_gpu else "CPU:0"):
            tf.identity(tf.constant(numpy.zeros(nbytes // 4, "float32")))

    def is_generator(self, obj: Any) -> bool:
        import tensorflow as tf

        return isinstance(obj, tf.random.Generator)


def _eager_context() -> Any:
    module = sys.modules.get("tensorflow.python.eager.context")
    return module.context() if module else None


def _global_seed() -> int | None:
    return getattr(_eager_context(), "_seed", None)


def _seed_stream() -> Any:
    """Return the generator from which each operation gets its seed, or None."""
    return getattr(_eager_context(), "_rng", None)


def _visible_gpus() -> list[Any] | None:
    """Return None unless the program has looked at its devices. Looking would start the driver."""
    import tensorflow as tf

    has_looked = getattr(_eager_context(), "_physical_devices", None) is not None
    return list(tf.config.get_visible_devices("GPU")) if has_looked else None


def is_started() -> bool:
    return bool(getattr(_eager_context(), "_initialized", False))


def _gpus_in_use() -> list[str]:
    import tensorflow as tf

    return [gpu.name for gpu in tf.config.list_logical_devices("GPU")] if is_started() else []


@contextlib.contextmanager
def _without_growth() -> Iterator[None]:
    """Hide the variable from a starting runtime. Growth takes regions that cannot be joined, so less fits."""
    process = importlib.import_module(os.name)  # below `os`, which keeps a trial from changing it
    process.unsetenv(_GROWTH)
    try:
        yield
    finally:
        process.putenv(_GROWTH, "true")


def _at_first_use(settings: Settings, at_once: bool) -> bool:
    """Pin just before the runtime starts: until then the trial's own device set-up is still legal.

    With `at_once` the runtime takes its whole cap. Return False if this release can only be pinned now.
    """
    import tensorflow as tf

    context = _eager_context()
    if not hasattr(context, "ensure_initialized") or not hasattr(context, "_initialized"):
        _pin(settings)
        return False
    start, set_limits = context.ensure_initialized, context.set_logical_device_configuration

    def too_late(gpu: Any, limits: Any) -> None:
        if gpu.device_type != "GPU":
            set_limits(gpu, limits)
        elif (
            settings.memory_limit and sum(part.memory_limit for part in limits) * _MIB > settings.memory_limit
        ):
            settings.warn(_LARGER)

    def ensure_initialized() -> None:
        first = context.ensure_initialized is ensure_initialized
        with _without_growth() if first and at_once else contextlib.nullcontext():
            if first:
                _pin(settings)
                # The usual first lines of a script would now raise, in a reused process for instance.
                context.set_memory_growth = lambda gpu, enable: None
                context.set_logical_device_configuration = too_late
                context.ensure_initialized = start
            start()

    context.ensure_initialized = ensure_initialized
    open_session = tf.compat.v1.Session.__init__

    def open_session_within_cap(*args: Any, **kwargs: Any) -> None:
        context.ensure_initialized()  # makes the process's one GPU allocator, with our limit
        open_session(*args, **kwargs)

    tf.compat.v1.Session.__init__ = open_session_within_cap
    return True


def _pin(settings: Settings) -> None:
    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU")
    if not gpus:
        why = (
            "cannot load CUDA's libraries or driver"
            if tf.test.is_built_with_cuda()
            else "is built without CUDA"
        )
        settings.warn(
            f"Trials were given a GPU, but TensorFlow {tf.__version__} {why} and runs on the CPU. "
            "Install tensorflow[and-cuda], or pass devices='cpu'."
        )
        return
    visible = tf.config.get_visible_devices("GPU")  # a trial may have hidden them on purpose
    if settings.world_size > 1:
        visible = [gpu for gpu in gpus[settings.rank :][:1] if gpu in visible]
    tf.config.set_visible_devices(visible, "GPU")
    if not settings.memory_limit:
        return
    _CAP_BREAKERS.mention(settings)
    cap = settings.memory_limit // _MIB
    for gpu in visible:
        own = [part.memory_limit for part in tf.config.get_logical_device_configuration(gpu) or ()]
        if sum(own) > cap:
            settings.warn(_LARGER)
            own = [limit * cap // sum(own) for limit in own]
        limits = [tf.config.LogicalDeviceConfiguration(memory_limit=limit) for limit in own or [cap]]
        tf.config.set_logical_device_configuration(gpu, limits)


def _function(python_function: Any, options: dict[str, Any]) -> Any:
    import tensorflow as tf

    return tf.function(python_function, **options)


def _same(value: Any) -> Any:
    return value
