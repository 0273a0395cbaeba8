"""The chosen card, asked through NVML and CUDA directly, so that no answer depends on isolate."""

import contextlib
import ctypes
import functools
import os

import pynvml

MIB = 1 << 20


def handle():
    return _handle_in(os.getpid())


@functools.cache
def _handle_in(pid):  # NVML's state does not survive a fork
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(os.environ["CUDA_VISIBLE_DEVICES"])


def driver_version():
    handle()
    return pynvml.nvmlSystemGetDriverVersion()


def memory():
    return pynvml.nvmlDeviceGetMemoryInfo(handle(), version=pynvml.nvmlMemory_v2)


def utilization():
    return pynvml.nvmlDeviceGetUtilizationRates(handle()).gpu


def processes():
    """Return each listed pid's bytes, or None where the driver gives no size."""
    listed = pynvml.nvmlDeviceGetComputeRunningProcesses(handle())
    with contextlib.suppress(pynvml.NVMLError):
        listed += pynvml.nvmlDeviceGetMPSComputeRunningProcesses(handle())
    return {process.pid: process.usedGpuMemory for process in listed}


def held(used_before):
    """Return this process's bytes. Where NVML does not list them, they are what the card has gained."""
    with contextlib.suppress(pynvml.NVMLError):
        if own := processes().get(os.getpid()):
            return own
    return memory().used - used_before


def cuda(function, *arguments):
    if code := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {code}")


def open_context():
    context = ctypes.c_void_p()
    cuda("cuInit", 0)
    cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    cuda("cuCtxSetCurrent", context)


def allocate(nbytes):
    cuda("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(nbytes))


def cuda_total():
    total = ctypes.c_size_t()
    cuda("cuInit", 0)
    cuda("cuDeviceTotalMem_v2", ctypes.byref(total), 0)
    return total.value
