"""Open files that travel with messages: a descriptor is passed, and the content is never copied."""

from __future__ import annotations

import mmap
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import Any

_ALIGNMENT = 64
_CHUNK = 1 << 24
_carried = threading.local()


class Descriptor:
    """Owns a file descriptor, and closes it when dropped."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._finalizer = weakref.finalize(self, os.close, fd)
        self._finalizer.atexit = False

    def close(self) -> None:
        self._finalizer()

    def detach(self) -> int:
        self._finalizer.detach()
        return self.fd

    def __reduce__(self) -> tuple[Any, ...]:
        _carried.descriptors.append(self)
        return _receive, (len(_carried.descriptors) - 1,)


def _receive(position: int) -> Descriptor:
    descriptor: Descriptor = _carried.descriptors[position]
    return descriptor


def encode(message: object) -> tuple[bytes, list[Descriptor]]:
    """Pickle one of our own messages, and list the descriptors in it."""
    descriptors: list[Descriptor] = []
    _carried.descriptors = descriptors
    try:
        return pickle.dumps(message, 5), descriptors
    finally:
        _carried.descriptors = None


def decode(data: Any, descriptors: Sequence[Descriptor]) -> Any:
    _carried.descriptors = descriptors
    try:
        return pickle.loads(data)
    finally:
        _carried.descriptors = None


def memory_file() -> Descriptor:
    """Return a file with no name: nothing to clean up, and no limit from a small /dev/shm."""
    if hasattr(os, "memfd_create"):
        return Descriptor(os.memfd_create("isolate"))
    with tempfile.TemporaryFile() as file:
        return Descriptor(os.dup(file.fileno()))


_stored: weakref.WeakValueDictionary[tuple[int, ...], Descriptor] = weakref.WeakValueDictionary()


def store(buffers: Sequence[memoryview]) -> Descriptor:
    """Write the buffers to one memory file, or return a live one that holds the same bytes."""
    sizes = tuple(buffer.nbytes for buffer in buffers)
    if (file := _stored.get(sizes)) and _holds(file, buffers):
        return file
    file = _stored[sizes] = memory_file()
    offsets = _offsets(sizes)
    os.ftruncate(file.fd, offsets[-1] + 1)
    for offset, buffer in zip(offsets, buffers, strict=False):
        written = 0
        while written < buffer.nbytes:
            written += os.pwrite(file.fd, buffer[written : written + _CHUNK], offset + written)
    return file


def load(file: Descriptor, sizes: Sequence[int]) -> list[memoryview]:
    """Map the buffers copy-on-write: shared until written, and then private."""
    whole = memoryview(mmap.mmap(file.fd, 0, access=mmap.ACCESS_COPY))
    return [whole[offset : offset + size] for offset, size in zip(_offsets(sizes), sizes, strict=False)]


def _holds(file: Descriptor, buffers: Sequence[memoryview]) -> bool:
    return all(
        os.pread(file.fd, min(_CHUNK, buffer.nbytes - at), offset + at) == bytes(buffer[at : at + _CHUNK])
        for offset, buffer in zip(_offsets([b.nbytes for b in buffers]), buffers, strict=False)
        for at in range(0, buffer.nbytes, _CHUNK)
    )


def _offsets(sizes: Sequence[int]) -> list[int]:
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + size + -size % _ALIGNMENT)
    return offsets
