"""Giving the user's modules, as a worker imports them, the values that they have in the caller.

Each value is a three-way merge. Where the worker's import differs from the caller's value, a reference import
in the caller's surroundings is asked. If the caller still has what that has, the value belongs to the process,
as a rank or a device does, and the worker keeps its own. Otherwise the caller has changed it, and wins.
Assigning the very value that the import gave would be invisible, so what is assigned by name always wins.
"""

from __future__ import annotations

import contextlib
import operator
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from isolate._backend import Backend, imported
from isolate._state.pickles import functions, hidden, parcel, pickling
from isolate._state.pickles.pickling import SCALARS
from isolate._state.remarks import Remark
from isolate._workers.wire.messages import Path

from . import places, reference
from .entries import Entries, Entry, same_pickle
from .places import MISSING, ROOT

_DATASET = 1 << 20  # bytes of pickle, from which a value's parts are listed only if something refers to one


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
        self._backends = backends
        self._ask_reference = ask_reference
        self._differs = differs
        self._objects: dict[Path, dict[int, Any]] = {}  # what the caller's objects and their parts are here
        self._unlisted: dict[Path, Any] = {}  # datasets that are as imported
        self._contents: dict[Path, Any] = {}  # of containers, as the caller has them
        self._homes: dict[int, Path] = {}
        self._unsettled: list[tuple[str, list[Entry], list[Any]]] = []
        self._applied: set[str] = set()

    def find(self, home: Path) -> Any:
        """Return one of the caller's objects. Its module is not imported just for that."""
        path, number = home
        if number not in self._objects.get(path, ()) and path in self._unlisted:
            dataset = self._unlisted.pop(path)
            self._note(path, parcel.dump((dataset,), self._backends).parts() | {ROOT: dataset})
        if number not in self._objects.get(path, ()):
            entry = next(entry for entry in self.entries.of_module(path[0]) if entry.path == path)
            parts: dict[int, Any] = {}
            parts[ROOT] = self.entries.load(entry, self.find, parts)
            self._note(path, parts)  # unless loading has imported the module, and that got there first
        return self._objects[path][number]

    def imported(self, name: str) -> None:
        """Set the module's values now, since the next import may read them, and again when all have run."""
        self._applied.add(name)
        entries = self._to_apply(name)
        if self._is_inside_another():
            for entry in entries:
                with contextlib.suppress(Exception):  # it may need a module that is only half imported
                    self._apply(entry)
            self._unsettled.append((name, entries, _bound(name)))
            return
        earlier, self._unsettled = self._unsettled, []
        again = [
            entry
            for each, left, bound in earlier
            for entry in (left if _are_same(bound, _bound(each)) else self._to_apply(each))
        ]
        for entry in (*again, *entries):
            self._apply_or_say(entry)

    def _to_apply(self, name: str) -> list[Entry]:
        """Return the module's entries, less the many constants and imports that are right already."""
        own, left = places.of_module(name) if name in sys.modules else {}, []
        for entry in self.entries.of_module(name):
            path, how, content = entry
            value = own.get(path, MISSING)
            if how == "named":
                is_right = (
                    type(value) is ModuleType and not content[1] and value is sys.modules.get(content[0])
                )
            else:
                is_right = how == "plain" and type(value) is type(content) in SCALARS and value == content
            left += [] if is_right else [entry]
        return left

    def advance(self, entries: Entries) -> None:
        """Take on what the caller has changed since the last state, and nothing else."""
        earlier, self.entries = self.entries, entries
        changed: list[Entry] = []
        stale: set[Path] = set()
        for name in entries.state.modules:
            old = {entry.path: entry for entry in earlier.of_module(name)}
            for entry in entries.of_module(name):
                path, how, content = entry
                sources = content.refers_to if how == "pickled" else content[:1] if how == "same" else ()
                if entries.has_changed(entry, earlier, old.get(path)) or not stale.isdisjoint(sources):
                    changed.append(entry)
                    stale.add(path)
                    self._contents.pop(path, None)
                    self._unlisted.pop(path, None)
                    for part in self._objects.pop(path, {}).values():
                        self._homes.pop(id(part), None)
        for entry in changed:
            if entry.path[0] in self._applied:
                self._apply_or_say(entry)

    def _is_inside_another(self) -> bool:
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            if (
                frame.f_code.co_name == "<module>"
                and frame.f_globals.get("__name__") in self.entries.state.modules
            ):
                return True
        return False

    def _apply_or_say(self, entry: Entry) -> None:
        try:
            self._apply(entry)
        except Exception as error:
            self._say_lost(entry.path, f"{type(error).__name__}: {error}")

    def _apply(self, entry: Entry) -> None:
        path, how, content = entry
        own = places.get(path)
        if how in ("unsendable", "parts"):
            is_alike = type(own).__name__ == content.kind and content.outline in ("", reference.outline(own))
            if content.is_missed and (not is_alike or (how != "parts" and self._is_assigned(path))):
                self._say_lost(path, content.reason)
            return
        parts: dict[int, Any] = {}
        if (value := self._value_for(own, entry, parts)) is not own:
            if callable(own):
                functions.replaced.setdefault((path[0], places.spelling(path[1:])), own)
            places.put(path, value)
        if how in ("plain", "pickled") and value is not MISSING:
            self._note(path, parts | {ROOT: value})

    def _value_for(self, own: Any, entry: Entry, parts: dict[int, Any]) -> Any:
        path, how, _ = entry
        if (known := self._objects.get(path, {}).get(ROOT, MISSING)) is not MISSING:  # others hold it already
            if path[-1] in hidden.STEPS:
                return own
            if known is own and path in self._contents:  # later imports may have added to it again
                return refill(own, self._contents[path])
            return self._choose(own, known, path)
        if how == "pickled" and self._is_as_imported(own, entry, parts):
            value = own
        else:
            value = self._choose(own, self.entries.load(entry, self.find, parts), path)
            if how != "same" and id(own) not in self._homes:
                if path[-1] not in hidden.STEPS:  # those are read as copies
                    value = own if places.is_flat(own) and _equal(own, value) else refill(own, value)
        if type(value) in (list, dict, set) and how != "same":
            self._contents[path] = value.copy()
        return value

    def _note(self, path: Path, parts: dict[int, Any]) -> None:
        known = self._objects.setdefault(path, {})
        if places.has_identity(root := parts[ROOT]):
            self._homes.setdefault(id(known.setdefault(ROOT, root)), (path, ROOT))
        for number, part in parts.items():
            if places.has_identity(part):
                self._homes.setdefault(id(known.setdefault(number, part)), (path, number))

    def _is_as_imported(self, own: Any, entry: Entry, parts: dict[int, Any]) -> bool:
        """Tell whether the caller has left the value alone. Then no copy, however faithful, is as good."""
        if own is MISSING or type(own) in SCALARS:
            return False
        is_dataset = entry.content.length > _DATASET and not entry.content.refers_to
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                homes = (
                    None if is_dataset else self._homes
                )  # looking each part up takes longer than the import
                mine = parcel.dump((own,), self._backends, homes, self.entries.state.whole)
        except Exception:
            return False
        if not same_pickle([mine.stream[: mine.length], *mine.buffers], self.entries.pickle_of(entry)):
            return False
        if is_dataset:
            self._unlisted[entry.path] = own
        else:
            parts.update(mine.parts())
        return True

    def _choose(self, own: Any, theirs: Any, path: Path, depth: int = 4) -> Any:
        """Return the caller's value, but for what the module works out from the process that it is in."""
        if own is theirs or own is MISSING or _equal(own, theirs):
            return theirs
        mine, parts = places.fields(own), places.fields(theirs)
        if mine is not None and parts is not None:
            for name in [name for name in parts if name in mine] if depth else ():
                part = self._choose(mine[name], parts[name], (*path, name), depth - 1)
                if part is not parts[name]:
                    parts[name] = part
            return theirs
        return own if not self._is_assigned(path) and self._is_per_process(own, theirs, path) else theirs

    def _is_per_process(self, own: Any, theirs: Any, path: Path) -> bool:
        if type(own) is type(theirs) in (int, str) and str(os.getpid()) in str(own):  # no import repeats that
            if str(own).replace(str(os.getpid()), str(self.entries.state.pid)) == str(theirs):
                return True
        if path[-1] in hidden.STEPS or callable(own):
            return False
        backends = imported(self._backends)
        here, callers = (reference.signature(value, backends) for value in (own, theirs))
        if here is None or callers is None or here == callers:
            return False
        if any(backend.is_generator(own) for backend in backends):
            # Two imports agree on a seeded one. With the caller's copy of any other, all trials would draw alike.
            if is_unseeded := self._ask_reference(path) not in (here, None):
                self.own_generators.add(id(own))
            return is_unseeded
        return self._ask_reference(path) == callers

    def _is_assigned(self, path: Path) -> bool:
        return path[-1] in self.entries.state.assigned_names

    def _say_lost(self, path: Path, reason: str) -> None:
        text = (
            f"{places.spelling(path)} cannot be sent to trials ({reason}), so they would have it as the module's "
            "import leaves it. Fix: set it inside the function, or in one that you pass as initializer=."
        )
        self._differs(Remark((places.spelling(path), *map(str, path)), text))


def _bound(module: str) -> list[Any]:
    return list(places.attributes(sys.modules.get(module)).values())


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
    elif places.fields(own) is places.attributes(own) and type(own).__base__ is object:
        refill(places.attributes(own), places.attributes(theirs))
    else:
        return theirs
    return own
