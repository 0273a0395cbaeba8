"""JAX. It reads its memory settings from the environment when it first touches a device."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from isolate import Backend, Fault, Settings, Usage

from .common import is_users

_UNITS = {"bytes": 0, "KiB": 10, "MiB": 20, "GiB": 30}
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
        if settings.memory_limit:
            variables |= {
                "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
                "XLA_CLIENT_MEM_FRACTION": f"{settings.memory_limit / settings.memory_total:.6f}",
                "XLA_PYTHON_CLIENT_MEM_FRACTION": None,  # JAX refuses to have both
                "XLA_PYTHON_CLIENT_ALLOCATOR": None,  # the other allocators ignore the fraction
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
        if not settings.memory_limit:
            _open_whole_card()

    def capture(self) -> Any:
        import jax

        values = jax.config.values.items()
        state: dict[Any, Any] = {name: value for name, value in values if not _PER_PROCESS.search(name)}
        nodes = jax._src.tree_util._registry.items()
        return state | {kind: entry[:2] for kind, entry in nodes if is_users(kind) and _is_unimportable(kind)}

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
        if self._settings.gpus and _is_started() and jax.default_backend() == "cpu":
            self._settings.warn(
                f"Trials were given a GPU, but JAX {jax.__version__} found none and ran on the CPU. "
                "Install JAX with its CUDA extra, or pass devices='cpu'."
            )

    def usage(self) -> Usage | None:
        import jax

        stats = [device.memory_stats() for device in jax.local_devices()] if _is_started() else []
        peaks = [entry["peak_bytes_in_use"] for entry in stats if entry and "peak_bytes_in_use" in entry]
        return Usage(max(peaks)) if peaks else None

    def diagnose(self, error: BaseException) -> Fault | None:
        if type(error).__name__ not in ("JaxRuntimeError", "XlaRuntimeError", "ValueError"):
            return None
        if "jax" not in sys.modules or not (text := str(error)).startswith("RESOURCE_EXHAUSTED"):
            return None
        if not _is_started() or sys.modules["jax"].default_backend() == "cpu":
            return Fault("host_memory")
        asked = re.search(r"allocate (\d+(?:\.\d+)?) ?(bytes|[KMG]iB)", text)
        return Fault("gpu_memory", int(float(asked[1]) * 2 ** _UNITS[asked[2]]) if asked else 0)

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


def _open_whole_card() -> None:
    """Change JAX's defaults, not the user's settings: it would take 75% at once and never more.

    A trial retried alone would then have less than under its last cap, and every reading would be 75%.
    """
    client: Any = sys.modules.get("jaxlib.xla_client")
    if options := getattr(client, "generate_pjrt_gpu_plugin_options", None):
        defaults = {"preallocate": False, "memory_fraction": 0.95}
        client.generate_pjrt_gpu_plugin_options = lambda: defaults | dict(options())


def _is_started() -> bool:
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))
