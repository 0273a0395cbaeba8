"""Giving the user's modules, as a worker imports them, the values that they have in the caller.

Each value is a three-way merge of the worker's import (`own`), the caller's value (`theirs`) and a reference
import in the caller's surroundings (`reference.py`), which is asked only where the first two differ.

- If the caller still has what the reference has, the value belongs to the process, as a rank or a device does,
  and the worker keeps its own.
- Otherwise the caller has changed it, and wins.
- Assigning the very value that the import gave would be invisible, so what is assigned by name always wins.
- A container is filled in place, since other modules may hold it already.
- What is one object in the caller is one object here.

A value's parts are the objects inside it, by number, and an object's home is an entry's path with such a number
(`entries.py`). Hidden state is what a path reaches through `pickles/hidden.py`, such as a function's cache. It is
read as a copy, so it cannot be filled in place.
"""

from __future__ import annotations

import contextlib
import operator
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from isolate._backend import Backend, imported
from isolate._state.pickles import functions, hidden, parcel, pickling
from isolate._state.remarks import Remark
from isolate._state.values import FILLABLE, MISSING, SCALARS, attributes
from isolate._workers.wire.messages import Path

from . import datasets, places, reference
from .entries import Entries, SnapshotEntry, Unsendable, same_pickle
from .places import ROOT


class _Unsettled(NamedTuple):
    """A module that was imported from within another, which may yet change it."""

    name: str
    entries: list[SnapshotEntry]  # that had to be applied
    globals: list[Any]  # the values of its variables afterwards


