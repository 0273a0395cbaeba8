"""Pickled values as they travel: in the message, or in a memory file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import blob
from .blob import Descriptor


class Pieces(NamedTuple):
    """Byte strings: as they are, or in a memory file."""

    content: tuple[bytes, ...] | Descriptor
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, buffers: Sequence[memoryview], share_from: int) -> Pieces:
        sizes = tuple(buffer.nbytes for buffer in buffers)
        if buffers and sum(sizes) >= share_from:
            return cls(blob.store(buffers), sizes)
        return cls(tuple(bytes(buffer) for buffer in buffers), sizes)

    def open(self) -> Sequence[memoryview | bytearray]:
        if isinstance(self.content, Descriptor):
            return blob.load(self.content, self.sizes)
        return [bytearray(piece) for piece in self.content]


class Packed(NamedTuple):
    """A pickle, and the large buffers that were kept out of it."""

    stream: Pieces
    buffers: Pieces


Parcel = Packed | bytes  # bytes: a plain pickle of built-in types
