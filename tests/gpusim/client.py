"""Take a card's memory and time straight from the driver, for tests in which no framework is the subject."""

import ctypes
from pathlib import Path

ENV = {"PYTHONPATH": str(Path(__file__).parent)}  # lets a script import this module
_NAMES = {
    1: "CUDA_ERROR_INVALID_VALUE",
    2: "CUDA_ERROR_OUT_OF_MEMORY",
    46: "CUDA_ERROR_DEVICE_UNAVAILABLE",
    700: "CUDA_ERROR_ILLEGAL_ADDRESS",
    810: "CUDA_ERROR_MPS_CLIENT_TERMINATED",
    999: "CUDA_ERROR_UNKNOWN",
}


def hold(nbytes=1, device=0):
    """Open a context and allocate. The memory is held until the process ends."""
    cuda, context = _open(device)
    pointer = ctypes.c_uint64()
    _check(
        cuda.cuCtxSetCurrent(context) or cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(nbytes))
    )


def work(seconds, device=0, share=1.0):
    """Open a context and need the card for that long. It takes longer while others need the card too.

    Clients of MPS overlap, as far as their shares of the card allow.
    """
    cuda, context = _open(device)
    _check(cuda.gpusimWork(context, ctypes.c_double(seconds), ctypes.c_double(share)))


def fault(device=0):
    """Read an illegal address. Under MPS, the card's other clients fail too."""
    cuda, context = _open(device)
    _check(cuda.gpusimFault(context))


def _open(device):
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    _check(cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    return cuda, context


def _check(code):
    if code:
        raise RuntimeError(_NAMES.get(code, f"CUDA error {code}"))
