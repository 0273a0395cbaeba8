"""Pickled values as they travel: in the message, or in memory files. Equal bytes are held once."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from . import blob
from .blob import Descriptor

LARGE = 1 << 16  # buffers from this size travel outside the pickle
HUGE = 8 << 20  # smaller arguments are cheaper to copy than to hold a descriptor for
_MOST_FILES = 6  # a message carries a limited number of descriptors


class Inline:
    def __init__(self, data: bytes) -> None:
        self.data = data


_inline: weakref.WeakValueDictionary[int, Inline] = weakref.WeakValueDictionary()


def _held_once(buffer: memoryview) -> Inline:
    data, key = bytes(buffer), zlib.crc32(buffer)
    if (known := _inline.get(key)) is None or known.data != data:
        known = _inline[key] = Inline(data)
    return known


class Pieces(NamedTuple):
    """Byte strings. Each is in the message, or is a file's number, an offset and a size."""

    parts: tuple[Inline | tuple[int, int, int], ...]
    files: tuple[Descriptor, ...]

    @classmethod
    def of(cls, buffers: Sequence[memoryview], share_from: int) -> Pieces:
        # A huge one gets its own file, which other calls can share whatever else they hold.
        groups = [[i] for i, buffer in enumerate(buffers) if buffer.nbytes >= max(HUGE, share_from)]
        groups = groups[:_MOST_FILES]
        rest = [i for i in range(len(buffers)) if [i] not in groups]
        if rest and sum(buffers[i].nbytes for i in rest) >= share_from:
            groups.append(rest)
        stored = {
            i: (number, offset, buffers[i].nbytes)
            for number, group in enumerate(groups)
            for i, offset in zip(group, blob.offsets([buffers[i].nbytes for i in group]), strict=False)
        }
        parts = tuple(stored.get(i) or _held_once(buffer) for i, buffer in enumerate(buffers))
        return cls(parts, tuple(blob.store([buffers[i] for i in group]) for group in groups))

    def open(self) -> Sequence[memoryview | bytearray]:
        """Return private, writable copies. Those in files take no memory until they are written to."""
        maps = [blob.mapped(file) for file in self.files]
        return [
            bytearray(part.data) if isinstance(part, Inline) else maps[part[0]][part[1] :][: part[2]]
            for part in self.parts
        ]


class Packed(NamedTuple):
    """A pickle, and the large buffers that were kept out of it."""

    stream: Pieces
    buffers: Pieces


Parcel = Packed | bytes  # bytes: a plain pickle of built-in types
