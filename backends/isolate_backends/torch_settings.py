"""PyTorch's global settings, which follow the caller into its trials."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

_entered: list[Any] = []  # a mode ends when its object is dropped
# With these values they are no input of a result, so records that do not name them stay valid.
USUAL = {"math reduction": False, "blas": "cublas"}


def read() -> dict[str, Any]:
    state = {}
    for name, (getter, _) in _settings().items():
        # Some are missing in older releases, or raise once old and new precision switches were mixed.
        with contextlib.suppress(RuntimeError, AttributeError, TypeError):
            state[name] = getter()
    return state


def write(state: dict[str, Any]) -> None:
    settings, now = _settings(), read()
    for name, value in state.items():
        if value != now.get(name):
            settings[name][1](value)


def default_device() -> Any:
    """Return the device that the program has set, or None. `get_default_device` would start CUDA."""
    import torch

    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in modes[::-1] if type(mode).__name__ == "DeviceContext"), None)


def _settings() -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """Return how to read and how to write each global setting."""
    import torch

    def attribute(holder: Any, name: str) -> Any:
        return functools.partial(getattr, holder, name), functools.partial(setattr, holder, name)

    def device_type() -> str | None:
        if getattr(torch._C, "_get_default_device", str)() == "cuda":  # from set_default_tensor_type
            return "cuda"
        return getattr(default_device(), "type", None)

    def enter(context: Any) -> None:
        _entered.append(context)
        context.__enter__()

    def autocast(kind: str) -> Any:
        return (
            lambda: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)),
            lambda state: (
                torch.set_autocast_enabled(kind, state[0]),
                torch.set_autocast_dtype(kind, state[1]),
            ),
        )

    cuda, printing, saving = torch.backends.cuda, torch._tensor_str.PRINT_OPTS, torch.serialization
    return {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "device": (device_type, torch.set_default_device),
        "inference": (torch.is_inference_mode_enabled, lambda on: enter(torch.inference_mode(on))),
        "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
        "anomalies": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "determinism": (torch.get_deterministic_debug_mode, _set_determinism),
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "printing": (lambda: dict(vars(printing)), vars(printing).update),
        "sharing": (torch.multiprocessing.get_sharing_strategy, torch.multiprocessing.set_sharing_strategy),
        "safe globals": (
            lambda: [
                each
                for each in saving.get_safe_globals()
                if not str(getattr(each, "__module__", "")).startswith("torch")
            ],
            lambda state: saving.add_safe_globals(state),
        ),
        "math reduction": (
            lambda: cuda.fp16_bf16_reduction_math_sdp_allowed(),
            lambda on: cuda.allow_fp16_bf16_reduction_math_sdp(on),
        ),
        "blas": (lambda: cuda.preferred_blas_library().name.lower(), _set_blas),
        "autocast cache": (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        **{f"autocast {kind}": autocast(kind) for kind in ("cpu", "cuda")},
        **{
            name: attribute(torch.backends.cudnn, name)
            for name in ("benchmark", "deterministic", "enabled", "allow_tf32")
        },
        **{
            kernel: (getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp"))
            for kernel in ("flash", "math", "mem_efficient", "cudnn")
            if hasattr(cuda, f"{kernel}_sdp_enabled")
        },
    }


def _set_blas(name: str) -> None:
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the call is experimental, which the caller has heard
        torch.backends.cuda.preferred_blas_library(name)


def _set_determinism(mode: int) -> None:
    import torch

    torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)
