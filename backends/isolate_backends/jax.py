"""JAX. It reads its memory settings from the environment when it first touches a device."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from isolate import Backend, Fault, Settings, Usage

_UNITS = {"bytes": 0, "KiB": 10, "MiB": 20, "GiB": 30}
_CARRIED = ("jax_enable_x64", "jax_default_matmul_precision", "jax_debug_nans", "jax_default_prng_impl")


class JaxBackend(Backend):
    name = "jax"
    module = "jax"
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

        return {name: jax.config.values[name] for name in _CARRIED if name in jax.config.values}

    def restore(self, state: Any) -> None:
        import jax

        for name, value in state.items():
            if value != jax.config.values[name]:
                jax.config.update(name, value)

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
