"""The driver's own ways of saying that memory ran out or that a GPU is broken."""

from __future__ import annotations

import re

from isolate._backend import Fault

# Only errors that belong to one GPU: an illegal address or a failed launch is usually the program's bug.
_HARDWARE = re.compile(
    r"uncorrectable (ECC|NVLink)|ECC_?UNCORRECTABLE|NVLINK_?UNCORRECTABLE|fallen off the bus|GPU is lost"
    r"|no kernel image is available|CUDA_ERROR_NO_BINARY_FOR_GPU"  # too old or too new for this build
    r"|device\(s\) is/are busy or unavailable|devices are busy or unavailable"
    r"|CUDA_ERROR_DEVICE_UNAVAILABLE|cudaErrorDevicesUnavailable",
    re.IGNORECASE,
)
_REFUSED_BY_DRIVER = re.compile(
    r"(CUDA|HIP)( driver)? error: out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|CU(BLAS|DNN|SOLVER|SPARSE|FFT)_(STATUS_)?ALLOC_FAILED|DEVICE_ALLOCATION_FAILED"
    r"|Out of memory allocating [\d,]+ bytes \(allocated so far"  # CuPy's, which is a MemoryError
    r"|Cuda failure( 2)? 'out of memory'|Failed to CUDA calloc"  # NCCL's
    r"|\[CUDA\]: out of memory|Status: out of memory"  # CUDA's own words, as compilers pass them on
)
_REFUSED_BY_ALLOCATOR = re.compile(r"(CUDA|HIP) out of memory")
# A library that found no room for its handle, or a broken installation.
_PERHAPS_REFUSED = re.compile(r"CU(BLAS|DNN)_STATUS_NOT_INITIALIZED")
_FAULTS = {
    _HARDWARE: Fault("hardware"),
    _REFUSED_BY_DRIVER: Fault("gpu_memory", by_driver=True),
    _REFUSED_BY_ALLOCATOR: Fault("gpu_memory"),
    _PERHAPS_REFUSED: Fault("gpu_memory", certain=False, by_driver=True),
}

UNCONFIRMED = "MPS does not confirm that this trial was its client"
# Under MPS one client's fatal fault, or its sudden death, reaches all on its GPU. Nothing says whose it was.
_SHARED = re.compile(
    r"illegal (memory access|instruction|address)|misaligned address|unspecified launch failure|error: unknown error"
    r"|CUDA_ERROR_(ILLEGAL_|MISALIGNED_|LAUNCH_FAILED|UNKNOWN|MPS_)|cudaError(Illegal|Misaligned|LaunchFailure|Mps)"
    r"|MPS (client|server)"
)
_NO_SUCH_GPU = re.compile(r"invalid device ordinal|CUDA_ERROR_INVALID_DEVICE|on CUDA device \d+ but")


def advice_on(text: str) -> str:
    if not _NO_SUCH_GPU.search(text):
        return ""
    return (
        "A trial sees only its own GPU, which is cuda:0 there. Fix: use isolate.device() in place of a GPU's "
        "number, and choose GPUs with devices=."
    )


def may_be_shared(text: str) -> bool:
    return bool(_SHARED.search(text))


def of_text(text: str) -> Fault | None:
    return next((fault for pattern, fault in _FAULTS.items() if pattern.search(text)), None)


def of_exception(error: BaseException) -> Fault | None:
    return of_text(str(error)) or (Fault("host_memory") if isinstance(error, MemoryError) else None)
