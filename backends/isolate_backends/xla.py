"""How XLA, which is under both TensorFlow and JAX, says that memory ran out."""

from __future__ import annotations

import re

from isolate import Fault, current

from .common import requested

# Both need memory, and report the lack of it as their own failure. Only autotuning's is under the cap.
_AUTOTUNING = re.compile(r"No valid config found|Failed to determine best cudnn convolution algorithm")
_HANDLES = re.compile(r"Failed to initialize BLAS|DNN library initialization failed")
# Kernels and command buffers lie outside the pool, so a larger cap only leaves them less.
_OUTSIDE_THE_POOL = re.compile(r"CUDA_ERROR_OUT_OF_MEMORY|instantiate command buffer")
_KERNELS_LIMIT = "Shared memory size limit"  # of the chip, whatever is free


def exhausted(text: str = "") -> Fault | None:
    """Tell what a RESOURCE_EXHAUSTED on a GPU means. Uncapped, the pool's limit is well below the GPU's size."""
    if _OUTSIDE_THE_POOL.search(text):
        return Fault("gpu_memory", by_driver=True)
    return None if _KERNELS_LIMIT in text else Fault("gpu_memory", requested(text), keeps_reserve=True)


def diagnose(text: str) -> Fault | None:
    """Go by the text alone: it comes inside errors of many types."""
    if (start := text.rfind("RESOURCE_EXHAUSTED: Out of memory")) >= 0:
        on_host = not current().gpus or "Out of memory allocating" in text  # the CPU client's words
        return Fault("host_memory") if on_host else exhausted(text[start:])
    if "RESOURCE_EXHAUSTED" in text and _OUTSIDE_THE_POOL.search(text):
        return exhausted(text)
    if _HANDLES.search(text):
        return Fault("gpu_memory", certain=False, by_driver=True)
    return Fault("gpu_memory", certain=False) if _AUTOTUNING.search(text) else None
