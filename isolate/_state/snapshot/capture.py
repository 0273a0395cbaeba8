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

from isolate._backend import Backend
from isolate._state.pickles import hidden, parcel, pickling
from isolate._state.pickles.functions import is_the_scripts
from isolate._state.pickles.pickling import SCALARS
from isolate._state.remarks import Remark
from isolate._state.text import code
from isolate._system import origins
from isolate._text import one_line, shorten
from isolate._workers.wire.messages import Path
from isolate._workers.wire.pieces import LARGE

from . import by_name, package_variables, places, reference
from .entries import Entry, Pickle, Unsendable
from .reach import Reach, called_from, imported_by, met_by
from .set_up import Assignment, Call, SetUp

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
        self.homes: dict[int, Path] = {}  # of the objects that travel with a module
        self.pieces: list[memoryview] = []
        self.modules: dict[str, list[Entry]] = {}
        self.remarks: list[Remark] = []
        self.open_files: list[Any] = []  # of modules, to which trials may add lines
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
        self._carried_calls: set[Call] = set()
        for assignment in self.set_up.assignments.values():
            self._add_assignment(assignment)
        self._add_packages()
        named, late = by_name.wanted(self.called, [root for root in roots if isinstance(root, type)])
        entries = {name: self._entry((name, name in late), value) for name, value in named.items()}
        self.by_name = {name: entry for name, entry in entries.items() if entry.how != "unsendable"}
        self._add_modules()
        for name in [name for name in origins.users_modules() if name not in self.modules]:
            # What only an import reads: `from config import PATH` leaves no other trace of `config`.
            simple = [item for item in vars(sys.modules[name]).items() if item[0][:2] != "__"]
            self.modules[name] = [
                Entry((name, k), "plain", v)
                for k, v in simple
                if pickling.is_plain(v) and sys.getsizeof(v) < LARGE
            ]
        self._remark_on_calls()

    def let_go(self) -> None:
        """Once the state is packed."""
        self.pieces.clear()
        vars(self).pop("_last", None)

    def _add_modules(self) -> None:
        self.reach.widen()
        while new := self.reach.modules - self.modules.keys():
            # A module is listed once its import has ended, so whoever made an object comes first.
            for name in [name for name in list(sys.modules) if name in new]:
                entries = self.modules[name] = []
                for path, value in places.of_module(name).items():
                    if type(value) in _NUMBERS or (type(value) is str and len(value) < 100):
                        entries.append(Entry(path, "plain", value))
                    else:
                        self._add_place(path, value, entries)
            self.reach.widen()

    def _add_place(self, path: Path, value: Any, entries: list[Entry], depth: int = 3) -> None:
        entry = self._entry(path, value)
        if entry.how != "unsendable":
            entries.append(entry)
            if entry.how in ("plain", "pickled"):
                parts = self._last.parts() if entry.how == "pickled" else {}
                for number, part in {places.ROOT: value, **parts}.items():
                    if places.has_identity(part):
                        self._alive.append(part)
                        self.homes.setdefault(id(part), (path, number))
            return
        self._unsendable.add(path)
        content = entry.content._replace(is_missed=self._is_missed(path[-1]))
        if depth and (fields := places.fields(value)):
            entries.append(Entry(path, "parts", content._replace(outline="")))
            for name, part in list(fields.items()):
                self._add_place((*path, name), part, entries, depth - 1)
        elif content.is_missed:
            entries.append(entry._replace(content=content))
            if type(value) is io.TextIOWrapper and value.mode.startswith("w") and not value.closed:
                self.open_files.append(value)

    def _is_missed(self, name: Any) -> bool:
        """Tell whether trials use the value of this name, and do not make their own."""
        users = [fn.__code__ for fn in self.called if name in code.variables(fn.__code__)]
        users += [fn.__code__ for fn in self.called if name in fn.__code__.co_consts]
        makers = (part for part in users if part.co_name != "__init__")
        return bool(users) and not any(
            name in code.operands(part, "STORE_GLOBAL", "STORE_ATTR") for part in makers
        )

    def _entry(self, path: Path, value: Any) -> Entry:
        if type(value) in SCALARS and places.is_flat(value):
            return Entry(path, "plain", value)
        if id(value) in self.homes:
            return Entry(path, "same", self.homes[id(value)])
        if (name := name_for(value)) and (not origins.is_users(name[0]) or name[0] in self.reach.modules):
            return Entry(path, "named", name)
        if places.is_flat(value):
            return Entry(path, "plain", value)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about a value that the user never asked us to pickle
                pickled = parcel.dump((value,), self._backends, self.homes, self.reach.modules)
        except MemoryError:
            raise
        except Exception as error:
            reason = shorten(one_line(f"{type(error).__name__}: {error}"), 200)
            return Entry(
                path, "unsendable", Unsendable(type(value).__name__, reason, reference.outline(value))
            )
        self._last = pickled
        self.reach.add(met_by(pickled.notes))
        pieces = [self._hold(buffer) for buffer in (pickled.stream, *pickled.buffers)]
        return Entry(path, "pickled", Pickle(pieces, pickled.length, pickled.notes.sources))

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
        lost = {"its state": entry.content.reason} if entry.how == "unsendable" else {}
        if lost and isinstance(state, dict):
            parts = {key: self._entry((key,), value) for key, value in state.items()}
            lost = {key: part.content.reason for key, part in parts.items() if part.how == "unsendable"}
            entry = self._entry((backend.name,), {key: state[key] for key in state if key not in lost})
        for key, reason in lost.items() if origins.top(backend.module) in self.packages() else ():
            text = f"{backend.name}: {key} cannot be sent to trials ({reason}). Fix: {_IN_INITIALIZER}"
            self.remarks.append(Remark((backend.name, str(key)), text))
        return None if entry.how == "unsendable" else entry

    def _add_packages(self) -> None:
        """Carry what the program has left in the variables of packages that have no row, and that trials use."""
        rows, calls = {origins.top(backend.module) for backend in self._backends}, dict[Call, set[Any]]()
        for call in self.set_up.calls:
            package = origins.top(call.module)
            if package not in rows and origins.is_third_party(package) and self._may_be_missed(call):
                if call.steps:
                    calls[call] = package_variables.touched_by(call.module, call.steps)
                else:  # setattr, with a name that is worked out
                    calls[call] = set(package_variables.within(call.module, (), sys.modules[call.module]))
        candidates = set().union(*calls.values())
        changed = reference.changed_in_packages(candidates) if candidates else []
        unsendable = [each for each in changed if self._cannot_send(*each)]
        remade = reference.made_by_importing(self.reach.modules, unsendable)
        for module, steps in [each for each in changed if each not in remade]:
            causes = [call for call in calls if (module, steps) in calls[call]]
            self._carried_calls.update(causes)
            is_needed = any(call.sets_up for call in causes)
            self._add_assignment(
                Assignment(module, steps, False, causes[0].place), is_needed, may_refill=True
            )

    def _cannot_send(self, module: str, steps: reference.Steps) -> bool:
        try:
            value = functools.reduce(places.follow, steps, sys.modules[module])
        except (AttributeError, LookupError):  # it has been deleted
            return False
        return self._entry((module, steps), value).how == "unsendable"

    def _add_assignment(
        self, assignment: Assignment, is_needed: bool = True, may_refill: bool = False
    ) -> None:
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
        is_container = isinstance(value, (dict, list, set))
        if in_place and not is_container:
            return
        entry = self._entry((module, steps, in_place or (may_refill and is_container), place), value)
        if entry.how != "unsendable":
            self.assigned.setdefault(module, []).append(entry)
        elif is_needed and origins.top(module) in self.packages():
            text = (
                f"{place}: {name} cannot be sent to trials ({entry.content.reason}). Fix: {_IN_INITIALIZER}"
            )
            self.remarks.append(Remark((origins.top(module), name, str(steps[-1][1])), text))

    def packages(self) -> set[str]:
        inside = (name for fn in self.called for name in imported_by(fn))
        return set(map(origins.top, (*self.reach.installed, *self.reach.modules, *inside)))

    def _is_carried(self, name: str) -> bool:
        patterns = (
            pattern for backend in self._backends for pattern in (*backend.carries, *backend.per_process)
        )
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    def _may_be_missed(self, call: Call) -> bool:
        """Tell whether trials use the package, and do not make the call themselves."""
        is_repeated = call.steps and call.steps[-1][1] in self._names
        return (
            origins.top(call.module) in self.packages()
            and not is_repeated
            and not self._is_carried(call.name)
        )

    def _remark_on_calls(self) -> None:
        """Set-up that has left no trace in Python is known only by its name, so this may be a false alarm."""
        for call in self.set_up.calls:
            if call.sets_up and call.steps and call not in self._carried_calls and self._may_be_missed(call):
                package = origins.top(call.module)
                text = (
                    f"{call.place}: {call.spelling}() sets up {package} in this process only. Trials use {package} "
                    f"too, and start without that. Fix: {_IN_INITIALIZER}"
                )
                self.remarks.append(Remark((package, call.spelling), text, is_error=False))


_IN_INITIALIZER = "do it inside the function, or in one that you pass as initializer=."
