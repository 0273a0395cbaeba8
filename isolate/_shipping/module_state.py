"""Giving the user's modules, as a worker imports them, the values that they have in the caller."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .._backend import Backend
from .._host import origins
from .._wire.blob import same_bytes
from .._wire.messages import Entry, Path, State
from . import bindings, functions, hidden, parcel, pickling, places
from .pickling import SCALARS
from .places import MISSING, ROOT

if TYPE_CHECKING:
    from .provenance import Provenance


class Entries:
    """Reads the entries of one `State`."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.assigned, self.by_name, self.libraries = pickle.loads(state.others)

    @functools.cached_property
    def _pieces(self) -> Sequence[Any]:
        return self.state.pieces.open()

    def of_module(self, name: str) -> list[Entry]:
        return list(pickle.loads(self.state.modules[name])) if name in self.state.modules else []

    def pickle_of(self, entry: Entry) -> list[Any]:
        stream, *buffers = (self._pieces[position] for position in entry[2][0])
        return [stream[: entry[2][1]], *buffers]

    def load(self, entry: Entry, find: Callable[[Path], Any], parts: dict[int, Any] | None = None) -> Any:
        _, how, content = entry
        if how == "plain":
            return content
        if how == "same":
            return find(content)
        if how == "named":
            module = importlib.import_module(content[0])
            return getattr(module, content[1]) if content[1] else module
        stream, *buffers = (self._pieces[position] for position in content[0])
        with bindings.keeping():
            return parcel.load(stream, buffers, find, parts)[0]

    def has_changed(self, entry: Entry, earlier: Entries, old: Entry | None) -> bool:
        if old and entry[1] == old[1] == "pickled":
            return not _same_pickle(self.pickle_of(entry), earlier.pickle_of(old))
        return not old or repr(old[1:]) != repr(entry[1:])


class ModuleState:
    def __init__(
        self,
        entries: Entries,
        backends: Sequence[Backend],
        provenance: Callable[[], Provenance],
        warn: Callable[[str], None],
    ) -> None:
        self.entries = entries
        self._backends = backends
        self._provenance = provenance
        self._warn = warn
        self._objects: dict[Path, dict[int, Any]] = {}  # what the caller's objects and their parts are here
        self._contents: dict[Path, Any] = {}  # of containers, as the caller has them
        self._homes: dict[int, Path] = {}
        self._unsettled: list[tuple[str, list[Entry], list[int]]] = []
        self._applied: set[str] = set()

    def find(self, home: Path) -> Any:
        """Return one of the caller's objects. Its module is not imported just for that."""
        path, number = home
        if number not in self._objects.get(path, ()):
            entry = next(entry for entry in self.entries.of_module(path[0]) if entry[0] == path)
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
            for entry in (left if bound == _bound(each) else self._to_apply(each))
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
            old = {entry[0]: entry for entry in earlier.of_module(name)}
            for entry in entries.of_module(name):
                path, how, content = entry
                sources = content[3] if how == "pickled" else content[:1] if how == "same" else ()
                if entries.has_changed(entry, earlier, old.get(path)) or not stale.isdisjoint(sources):
                    changed.append(entry)
                    stale.add(path)
                    self._contents.pop(path, None)
                    for part in self._objects.pop(path, {}).values():
                        self._homes.pop(id(part), None)
        for entry in changed:
            if entry[0][0] in self._applied:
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
            self._say_lost(entry[0], f"{type(error).__name__}: {error}")

    def _apply(self, entry: Entry) -> None:
        path, how, content = entry
        own, state = places.get(path), self.entries.state
        if how in ("unsendable", "parts"):
            if content and (type(own).__name__ != content[0] or (how != "parts" and self._is_assigned(path))):
                self._say_lost(path, content[1])
            return
        parts: dict[int, Any] = {}
        is_edited = path[0] in state.edited and not self._is_assigned(path)
        if (value := own if is_edited else self._value_for(own, entry, parts)) is not own:
            if callable(own):
                functions.replaced.setdefault((path[0], places.spelling(path[1:])), own)
            places.put(path, value)
        if how in ("plain", "pickled") and value is not MISSING:
            self._note(path, parts | {ROOT: value})
        if how == "pickled" and content[2] == (True, True) and not self._draws_afresh(own, entry):
            self._warn(
                f"{places.spelling(path)} holds a random generator. Every trial starts with it in the same state, "
                "so they all draw the same numbers. Fix: create it inside the function."
            )

    def _value_for(self, own: Any, entry: Entry, parts: dict[int, Any]) -> Any:
        path, how, _ = entry
        if (known := self._objects.get(path, {}).get(ROOT, MISSING)) is not MISSING:  # others hold it already
            if path[-1] in hidden.STEPS:
                return own
            if known is own and path in self._contents:  # later imports may have added to it again
                return refill(own, self._contents[path])
            return self._choose(own, known, path)
        if how == "pickled" and (self._is_as_imported(own, entry, parts) or self._draws_afresh(own, entry)):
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
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                mine = parcel.dump((own,), self._backends, self._homes, self.entries.state.whole)
        except Exception:
            return False
        if same := _same_pickle([mine.stream[: mine.length], *mine.buffers], self.entries.pickle_of(entry)):
            parts.update(mine.parts())
        return same

    def _draws_afresh(self, own: Any, entry: Entry) -> bool:
        """Tell an unseeded generator, of which the caller's copy would make all trials draw alike."""
        if not entry[2][2][0] or own is MISSING:
            return False
        return self._provenance().is_unseeded(entry[0]) and not self._is_assigned(entry[0])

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
        name = path[-2] if path[-2] == "__defaults__" or path[-1] == "__cache__" else path[-1]
        if not self._may_be_per_process(own) or not self._provenance().is_per_process(path[0], name):
            return theirs
        if self._is_assigned(path):
            return theirs
        if self._provenance().assigns_any_name():
            self._warn(
                f"{places.spelling(path)} is worked out at import, and is {own!r} in a trial but {theirs!r} in the "
                "caller. Trials keep their own. Fix: to override it, assign it by name, not with setattr."
            )
        return own

    def _may_be_per_process(self, value: Any) -> bool:
        if type(value) in (list, tuple, set):
            return all(map(self._may_be_per_process, value))
        kind = type(value)
        return (
            kind in SCALARS
            or hasattr(kind, "__fspath__")
            or kind.__name__ == "dtype"
            or kind.__module__ == "isolate"  # what `current()` returned
            or bool(origins.PROCESS.search(kind.__name__))
        )

    def _is_assigned(self, path: Path) -> bool:
        return self._provenance().is_assigned(path, self.entries.state.modules)

    def _say_lost(self, path: Path, reason: str) -> None:
        self._warn(
            f"{places.spelling(path)} cannot be sent to trials ({reason}), so they have it as the module's import "
            "leaves it. Fix: set it inside the function, or in one that you pass as initializer=."
        )


def _bound(module: str) -> list[int]:
    """Return something that changes when any of the module's globals is assigned."""
    return list(map(id, places.attributes(sys.modules.get(module)).values()))


def _equal(one: Any, other: Any) -> bool:
    return pickling.is_plain(one) and pickling.is_plain(other) and repr(one) == repr(other)  # 1 is not 1.0


def _same_pickle(one: Sequence[Any], other: Sequence[Any]) -> bool:
    return len(one) == len(other) and all(map(same_bytes, one, other))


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
