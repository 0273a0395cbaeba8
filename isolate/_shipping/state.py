"""Writing down what the caller has changed since it started: its own modules, and libraries' settings.

Each value is an entry of its own, so one that cannot be sent costs no other. A worker keeps what its
own import made wherever that is equal (`module_state.py`).
"""

from __future__ import annotations

import fnmatch
import functools
import io
import sys
import warnings
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from .._backend import Backend
from .._host import origins
from .._text import one_line, shorten
from .._wire.messages import Entry, Path
from .._wire.pieces import LARGE
from . import by_name, code, edits, hidden, parcel, pickling, places, surroundings
from .functions import is_the_scripts
from .pickling import SCALARS
from .reach import Reach, called_from, imported_by, met_by
from .set_up import Assignment, SetUp

_NUMBERS = frozenset({type(None), bool, int, float})
_NAMED = (type, FunctionType, BuiltinFunctionType, hidden.CACHED)


def name_for(value: Any) -> tuple[str, str] | None:
    """Return the module and the name by which any process finds a module, a class or a function."""
    if is_the_scripts(value):  # whatever name `wraps` has given it
        return None
    if issubclass(type(value), ModuleType):
        name = places.attributes(value).get("__name__")
        return (name, "") if sys.modules.get(name) is value and name != "__main__" else None
    if (
        issubclass(type(value), _NAMED)
        and isinstance(module := value.__module__, str)
        and module != "__main__"
    ) and places.attributes(sys.modules.get(module)).get(value.__qualname__) is value:
        return module, value.__qualname__
    return None


