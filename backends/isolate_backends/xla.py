"""How XLA, which is under both TensorFlow and JAX, says that memory ran out."""

from __future__ import annotations

import re

from isolate import Fault, current

from .common import requested

# Both need memory, and report the lack of it as their own failure. Only autotuning's is under the cap.
_AUTOTUNING = re.compile(r"No valid config found|Failed to determine best cudnn convolution algorithm")
_HANDLES = re.compile(r"Failed to initialize BLAS|DNN library initialization failed")


def exhausted(text: str = "") -> Fault:
    """The allocator itself has refused. Uncapped, its limit is well below the GPU's size."""
    return Fault("gpu_memory", requested(text), keeps_reserve=True)


def diagnose(text: str) -> Fault | None:
    """Go by the text alone: it comes inside errors of many types."""
    if (start := text.rfind("RESOURCE_EXHAUSTED: Out of memory")) >= 0:
        on_host = not current().gpus or "Out of memory allocating" in text  # the CPU client's words
        return Fault("host_memory") if on_host else exhausted(text[start:])
    if _HANDLES.search(text):
        return Fault("gpu_memory", certain=False, by_driver=True)
    return Fault("gpu_memory", certain=False) if _AUTOTUNING.search(text) else None
