"""Turning the caller's values into entries, so that each object is sent once.

An object's home is the path of the first entry that holds it, with its number among that entry's parts (see
`entries.py`). Later entries, and the function's own pickle, refer to the home. So what is one object in the caller
is one object in a worker.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from isolate._backend import Backend
from isolate._state.pickles import hidden, parcel
from isolate._state.pickles.functions import is_the_scripts
from isolate._state.values import SCALARS, attributes
from isolate._system import origins
from isolate._text import one_line, shorten
from isolate._workers.wire.messages import Path

from . import datasets, places, reference
from .entries import Pickle, SnapshotEntry, Unsendable
from .reach import Reach, met_by

_NAMED = (type, FunctionType, BuiltinFunctionType, hidden.CACHED)


class EntryWriter:
    """`reach` gains the classes and functions that the values bring along."""

    def __init__(self, reach: Reach, backends: Sequence[Backend]) -> None:
        self.homes: dict[int, Path] = {}  # by the object's id
        self.pieces: list[memoryview] = []  # the pickles and buffers that the entries refer to
        self._reach = reach
        self._backends = backends
        self._positions: dict[tuple[int, int], int] = {}  # in `pieces`, by the owner's id and the size
        self._alive: list[Any] = []  # an id means nothing once its object is gone

    def entry(self, path: Path, value: Any) -> SnapshotEntry:
        return self._write(path, value)[0]

    def entry_as_home(self, path: Path, value: Any) -> SnapshotEntry:
        """Like `entry`, and the value and its parts have their home here, unless they have one already."""
        entry, pickled = self._write(path, value)
        if entry.how in ("plain", "pickled"):
            parts = pickled.parts() if pickled else {}
            for number, part in {places.ROOT: value, **parts}.items():
                if places.has_identity(part):
                    self._alive.append(part)
                    self.homes.setdefault(id(part), (path, number))
        return entry

    def _write(self, path: Path, value: Any) -> tuple[SnapshotEntry, parcel.Pickled | None]:
        if entry := self._without_pickling(path, value):
            return entry, None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about a value that the user never asked us to pickle
                pickled = parcel.dump((value,), self._backends, self.homes, self._reach.modules)
        except MemoryError:
            raise
        except Exception as error:
            reason = shorten(one_line(f"{type(error).__name__}: {error}"), 200)
            unsendable = Unsendable(type(value).__name__, reason, reference.outline(value))
            return SnapshotEntry(path, "unsendable", unsendable), None
        self._reach.add(met_by(pickled.notes))
        positions = [self._hold(buffer) for buffer in (pickled.stream, *pickled.buffers)]
        is_dataset = pickled.length > datasets.DATASET and not pickled.notes.sources
        digest = datasets.digest(value, pickled.length) if is_dataset else None
        content = Pickle(positions, pickled.length, pickled.notes.sources, digest)
        return SnapshotEntry(path, "pickled", content), pickled

    def _without_pickling(self, path: Path, value: Any) -> SnapshotEntry | None:
        if type(value) in SCALARS and places.is_flat(value):
            return SnapshotEntry(path, "plain", value)
        if id(value) in self.homes:
            return SnapshotEntry(path, "same", self.homes[id(value)])
        if name := _importable_name(value):
            module, _ = name
            if not origins.is_users(module) or module in self._reach.modules:
                return SnapshotEntry(path, "named", name)
        if places.is_flat(value):
            return SnapshotEntry(path, "plain", value)
        return None

    def _hold(self, buffer: memoryview) -> int:
        key = id(buffer.obj), buffer.nbytes
        if key not in self._positions:
            self._positions[key] = len(self.pieces)
            self.pieces.append(buffer)
        return self._positions[key]


def _importable_name(value: Any) -> tuple[str, str] | None:
    """Return the module and the name by which any process finds a module, a class or a function."""
    if is_the_scripts(value):  # whatever name `wraps` has given it
        return None
    if issubclass(type(value), ModuleType):
        name = attributes(value).get("__name__")
        return (name, "") if sys.modules.get(name) is value and name != "__main__" else None
    if not issubclass(type(value), _NAMED):
        return None
    module = value.__module__
    if isinstance(module, str) and module != "__main__":
        if attributes(sys.modules.get(module)).get(value.__qualname__) is value:
            return module, value.__qualname__
    return None
