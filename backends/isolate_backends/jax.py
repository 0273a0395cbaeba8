"""JAX. It reads its memory settings from the environment when it first touches a device."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from isolate import Backend, Fault, Settings, Usage

from . import xla
from .common import CapBreakers, is_users

_CAP_BREAKERS = CapBreakers("XLA_PYTHON_CLIENT_ALLOCATOR", "TF_FORCE_UNIFIED_MEMORY")
_PER_PROCESS = re.compile(r"platform|visible_devices|num_cpu_devices|backend|default_device|collectives")


class JaxBackend(Backend):
    name = "jax"
    module = "jax"
    variables = dict.fromkeys(("JAX_ENABLE_X64",))
    carries = ("jax.*config.update", "jax.*config.parse_flags_with_absl", "jax.*tree_util.register_*")
    _settings = Settings()

    def environment(self, settings: Settings) -> Mapping[str, str | None]:
        variables: dict[str, str | None] = {}
        if settings.threads and "PJRT_NPROC" not in os.environ:
            variables["PJRT_NPROC"] = str(settings.threads)
        # Without it, jax.distributed.initialize picks the card that has the number of Slurm's task.
        if settings.gpus and settings.world_size > 1:
            variables["JAX_LOCAL_DEVICE_IDS"] = str(settings.rank)
        elif settings.gpus and "SLURM_LOCALID" in os.environ:
            variables["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, range(len(settings.gpus))))
        if settings.memory_limit or settings.measuring:
            # Growth takes regions that cannot be joined, so less fits.
            variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false" if settings.measuring else "true"
        if settings.memory_limit:
            variables |= _CAP_BREAKERS.remove() | {
                "XLA_CLIENT_MEM_FRACTION": f"{settings.memory_limit / settings.memory_total:.6f}",
                "XLA_PYTHON_CLIENT_MEM_FRACTION": None,  # JAX refuses to have both
            }
        return variables

    def configure(self, settings: Settings) -> None:
        import jax

        self._settings = settings
        if not settings.gpus:
            jax.config.update("jax_platforms", "cpu")
            return
        if settings.world_size > 1:
            jax.config.update("jax_cuda_visible_devices", str(settings.rank))

    def chosen_gpus(self) -> Sequence[int]:
        import jax

        device = jax.config.values.get("jax_default_device")
        return [device.id] if getattr(device, "platform", "") == "gpu" else []

    def capture(self) -> Any:
        import jax

        values = jax.config.values.items()
        state: dict[Any, Any] = {name: value for name, value in values if not _PER_PROCESS.search(name)}
        nodes = jax._src.tree_util._registry.items()
        return state | {kind: entry[:2] for kind, entry in nodes if is_users(kind) and _is_unimportable(kind)}

    def inputs(self, names: Collection[str]) -> Mapping[str, Any]:
        import jax

        wanted = ("enable_x64", "default_matmul_precision", "default_prng_impl", "threefry_partitionable")
        return {name: jax.config.values.get(f"jax_{name}") for name in wanted}

    def restore(self, state: Any) -> None:
        import jax

        values = jax.config.values
        for key, value in state.items():
            if isinstance(key, str):
                if key in values and value != values[key]:
                    jax.config.update(key, value)
            elif key not in jax._src.tree_util._registry:
                _register_node(key, *value)

    def finish(self) -> None:
        import jax

        # Not at import: TensorFlow imports JAX too, in trials that never use it.
        if not (self._settings.gpus and is_started()):
            return
        _CAP_BREAKERS.mention(self._settings)
        if jax.default_backend() == "cpu":
            self._settings.warn(
                f"Trials were given a GPU, but JAX {jax.__version__} found none and ran on the CPU. "
                "Install JAX with its CUDA extra, or pass devices='cpu'."
            )

    def usage(self) -> Usage | None:
        import jax

        stats = [device.memory_stats() for device in jax.local_devices()] if is_started() else []
        stats = [entry for entry in stats if entry and "peak_bytes_in_use" in entry]
        if not stats:
            return None
        held = max(entry.get("pool_bytes", 0) for entry in stats)  # not every allocator has a pool
        return Usage(max(entry["peak_bytes_in_use"] for entry in stats), held if held > 0 else None)

    def diagnose(self, error: BaseException) -> Fault | None:
        text = str(error)
        own = type(error).__name__ in ("JaxRuntimeError", "XlaRuntimeError", "ValueError")
        if not (own and "jax" in sys.modules and text.startswith("RESOURCE_EXHAUSTED")):
            return xla.diagnose(text)
        if not is_started() or sys.modules["jax"].default_backend() == "cpu":
            return Fault("host_memory")
        return xla.exhausted(text)

    def diagnose_output(self, text: str) -> Fault | None:
        return xla.diagnose(text)

    def reduce(self, obj: Any, returning: bool) -> Any:
        import jax
        import numpy

        # Rebuilding a JAX array would start JAX in the caller, which takes most of a GPU.
        if returning and isinstance(obj, jax.Array):
            is_key = jax.dtypes.issubdtype(obj.dtype, jax.dtypes.prng_key)
            return numpy.array, (numpy.asarray(jax.random.key_data(obj) if is_key else obj),)
        return NotImplemented

    def allocate(self, nbytes: int, on_gpu: bool) -> None:
        import jax
        import numpy

        if on_gpu and jax.default_backend() == "cpu":
            raise RuntimeError("JAX finds no GPU: install it with its CUDA extra")
        jax.device_put(numpy.zeros(nbytes // 4, "float32")).block_until_ready()


def _is_unimportable(kind: type) -> bool:
    """Any other class is registered again when its module is imported."""
    return kind.__module__ == "__main__" or "<locals>" in kind.__qualname__


def _register_node(kind: Any, flatten: Any, unflatten: Any) -> None:
    """Register it in the way that the caller did, which decides what its leaves are called."""
    from jax import tree_util

    given = inspect.getclosurevars(flatten).nonlocals if inspect.isfunction(flatten) else {}
    with_keys = given.get("flatten_with_keys") or getattr(kind, "tree_flatten_with_keys", None)
    if {"data_fields", "meta_fields"} <= given.keys():
        data, meta = given["data_fields"], given["meta_fields"]
        dropped = [name for name in getattr(kind, "__dataclass_fields__", ()) if name not in (*data, *meta)]
        tree_util.register_dataclass(kind, data, meta, dropped)
    elif with_keys:
        tree_util.register_pytree_with_keys(kind, with_keys, unflatten, flatten)
    else:
        tree_util.register_pytree_node(kind, flatten, unflatten)


def is_started() -> bool:
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))
