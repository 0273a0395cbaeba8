"""Asking CUDA's driver about this process. Only `open_context` and `visible_uuids` load or start it."""

from __future__ import annotations

import contextlib
import ctypes
import uuid

from isolate._system import conventions, files

_NOT_INITIALIZED = 3


def _started() -> ctypes.CDLL | None:
    with contextlib.suppress(OSError, AttributeError):
        driver = files.loaded_library(conventions.CUDA_LIBRARY)
        if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED:
            return driver
    return None


def has_started_cuda() -> bool:
    return _started() is not None


def open_context() -> None:
    """Open the first GPU's primary context, which every framework shares. A failure is left for them to meet."""
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL(conventions.CUDA_LIBRARY)
        if not driver.cuInit(0):
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)


def has_context(number: int = 0) -> bool:
    flags, active = ctypes.c_uint(), ctypes.c_int()
    if driver := _started():
        driver.cuDevicePrimaryCtxGetState(number, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


def is_context_current() -> bool:
    """Tell whether this thread has used a context. Opening one does not count."""
    context = ctypes.c_void_p()
    if driver := _started():
        driver.cuCtxGetCurrent(ctypes.byref(context))
    return bool(context.value)


def has_context_on(gpu: str) -> bool:
    """`gpu` is a UUID, as NVML writes it."""
    count, found = ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver := _started():
        driver.cuDeviceGetCount(ctypes.byref(count))
        for number in filter(has_context, range(count.value)):
            driver.cuDeviceGetUuid_v2(found, number)
            if gpu.endswith(str(uuid.UUID(bytes=found.raw))):
                return True
    return False


def visible_uuids() -> list[str]:
    """Start CUDA, and return the UUIDs of the GPUs that it shows, without "GPU-" or "MIG-"."""
    cuda = ctypes.CDLL(conventions.CUDA_LIBRARY)
    number, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    if code := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(number)):
        raise RuntimeError(f"CUDA does not start (error {code})")
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", cuda.cuDeviceGetUuid)  # the older one cannot name a slice
    return [str(uuid.UUID(bytes=raw.raw)) for index in range(number.value) if not get_uuid(raw, index)]