class Capture:
    """The caller's state now, as far as code that starts from `roots` can tell."""

    def __init__(
        self, roots: Sequence[Any], reach: Reach, backends: Sequence[Backend], like: Capture | None
    ) -> None:
        """`like` is an earlier capture on the user's thread, whose settings this one takes over."""
        self.reach = reach
        self.is_new = True
        self.homes: dict[int, Path] = {}  # of the objects that travel with a module
        self.pieces: list[memoryview] = []
        self.modules: dict[str, list[Entry]] = {}
        self.edited: set[str] = set()
        self.remarks: list[str] = []
        self._backends = backends
        self._positions: dict[tuple[int, int], int] = {}  # of buffers, by their owners' ids and sizes
        self._alive: list[Any] = []  # an id means nothing once its object is gone
        self._unsendable: set[Path] = set()
        self.called = called_from(roots)
        self._names = {name for fn in self.called for name in code.names(fn.__code__)}
        reach.widen()
        self.set_up: SetUp = like.set_up if like else SetUp(self.called, reach.modules)
        reach.add(sys.modules[name] for name in self.set_up.imports)
        self._add_modules()
        self.settings: dict[str, Any] = like.settings if like else {b.name: b.capture() for b in backends}
        self.libraries = {b.name: entry for b in backends if (entry := self._of_library(b))}
        self.assigned: dict[str, list[Entry]] = {}
        for assignment in self.set_up.assignments.values():
            self._add_assignment(assignment)
        named, late = by_name.wanted(self.called, [root for root in roots if isinstance(root, type)])
        entries = {name: self._entry((name, name in late), value) for name, value in named.items()}
        self.by_name = {name: entry for name, entry in entries.items() if entry[1] != "unsendable"}
        self._add_modules()
        for name in [name for name in origins.users_modules() if name not in self.modules]:
            # What only an import reads: `from config import PATH` leaves no other trace of `config`.
            simple = [item for item in vars(sys.modules[name]).items() if item[0][:2] != "__"]
            self.modules[name] = [
                ((name, k), "plain", v)
                for k, v in simple
                if pickling.is_plain(v) and sys.getsizeof(v) < LARGE
            ]
            self.edited.update([name] if self.modules[name] and edits.is_edited(sys.modules[name]) else [])
        self._remark_on_calls()

    def _add_modules(self) -> None:
        self.reach.widen()
        while new := self.reach.modules - self.modules.keys():
            # A module is listed once its import has ended, so whoever made an object comes first.
            for name in [name for name in list(sys.modules) if name in new]:
                entries = self.modules[name] = []
                for path, value in places.of_module(name).items():
                    if type(value) in _NUMBERS:
                        entries.append((path, "plain", value))
                    else:
                        self._add_place(path, value, entries)
                if edits.is_edited(sys.modules[name]):
                    self.edited.add(name)
                    self.remarks.append(
                        f"{origins.location(sys.modules[name])} was edited after it was imported. Trials run it as "
                        f"it is now, and this process as it was. Fix: importlib.reload({name}), or %autoreload."
                    )
            self.reach.widen()

    def _add_place(self, path: Path, value: Any, entries: list[Entry], depth: int = 3) -> None:
        entry = self._entry(path, value)
        if entry[1] != "unsendable":
            entries.append(entry)
            if entry[1] in ("plain", "pickled"):
                for number, part in {
                    places.ROOT: value,
                    **(self._last.parts() if entry[1] == "pickled" else {}),
                }.items():
                    if places.has_identity(part):
                        self._alive.append(part)
                        self.homes.setdefault(id(part), (path, number))
        elif depth and (parts := places.fields(value)):
            self._unsendable.add(path)
            entries.append((path, "parts", self._if_missed(entry)))
            for name, part in list(parts.items()):
                self._add_place((*path, name), part, entries, depth - 1)
        else:
            self._unsendable.add(path)
            if type(value) is io.TextIOWrapper and value.mode == "w" and not value.closed:
                surroundings.write_at_the_end(value)
            entries += [entry] if self._if_missed(entry) else []

    def _if_missed(self, entry: Entry) -> Any:
        """Return what to say of an unsendable value, if trials use it and do not make their own."""
        name = entry[0][-1]
        users = [fn.__code__ for fn in self.called if name in code.variables(fn.__code__)]
        users += [fn.__code__ for fn in self.called if name in fn.__code__.co_consts]
        makes = any(
            name in code.operands(part, "STORE_GLOBAL", "STORE_ATTR")
            for part in users
            if part.co_name != "__init__"
        )
        return entry[2] if users and not makes else None

    def _entry(self, path: Path, value: Any) -> Entry:
        if type(value) in SCALARS and places.is_flat(value):
            return path, "plain", value
        if id(value) in self.homes:
            return path, "same", self.homes[id(value)]
        if (name := name_for(value)) and (not origins.is_users(name[0]) or name[0] in self.reach.modules):
            return path, "named", name
        if places.is_flat(value):
            return path, "plain", value
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about a value that the user never asked us to pickle
                pickled = parcel.dump((value,), self._backends, self.homes, self.reach.modules)
        except MemoryError:
            raise
        except Exception as error:
            reason = shorten(one_line(f"{type(error).__name__}: {error}"), 200)
            return path, "unsendable", (type(value).__name__, reason)
        self._last = pickled
        self.reach.add(met_by(pickled.notes))
        used = path[-1] in self._names
        self.remarks += pickled.notes.remarks if used else []
        draws = bool(pickled.notes.generators), used
        return (
            path,
            "pickled",
            (
                [self._hold(b) for b in (pickled.stream, *pickled.buffers)],
                pickled.length,
                draws,
                pickled.notes.sources,
            ),
        )

    def _hold(self, buffer: memoryview) -> int:
        key = id(buffer.obj), buffer.nbytes
        if key not in self._positions:
            self._positions[key] = len(self.pieces)
            self.pieces.append(buffer)
        return self._positions[key]

    def _of_library(self, backend: Backend) -> Entry | None:
        if (state := self.settings.get(backend.name)) is None:
            return None
        entry = self._entry((backend.name,), state)
        if entry[1] == "unsendable" and isinstance(state, dict):
            parts = {key: self._entry((key,), value) for key, value in state.items()}
            lost = {key: part[2][1] for key, part in parts.items() if part[1] == "unsendable"}
            entry = self._entry((backend.name,), {key: state[key] for key in state if key not in lost})
        else:
            lost = {"its state": entry[2][1]} if entry[1] == "unsendable" else {}
        for key, reason in lost.items() if origins.top(backend.module) in self.packages() else ():
            self.remarks.append(
                f"{backend.name}: {key} cannot be sent to trials ({reason}). Fix: {_IN_INITIALIZER}"
            )
        return None if entry[1] == "unsendable" else entry

    def _add_assignment(self, assignment: Assignment) -> None:
        module, steps, in_place, place = assignment
        name = ".".join([module, *(str(key) for _, key in steps)])
        is_left_out = (module, steps[0][1]) in self._unsendable and steps[1:]
        if self._is_carried(name) or not (
            origins.is_installed(module) or module == "builtins" or is_left_out
        ):
            return
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                value = functools.reduce(places.follow, steps, sys.modules[module])
        except Exception:  # that line has not run
            return
        if in_place and not isinstance(value, (dict, list, set)):
            return
        entry = self._entry((module, steps, in_place, place), value)
        if entry[1] != "unsendable":
            self.assigned.setdefault(module, []).append(entry)
        elif origins.top(module) in self.packages():
            self.remarks.append(
                f"{place}: {name} cannot be sent to trials ({entry[2][1]}). Fix: {_IN_INITIALIZER}"
            )

    def packages(self) -> set[str]:
        inside = (name for fn in self.called for name in imported_by(fn))
        return set(map(origins.top, (*self.reach.installed, *self.reach.modules, *inside)))

    def _is_carried(self, name: str) -> bool:
        patterns = (pattern for backend in self._backends for pattern in backend.carries)
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    def _remark_on_calls(self) -> None:
        calls = [call for call in self.set_up.calls if not self._is_carried(call.name)]
        for call in calls:
            package, verb = origins.top(call.name), call.name.rpartition(".")[2]
            if package in self.packages() and not any(verb in code.names(fn.__code__) for fn in self.called):
                self.remarks.append(
                    f"{call.place}: {call.spelling}() sets up {package} in this process only. Trials use {package} "
                    f"too, and start without that. Fix: {_IN_INITIALIZER}"
                )


_IN_INITIALIZER = "do it inside the function, or in one that you pass as initializer=."
