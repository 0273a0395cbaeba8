"""A value of the caller's, as it is written down for workers.

A value's parts are the objects inside it, by the numbers that pickling gives them. The value itself is part
`places.ROOT`. A home is an entry's path and such a number: other entries refer to the object by it.
"""

from __future__ import annotations

import functools
import importlib
import pickle
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

from isolate._state.pickles import bindings, parcel
from isolate._workers.wire.blob import same_bytes
from isolate._workers.wire.messages import Path, State

from .places import ModuleVariable, Steps


class Pickle(NamedTuple):
    pieces: list[int]  # positions in the state's: the stream, then its buffers
    length: int  # of the value's own part of the stream
    refers_to: set[Path]  # other entries
    digest: bytes | None  # of a dataset, if it has one (`datasets.py`)


class Unsendable(NamedTuple):
    kind: str  # its type's name
    reason: str
    outline: str  # of a container's items, by which a worker can tell whether its own is the same
    is_missed: bool = False  # trials use it, and do not make their own


class Assignment(NamedTuple):
    """Something that the program has set in another module. It is also the path of that value's entry."""

    module: str
    steps: Steps
    in_place: bool  # the container was filled, not replaced
    place: str  # the file and the line, for messages

    @property
    def variable(self) -> ModuleVariable:
        return ModuleVariable(self.module, self.steps)


class ScriptGlobal(NamedTuple):
    """The path of a global that trials may look up by a string."""

    name: str
    is_late: bool  # it is loaded only if `__main__` is asked for it


class SnapshotEntry(NamedTuple):
    """`content` follows `how`.

    plain       the value
    same        the home of the object, in another entry
    named       a module, and a name in it or "" for the module itself
    pickled     a `Pickle`
    unsendable  an `Unsendable`
    fields      an `Unsendable`, whose fields have entries of their own
    """

    path: Path
    how: Literal["plain", "same", "named", "pickled", "unsendable", "fields"]
    content: Any

    def refers_to(self) -> Collection[Path]:
        """Return the paths of the entries that hold this value, or parts of it."""
        if self.how == "pickled":
            paths: set[Path] = self.content.refers_to
            return paths
        if self.how == "same":
            path, _ = self.content
            return (path,)
        return ()


class Entries:
    """Reads the entries of one `State`."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.assigned: dict[str, list[SnapshotEntry]]  # on installed modules, by module
        self.by_name: dict[str, SnapshotEntry]
        self.libraries: dict[str, SnapshotEntry]
        self.assigned, self.by_name, self.libraries = pickle.loads(state.others)

    @functools.cached_property
    def _pieces(self) -> Sequence[Any]:
        return self.state.pieces.open()

    def of_module(self, name: str) -> list[SnapshotEntry]:
        if name not in self.state.modules:
            return []
        return list(map(SnapshotEntry._make, pickle.loads(self.state.modules[name])))

    def pickle_of(self, entry: SnapshotEntry) -> list[Any]:
        stream, *buffers = (self._pieces[position] for position in entry.content.pieces)
        return [stream[: entry.content.length], *buffers]

    def load(
        self, entry: SnapshotEntry, find: Callable[[Path], Any], parts: dict[int, Any] | None = None
    ) -> Any:
        if entry.how == "plain":
            return entry.content
        if entry.how == "same":
            return find(entry.content)
        if entry.how == "named":
            module, name = entry.content
            return getattr(importlib.import_module(module), name) if name else importlib.import_module(module)
        stream, *buffers = (self._pieces[position] for position in entry.content.pieces)
        with bindings.keeping():
            return parcel.load(stream, buffers, find, parts)[0]

    def has_changed(self, entry: SnapshotEntry, earlier: Entries, old: SnapshotEntry | None) -> bool:
        if old and entry.how == old.how == "pickled":
            return not same_pickle(self.pickle_of(entry), earlier.pickle_of(old))
        return not old or repr((old.how, old.content)) != repr((entry.how, entry.content))


def dumps(entries: list[SnapshotEntry]) -> bytes:
    """As plain tuples, which is several times quicker. A project may have thousands."""
    return pickle.dumps(list(map(tuple, entries)), 5)


def same_pickle(one: Sequence[Any], other: Sequence[Any]) -> bool:
    return len(one) == len(other) and all(map(same_bytes, one, other))
