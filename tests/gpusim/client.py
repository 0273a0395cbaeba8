"""Take GPU memory straight from the CUDA driver, for tests in which no framework is the subject."""

import ctypes
from pathlib import Path

ENV = {"PYTHONPATH": str(Path(__file__).parent)}  # lets a script import this module
_NAMES = {2: "CUDA_ERROR_OUT_OF_MEMORY", 46: "CUDA_ERROR_DEVICE_UNAVAILABLE", 999: "CUDA_ERROR_UNKNOWN"}


def hold(nbytes=1, device=0):
    """Open a context and allocate. The memory is held until the process ends."""
    cuda, context, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    code = (
        cuda.cuInit(0)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        or cuda.cuCtxSetCurrent(context)
        or cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(nbytes))
    )
    if code:
        raise RuntimeError(_NAMES.get(code, f"CUDA error {code}"))
