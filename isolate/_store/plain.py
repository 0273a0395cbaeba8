"""Users' values as JSON, and the pickles of those parameters that JSON would change."""

from __future__ import annotations

import contextlib
import enum
import hashlib
import json
import math
import pathlib
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from isolate._backend import Backend
from isolate._notes import Note
from isolate._state.pickles import pickling
from isolate._text import MIB, brief, shorten

LARGEST_PARAMETER = 16 * MIB
_MOST_ITEMS = 1000
_LONGEST = 2000
_DEEPEST = 8
NOTE = "remark"  # in `Parameters.exact`, where another value has its digest


def plain(value: Any) -> Any:
    """Return what strict JSON can hold of a value, with text in place of the rest."""
    return _Simplifier().run(value)


class _Simplifier:
    def __init__(self) -> None:
        self.exact = True
        self._room = _MOST_ITEMS

    def run(self, value: Any, depth: int = _DEEPEST) -> Any:
        kind = type(value)
        if kind is Note:
            return shorten(str(value), _LONGEST)
        if (
            value is None
            or kind is bool
            or (kind is int and value.bit_length() < 1000)
            or (kind is float and math.isfinite(value))
            or (kind is str and len(value) <= _LONGEST)
        ):
            return value
        self.exact &= kind is list or (kind is dict and all(type(key) is str for key in value))
        try:
            if isinstance(value, (Mapping, list, tuple)) and depth and len(value) <= self._room:
                self._room -= len(value)
                if isinstance(value, Mapping):
                    return {str(key): self.run(item, depth - 1) for key, item in value.items()}
                return [self.run(item, depth - 1) for item in value]
            self.exact = False
            if getattr(value, "shape", None) == () and depth:  # a number of NumPy's, or of a framework's
                return self.run(value.item(), depth - 1)
            return _text(value)
        except Exception:  # showing a value must never be what ends a sweep
            self.exact = False
            return brief(value)


def _text(value: Any) -> str:
    if isinstance(value, (str, pathlib.PurePath)) and not isinstance(value, enum.Enum):
        return shorten(str(value), _LONGEST)
    if isinstance(value, (Mapping, list, tuple, set, frozenset, bytes)) or hasattr(value, "shape"):
        return brief(value)
    return shorten(repr(value), _LONGEST)


class Parameters(NamedTuple):
    """A point as the record holds it."""

    shown: str  # JSON
    exact: str  # JSON: the digest of the point's pickle, or those of its values' pickles by name
    pickles: dict[str, bytes]


def with_notes(shown: Any, exact: Any) -> Any:
    """Return a stored point, with its remarks told from its parameters again."""
    if not isinstance(exact, dict):
        return shown
    return shown | {name: Note(shown[name]) for name, mark in exact.items() if mark == NOTE}


class _Packed(NamedTuple):
    shown: Any  # as JSON can hold it
    digest: str | None  # of its pickle; None if JSON holds it exactly, or if it cannot be pickled


class ParameterPacker:
    """Each value has a pickle of its own, so that one that no longer loads costs only itself."""

    def __init__(self, backends: Sequence[Backend], constants: Mapping[str, Any]) -> None:
        self._backends = backends
        self._constants = {id(value): value for value in constants.values()}  # held, so that the ids stay
        self._known: dict[int, _Packed] = {}  # by the id of a constant

    def pack(self, point: Any) -> Parameters:
        pickles: dict[str, bytes] = {}
        if type(point) is dict and all(type(name) is str for name in point):
            each = {name: self._pack(value, pickles) for name, value in point.items()}
            shown = {name: packed.shown for name, packed in each.items()}
            exact: Any = {name: packed.digest for name, packed in each.items() if packed.digest}
            exact |= {name: NOTE for name, value in point.items() if type(value) is Note}
        else:
            shown, exact = self._pack(point, pickles)
        return Parameters(json.dumps(shown), json.dumps(exact or None), pickles)

    def _pack(self, value: Any, pickles: dict[str, bytes]) -> _Packed:
        if id(value) in self._known:
            return self._known[id(value)]
        simplifier, digest = _Simplifier(), None
        shown = simplifier.run(value)
        if not simplifier.exact:
            with contextlib.suppress(Exception):  # then its text has to do
                file = pickling.Limited(LARGEST_PARAMETER)
                _ByName(file, self._backends, returning=True).dump(value)
                data = file.getvalue()
                digest = hashlib.sha256(data).hexdigest()
                pickles[digest] = data
        packed = _Packed(shown, digest)
        if id(value) in self._constants:
            self._known[id(value)] = packed
        return packed


class _ByName(pickling.Pickler):
    """Loading a copy of a class in the process that has the original would overwrite the original's methods."""

    def reducer_override(self, obj: Any) -> Any:
        return NotImplemented if isinstance(obj, (type, FunctionType)) else super().reducer_override(obj)
