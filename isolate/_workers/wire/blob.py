"""Open files that travel with messages: a descriptor is passed, and the content is never copied."""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import threading
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from isolate._system import files

_ALIGNMENT = 64
_CHUNK = 1 << 20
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
    with _carrying(descriptors):
        return pickle.dumps(message, 5), descriptors


def decode(data: Any, descriptors: Sequence[Descriptor]) -> Any:
    with _carrying(descriptors):
        return pickle.loads(data)


@contextlib.contextmanager
def _carrying(descriptors: Sequence[Descriptor]) -> Iterator[None]:
    outer = getattr(_carried, "descriptors", None)  # a signal handler may cut in with a message of its own
    _carried.descriptors = descriptors
    try:
        yield
    finally:
        _carried.descriptors = outer


def memory_file() -> Descriptor:
    """Return a file with no name: nothing to clean up, and no limit from a small /dev/shm."""
    return Descriptor(files.anonymous())


_stored: weakref.WeakValueDictionary[tuple[tuple[int, int], ...], Descriptor] = weakref.WeakValueDictionary()


def store(buffers: Sequence[memoryview]) -> Descriptor:
    """Write the buffers to one memory file, or return a live one that holds the same bytes."""
    key = tuple((buffer.nbytes, zlib.crc32(buffer)) for buffer in buffers)
    starts = offsets([buffer.nbytes for buffer in buffers])
    if file := _stored.get(key):
        whole = mapped(file)
        if all(same_bytes(whole[at:][: b.nbytes], b) for at, b in zip(starts, buffers, strict=False)):
            return file
    file = _stored[key] = memory_file()
    os.ftruncate(file.fd, starts[-1] + 1)
    for offset, buffer in zip(starts, buffers, strict=False):
        os.lseek(file.fd, offset, os.SEEK_SET)
        written = 0
        while written < buffer.nbytes:
            written += os.write(file.fd, buffer[written : written + _CHUNK])
    return file


def mapped(file: Descriptor) -> memoryview:
    """Map the file copy-on-write: shared until written, and then private."""
    return memoryview(mmap.mmap(file.fd, 0, access=mmap.ACCESS_COPY))


def same_bytes(one: memoryview | bytearray, other: memoryview | bytearray) -> bool:
    # In chunks of bytes: memoryviews compare item by item, which is many times slower.
    return len(one) == len(other) and all(
        bytes(one[at : at + _CHUNK]) == bytes(other[at : at + _CHUNK]) for at in range(0, len(one), _CHUNK)
    )


def offsets(sizes: Sequence[int]) -> list[int]:
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + size + -size % _ALIGNMENT)
    return starts
