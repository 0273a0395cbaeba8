"""NumPy arrays on their way to a worker. One that is a window on a file stays one."""

from __future__ import annotations

import mmap
import os
import sys
from typing import Any

import psutil

from .._wire.pieces import LARGE


def reduce_array(array: Any, returning: bool, remarks: list[str]) -> Any:
    numpy = sys.modules["numpy"]
    if not returning and array.size and (found := window(array, remarks)):
        return _reopen, (*found, type(array), array.shape, array.dtype, array.strides)
    if type(array) is numpy.memmap and not returning:
        return numpy.asarray, (numpy.asarray(array),)
    if type(array) is numpy.ndarray and array.nbytes >= LARGE and not array.flags.forc:
        return numpy.ascontiguousarray(array).__reduce_ex__(5)  # only contiguous ones go out of band
    return NotImplemented


def window(array: Any, remarks: list[str]) -> tuple[str, str, int] | None:
    """Return the file whose memory the array shares, the mode to open it in, and the array's offset."""
    numpy, whole = sys.modules["numpy"], array
    while isinstance(whole.base, numpy.ndarray):
        whole = whole.base
    if not isinstance(mapping := getattr(whole.base, "obj", whole.base), mmap.mmap):
        return None
    if isinstance(whole, numpy.memmap) and whole.filename:
        path, start = os.fspath(whole.filename), whole.ctypes.data - whole.offset
        mode = {"w+": "r+"}.get(whole.mode, whole.mode)
    elif psutil.LINUX:
        path, start, mode = _mapping_at(array.ctypes.data)
    else:  # nothing tells its file, and only its repr tells its access
        path, start, mode = "", 0, "c" if "ACCESS_COPY" in repr(mapping) else "r+"
    if mode != "c" and os.path.isfile(path):
        return path, mode if array.flags.writeable else "r", array.ctypes.data - start
    if mode == "r+" and array.flags.writeable:
        remarks.append(
            "An array in shared memory that has no file reaches each trial as a copy, so what trials write to "
            "it is lost. Fix: return the values, use numpy.memmap, or make the array inside the trial from a "
            "multiprocessing.shared_memory.SharedMemory."
        )
    return None


def _mapping_at(address: int) -> tuple[str, int, str]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        for span, rights, offset, _, _, *path in (line.rstrip("\n").split(None, 5) for line in maps):
            low, high = (int(edge, 16) for edge in span.split("-"))
            if low <= address < high and rights == "rw-s":
                return "".join(path), low - int(offset, 16), "r+"
    return "", 0, "c"


def _reopen(path: str, mode: str, offset: int, kind: Any, shape: Any, dtype: Any, strides: Any) -> Any:
    import numpy

    file = numpy.memmap(path, mode=mode)
    array = numpy.ndarray.__new__(kind, shape, dtype, file, offset, strides)
    if kind is numpy.memmap:
        vars(array).update(vars(file), offset=offset)
    return array


def is_shared(array: Any) -> bool:
    """Tell whether a trial's writes to an array or a tensor reach the caller."""
    if callable(ask := getattr(array, "is_shared", None)):
        return bool(ask()) and not getattr(array, "is_cuda", False)
    numpy = sys.modules.get("numpy")
    return bool(numpy and isinstance(array, numpy.ndarray) and window(array, []))
