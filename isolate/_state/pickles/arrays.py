"""NumPy arrays on their way to a worker. One that is a window on a file stays one."""

from __future__ import annotations

import mmap
import os
import socket
import sys
from typing import Any, NamedTuple

import psutil

from isolate._workers.wire.pieces import LARGE


class Window(NamedTuple):
    """The file whose memory an array shares."""

    path: str
    mode: str
    offset: int
    identity: tuple[str, int]  # the machine and the inode: another file may take its path


def reduce_array(array: Any, returning: bool) -> Any:
    numpy = sys.modules["numpy"]
    if not returning and array.size and (found := window(array)):
        return _reopen, (*found, type(array), array.shape, array.dtype, array.strides)
    if type(array) is numpy.memmap and not returning:
        return numpy.asarray, (numpy.asarray(array),)
    if type(array) is numpy.ndarray and array.nbytes >= LARGE and not array.flags.forc:
        return numpy.ascontiguousarray(array).__reduce_ex__(5)  # only contiguous ones go out of band
    return NotImplemented


def window(array: Any) -> Window | None:
    numpy, whole = sys.modules["numpy"], array
    while isinstance(whole.base, numpy.ndarray):
        whole = whole.base
    if not isinstance(getattr(whole.base, "obj", whole.base), mmap.mmap):
        return None
    mapped = _mapping_at(array.ctypes.data) if psutil.LINUX else None
    if isinstance(whole, numpy.memmap) and whole.filename:
        path, start = os.fspath(whole.filename), whole.ctypes.data - whole.offset
        mode = {"w+": "r+"}.get(whole.mode, whole.mode)
    elif mapped and mapped.is_writable:
        path, start, mode = mapped.path, mapped.start, "r+"
    else:
        return None
    is_replaced = mapped is not None and mapped.path.endswith(" (deleted)")
    if mode == "c" or is_replaced or not os.path.isfile(path):
        return None
    identity = socket.gethostname(), os.stat(path).st_ino
    return Window(path, mode if array.flags.writeable else "r", array.ctypes.data - start, identity)


class _Mapping(NamedTuple):
    path: str
    start: int  # where the file's first byte would be
    is_writable: bool


def _mapping_at(address: int) -> _Mapping | None:
    """Return the shared mapping that has this address."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        for span, rights, offset, _, _, *path in (line.rstrip("\n").split(None, 5) for line in maps):
            low, high = (int(edge, 16) for edge in span.split("-"))
            if low <= address < high and rights.endswith("s"):
                return _Mapping("".join(path), low - int(offset, 16), rights == "rw-s")
    return None


def _reopen(
    path: str,
    mode: str,
    offset: int,
    identity: tuple[str, int],
    kind: Any,
    shape: Any,
    dtype: Any,
    strides: Any,
) -> Any:
    import numpy

    file = numpy.memmap(path, mode=mode)
    if identity[0] == socket.gethostname() and identity[1] != os.stat(path).st_ino:
        raise OSError(
            f"{path} was replaced after the sweep began, so it no longer has the data that the caller maps"
        )
    array = numpy.ndarray.__new__(kind, shape, dtype, file, offset, strides)
    if kind is numpy.memmap:
        vars(array).update(vars(file), offset=offset)
    return array


def is_shared(array: Any) -> bool:
    """Tell whether a trial's writes to an array or a tensor reach the caller."""
    if callable(ask := getattr(array, "is_shared", None)):
        return bool(ask()) and not getattr(array, "is_cuda", False)
    numpy = sys.modules.get("numpy")
    return bool(numpy and isinstance(array, numpy.ndarray) and window(array))
