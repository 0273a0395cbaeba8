"""Telling quickly whether a large value of lists, dicts, numbers and texts is as the caller has it.

A pickler remembers each object that it has met, which for a million small ones takes longer than making them.
"""

from __future__ import annotations

import pickle
from typing import Any, NoReturn

DATASET = 1 << 20  # bytes of pickle, from which a value's parts are listed only if something refers to one
_MOST_GROWTH = 8  # a part that occurs twice is written twice, which could go on without end


class _Hashing:
    def __init__(self, most: int) -> None:
        import xxhash  # few workers need it

        self.hash, self._room = xxhash.xxh3_128(), most

    def write(self, data: Any, /) -> None:
        self._room -= len(data)
        if self._room < 0:
            raise OverflowError
        self.hash.update(data)


class _OfBuiltins(pickle.Pickler):
    def reducer_override(self, obj: Any) -> NoReturn:
        raise TypeError


def digest(value: Any, length: int) -> bytes | None:
    """`length` is that of its usual pickle. Returns None if it holds any other object, or holds itself."""
    pickler = _OfBuiltins(file := _Hashing(_MOST_GROWTH * length), 5)
    pickler.fast = True
    try:
        pickler.dump(value)
    except Exception:
        return None
    return file.hash.digest()