class ModuleState:
    def __init__(
        self,
        entries: Entries,
        backends: Sequence[Backend],
        ask_reference: Callable[[Path], int | None],
        differs: Callable[[Remark], None],
    ) -> None:
        self.entries = entries
        self.own_generators: set[int] = set()  # by id: unseeded, so that each process draws other numbers
        self.taken_over: dict[Path, Any] = {}  # the caller's values, where the worker's import gave others
        self._backends = backends
        self._ask_reference = ask_reference
        self._differs = differs
        self._objects: dict[Path, dict[int, Any]] = {}  # by home: what the caller's objects are here
        self._homes: dict[int, Path] = {}  # the other way round, by id
        self._unlisted: dict[Path, Any] = {}  # datasets that are as imported; their parts are not in those
        self._contents: dict[Path, Any] = {}  # of containers, as the caller has them
        self._unsettled: list[_Unsettled] = []
        self._imported: set[str] = set()

    def find(self, home: Path) -> Any:
        """Return one of the caller's objects. Its module is not imported just for that."""
        path, number = home
        dataset = MISSING
        if number not in self._objects.get(path, ()) and path in self._unlisted:
            dataset = self._unlisted.pop(path)
            mine = parcel.dump((dataset,), self._backends)
            # Equal values that share other texts are numbered differently. It gets the caller's parts then.
            if self._is_pickle_of(mine, self._entry_at(path)):
                self._note(path, mine.parts() | {ROOT: dataset})
        if number not in self._objects.get(path, ()):
            parts: dict[int, Any] = {}
            parts[ROOT] = refill(dataset, self.entries.load(self._entry_at(path), self.find, parts))
            self._note(path, parts)  # unless loading has imported the module, and that got there first
        return self._objects[path][number]

    def _entry_at(self, path: Path) -> SnapshotEntry:
        return next(entry for entry in self.entries.of_module(path[0]) if entry.path == path)

    def _is_pickle_of(self, mine: parcel.Pickled, entry: SnapshotEntry) -> bool:
        return same_pickle([mine.stream[: mine.length], *mine.buffers], self.entries.pickle_of(entry))

    def imported(self, name: str) -> None:
        """Set the module's values now, since the next import may read them, and again when all have run."""
        self._imported.add(name)
        entries = self._to_apply(name)
        if self._is_inside_another():
            for entry in entries:
                with contextlib.suppress(Exception):  # it may need a module that is only half imported
                    self._apply(entry)
            self._unsettled.append(_Unsettled(name, entries, _globals_of(name)))
            return
        for entry in (*self._take_unsettled(), *entries):
            self._apply_or_say(entry)

    def advance(self, entries: Entries) -> None:
        """Take on what the caller has changed since the last state, and nothing else."""
        earlier, self.entries = self.entries, entries
        changed: list[SnapshotEntry] = []
        stale: set[Path] = set()
        for name in entries.state.modules:
            old = {entry.path: entry for entry in earlier.of_module(name)}
            for entry in entries.of_module(name):
                has_changed = entries.has_changed(entry, earlier, old.get(entry.path))
                if has_changed or not stale.isdisjoint(entry.refers_to()):
                    changed.append(entry)
                    stale.add(entry.path)
                    self._forget(entry.path)
        for entry in changed:
            if entry.path[0] in self._imported:
                self._apply_or_say(entry)

    def _take_unsettled(self) -> list[SnapshotEntry]:
        """Return the entries to apply again, now that the outermost import has ended."""
        modules, self._unsettled = self._unsettled, []
        entries = []
        for module in modules:
            if _are_same(module.globals, _globals_of(module.name)):
                entries += module.entries
            else:
                entries += self._to_apply(module.name)
        return entries

    def _to_apply(self, name: str) -> list[SnapshotEntry]:
        """Return the module's entries, less the many constants and imports that are right already."""
        own = places.of_module(name) if name in sys.modules else {}
        entries = self.entries.of_module(name)
        return [entry for entry in entries if not _is_plainly_right(own.get(entry.path, MISSING), entry)]

    def _forget(self, path: Path) -> None:
        self._contents.pop(path, None)
        self._unlisted.pop(path, None)
        for part in self._objects.pop(path, {}).values():
            self._homes.pop(id(part), None)

    def _is_inside_another(self) -> bool:
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            if (
                frame.f_code.co_name == "<module>"
                and frame.f_globals.get("__name__") in self.entries.state.modules
            ):
                return True
        return False

    def _apply_or_say(self, entry: SnapshotEntry) -> None:
        try:
            self._apply(entry)
        except Exception as error:
            self._say_lost(entry.path, f"{type(error).__name__}: {error}")

    def _apply(self, entry: SnapshotEntry) -> None:
        path = entry.path
        own = places.get(path)
        if entry.how in ("unsendable", "fields"):
            if not self._can_stand_in(own, entry):
                self._say_lost(path, entry.content.reason)
            return
        parts: dict[int, Any] = {}
        if ROOT in self._objects.get(path, ()):
            value = self._merge_known(own, self._objects[path][ROOT], path)
        else:
            value = self._merge_new(own, entry, parts)
        if value is not own:
            if callable(own):
                functions.replaced.setdefault((path[0], places.spelling(path[1:])), own)
            places.put(path, value)
        if entry.how in ("plain", "pickled") and value is not MISSING:
            self._note(path, parts | {ROOT: value})

    def _can_stand_in(self, own: Any, entry: SnapshotEntry) -> bool:
        """Tell whether the worker's own value will do for one that could not be sent."""
        theirs: Unsendable = entry.content
        is_alike = type(own).__name__ == theirs.kind and theirs.outline in ("", reference.outline(own))
        if not theirs.is_missed:
            return True
        return is_alike and (entry.how == "fields" or not self._is_assigned(entry.path))

    def _merge_known(self, own: Any, known: Any, path: Path) -> Any:
        """Return the value for a place whose object is here already, so that others may hold it."""
        if path[-1] in hidden.STEPS:
            return own
        if known is own and path in self._contents:  # later imports may have added to it again
            return refill(own, self._contents[path])
        return self._choose(own, known, path)

    def _merge_new(self, own: Any, entry: SnapshotEntry, parts: dict[int, Any]) -> Any:
        """Return the value for any other place. `parts` gains the objects inside it."""
        path = entry.path
        if entry.how == "pickled" and self._is_as_imported(own, entry, parts):
            value = own
        else:
            value = self._choose(own, self.entries.load(entry, self.find, parts), path)
            may_keep_own = entry.how != "same" and id(own) not in self._homes and path[-1] not in hidden.STEPS
            if may_keep_own:
                value = own if places.is_flat(own) and _equal(own, value) else refill(own, value)
        if type(value) in FILLABLE and entry.how != "same":
            self._contents[path] = value.copy()
        return value

    def _note(self, path: Path, parts: dict[int, Any]) -> None:
        """Record that these objects have their home at the path. An earlier record stands."""
        known = self._objects.setdefault(path, {})
        if places.has_identity(root := parts[ROOT]):
            self._homes.setdefault(id(known.setdefault(ROOT, root)), (path, ROOT))
        for number, part in parts.items():
            if places.has_identity(part):
                self._homes.setdefault(id(known.setdefault(number, part)), (path, number))

    def _is_as_imported(self, own: Any, entry: SnapshotEntry, parts: dict[int, Any]) -> bool:
        """Tell whether the caller has left the value alone. Then no copy, however faithful, is as good."""
        if own is MISSING or type(own) in SCALARS:
            return False
        if entry.content.digest:
            if datasets.digest(own, entry.content.length) != entry.content.digest:
                return False
            self._unlisted[entry.path] = own
            return True
        is_dataset = entry.content.length > datasets.DATASET and not entry.content.refers_to
        homes = None if is_dataset else self._homes  # looking each part up takes longer than the import
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                mine = parcel.dump((own,), self._backends, homes, self.entries.state.whole)
        except Exception:
            return False
        if not self._is_pickle_of(mine, entry):
            return False
        if is_dataset:
            self._unlisted[entry.path] = own
        else:
            parts.update(mine.parts())
        return True

    def _choose(self, own: Any, theirs: Any, path: Path, depth: int = 4) -> Any:
        """Return the caller's value, but for what the module works out from the process that it is in."""
        if own is theirs or _equal(own, theirs):
            return theirs
        own_fields, their_fields = places.fields(own), places.fields(theirs)
        if own_fields is None or their_fields is None:
            if own is not MISSING and not self._is_assigned(path) and self._is_per_process(own, theirs, path):
                return own
            self.taken_over[path] = theirs
        elif depth:
            for name, their_field in list(their_fields.items()):
                chosen = self._choose(own_fields.get(name, MISSING), their_field, (*path, name), depth - 1)
                if chosen is not their_field:
                    their_fields[name] = chosen
        return theirs

    def _is_per_process(self, own: Any, theirs: Any, path: Path) -> bool:
        if self._differs_by_pid(own, theirs):  # no reference import repeats that
            return True
        if path[-1] in hidden.STEPS or callable(own):
            return False
        backends = imported(self._backends)
        own_signature = reference.signature(own, backends)
        their_signature = reference.signature(theirs, backends)
        if own_signature is None or their_signature is None or own_signature == their_signature:
            return False
        if any(backend.is_generator(own) for backend in backends):
            # Two imports agree on a seeded one. With the caller's copy of any other, all trials would draw alike.
            is_unseeded = self._ask_reference(path) not in (own_signature, None)
            if is_unseeded:
                self.own_generators.add(id(own))
            return is_unseeded
        return self._ask_reference(path) == their_signature

    def _differs_by_pid(self, own: Any, theirs: Any) -> bool:
        if type(own) is not type(theirs) or type(own) not in (int, str):
            return False
        pid, callers_pid = str(os.getpid()), str(self.entries.state.pid)
        return pid in str(own) and str(own).replace(pid, callers_pid) == str(theirs)

    def _is_assigned(self, path: Path) -> bool:
        return not self.entries.state.assigned_names.isdisjoint((path, path[-1]))

    def _say_lost(self, path: Path, reason: str) -> None:
        text = (
            f"{places.spelling(path)} cannot be sent to trials ({reason}), so they would have it as the module's "
            "import leaves it. Fix: set it inside the function, or in one that you pass as initializer=."
        )
        self._differs(Remark((places.spelling(path), *map(str, path)), text))


