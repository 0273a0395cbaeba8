"""The driver's own ways of saying that memory ran out or that a GPU is broken."""

from __future__ import annotations

import re

from .._backend import Fault

# Only errors that no program can cause: an illegal address or a failed launch is usually a bug.
_HARDWARE = re.compile(
    r"uncorrectable (ECC|NVLink)|ECC_?UNCORRECTABLE|NVLINK_?UNCORRECTABLE|fallen off the bus|GPU is lost",
    re.IGNORECASE,
)
_GPU_MEMORY = re.compile(
    r"(CUDA|HIP)( error:| driver error:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|CU(BLAS|DNN|SOLVER|SPARSE|FFT)_(STATUS_)?ALLOC_FAILED|DEVICE_ALLOCATION_FAILED"
    r"|Out of memory allocating [\d,]+ bytes \(allocated so far"  # CuPy's, which is a MemoryError
)


def of_text(text: str) -> Fault | None:
    if _HARDWARE.search(text):
        return Fault("hardware")
    return Fault("gpu_memory") if _GPU_MEMORY.search(text) else None


def of_exception(error: BaseException) -> Fault | None:
    try:
        fault = of_text(str(error))
    except Exception:
        return None
    return fault or (Fault("host_memory") if isinstance(error, MemoryError) else None)
