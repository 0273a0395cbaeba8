"""All that is NVIDIA's: NVML, which GPUs are visible, readings and bookings."""

import contextlib
import os

from .. import _context
from .._public import public

_CUDA_NOT_INITIALIZED = 3


def has_started_cuda() -> bool:
    import ctypes

    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)
    return False


@public
def device() -> str:
    """Return the device to compute on: "cuda:0", "cuda:<local rank>" or "cpu"."""
    if _context.worker:
        return f"cuda:{_context.worker.context.rank}" if _context.worker.context.gpus else "cpu"
    from .visibility import devices  # it loads NVML, which no worker needs

    return "cuda:0" if devices() else "cpu"