def _is_plainly_right(own: Any, entry: SnapshotEntry) -> bool:
    """Tell an equal constant, or the same module."""
    if entry.how == "plain":
        return type(own) is type(entry.content) and type(own) in SCALARS and own == entry.content
    if entry.how == "named":
        module, name = entry.content
        return type(own) is ModuleType and not name and own is sys.modules.get(module)
    return False


def _globals_of(module: str) -> list[Any]:
    return list(attributes(sys.modules.get(module)).values())


def _are_same(some: list[Any], others: list[Any]) -> bool:
    """Not by `id`, each call of which is an event for the observer."""
    return len(some) == len(others) and all(map(operator.is_, some, others))


def _equal(one: Any, other: Any) -> bool:
    return pickling.is_plain(one) and pickling.is_plain(other) and repr(one) == repr(other)  # 1 is not 1.0


def refill(own: Any, theirs: Any) -> Any:
    """Change a container in place, for the sake of whoever holds it already. Return the one to use."""
    if own is theirs or type(own) is not type(theirs):
        return theirs
    if type(own) is list:
        own[:] = theirs
    elif type(own) in (dict, set) or (isinstance(own, dict) and type(own).__module__ == "collections"):
        own.clear()
        own.update(theirs)
    elif places.fields(own) is attributes(own) and type(own).__base__ is object:
        refill(attributes(own), attributes(theirs))
    else:
        return theirs
    return own
