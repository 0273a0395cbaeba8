"""The caller's state in a worker. Each part is applied as soon as its module is imported, and only once."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from isolate._backend import Backend, imported
from isolate._state.pickles import functions
from isolate._state.remarks import Remark
from isolate._state.snapshot import places, surroundings
from isolate._state.snapshot.entries import Assignment, Entries, ScriptGlobal, SnapshotEntry
from isolate._state.snapshot.module_state import ModuleState, refill
from isolate._state.snapshot.reference import Doubt, TakenOver, small_pickle
from isolate._state.values import MISSING
from isolate._workers.wire.messages import Path, State

from . import environment
from .imports import ImportHook


class Carried:
    """`caller_environment` is what the user's modules saw when the caller imported them."""

    def __init__(
        self,
        state: State,
        imports: ImportHook,
        backends: Sequence[Backend],
        caller_environment: Mapping[str, str],
        ask_reference: Callable[[Doubt], int | None],
        differs: Callable[[Remark], None],
    ) -> None:
        self._entries = Entries(state)
        self._modules = ModuleState(self._entries, backends, self._reference, differs)
        self.find, self.own_generators = self._modules.find, self._modules.own_generators
        self.answers: dict[Path, int | None] = {}  # of the reference import
        self._ask_reference = ask_reference
        self._imports = imports
        self._backends = backends
        self._caller_environment = caller_environment
        self._differs = differs
        self._awaited: set[str] = set()
        self._restored: dict[str, Any] = {}  # libraries' settings, by the backend's name
        self._is_loaded = False

    @property
    def state(self) -> State:
        return self._entries.state

    def begin(self) -> None:
        surroundings.restore_interpreter(self._entries.state.surroundings, loaded=False)
        self._await(self._entries, None)

    def loaded(self) -> None:
        """Apply what has to wait until the function is loaded."""
        self._is_loaded = True
        surroundings.restore_interpreter(self._entries.state.surroundings, loaded=True)
        for package, restore in surroundings.loggers(self._entries.state.surroundings):
            self._imports.when_imported(package, restore)

    def advance(self, state: State) -> None:
        """Go on to the state of a later call. What the caller has not changed stays as the worker left it."""
        earlier, self._entries = self._entries, Entries(state)
        environment.assign({name: self._caller_environment.get(name) for name in earlier.state.variables})
        environment.assign(state.variables)
        self._modules.advance(self._entries)
        self._await(self._entries, earlier)
        if self._is_loaded and state.surroundings != earlier.state.surroundings:
            self.loaded()

    def _await(self, entries: Entries, earlier: Entries | None) -> None:
        """Arrange for all that is new since the `earlier` state to be applied."""
        for name in entries.state.modules.keys() - self._awaited:
            self._awaited.add(name)
            self._imports.when_imported(name, functools.partial(self._modules.imported, name))
        self._await_libraries(entries, earlier)
        self._await_assignments(entries, earlier)
        for name in entries.state.imports:
            with contextlib.suppress(ImportError):  # the function may well do without it, on another machine
                importlib.import_module(name)
        self._set_script_globals(entries, earlier)

    def _await_libraries(self, entries: Entries, earlier: Entries | None) -> None:
        for backend in self._backends:
            entry = entries.libraries.get(backend.name)
            if entry is None:
                continue
            if not earlier or entries.has_changed(entry, earlier, earlier.libraries.get(backend.name)):
                self._imports.when_imported(backend.module, functools.partial(self._restore, backend))

    def _await_assignments(self, entries: Entries, earlier: Entries | None) -> None:
        for module, assigned in entries.assigned.items():
            before = {entry.path: entry for entry in earlier.assigned.get(module, ())} if earlier else {}
            for entry in assigned:
                if not earlier or entries.has_changed(entry, earlier, before.get(entry.path)):
                    self._imports.when_imported(module, functools.partial(self._assign, entries, entry))

    def _set_script_globals(self, entries: Entries, earlier: Entries | None) -> None:
        main = vars(sys.modules["__main__"])
        for name, entry in entries.by_name.items():
            if cast(ScriptGlobal, entry.path).is_late:
                main["__getattr__"] = self._global
            elif not earlier or entries.has_changed(entry, earlier, earlier.by_name.get(name)):
                with self._saying(f"The script's {name}", name):
                    value = entries.load(entry, self.find)
                    if earlier or name not in main:
                        main[name] = value

    def _global(self, name: str) -> Any:
        if name not in self._entries.by_name:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return self._entries.load(self._entries.by_name[name], self.find)

    def _restore(self, backend: Backend) -> None:
        if entry := self._entries.libraries.get(backend.name):
            with self._saying(f"The caller's settings of {backend.name}", backend.name):
                settings = self._restored[backend.name] = self._entries.load(entry, self.find)
                backend.restore(settings)

    def _assign(self, entries: Entries, entry: SnapshotEntry) -> None:
        assignment = cast(Assignment, entry.path)
        module, last = assignment.module, assignment.steps[-1]
        name = ".".join(str(step.key) for step in assignment.steps)
        with self._saying(f"{assignment.place}: {module}.{name}", module.partition(".")[0]):
            value = entries.load(entry, self.find)
            holder = places.ModuleVariable(module, assignment.steps[:-1]).value()
            own = MISSING
            with contextlib.suppress(LookupError, AttributeError):
                own = places.follow(holder, last)
            self._modules.taken_over[(module, *(step.key for step in assignment.steps))] = value
            if callable(own):
                functions.replaced.setdefault((module, name), own)
            if assignment.in_place:
                value = refill(own, value)
            if value is own:
                return
            if last.kind == "item":
                holder.__setitem__(last.key, value)
            else:
                setattr(holder, last.key, value)

    @contextlib.contextmanager
    def _saying(self, what: str, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            text = (
                f"{what} could not be set in a trial ({type(error).__name__}: {error}). Fix: set it inside the "
                "function, or in one that you pass as initializer=."
            )
            self._differs(Remark((name,), text))

    def _reference(self, path: Path) -> int | None:
        if path not in self.answers:
            self.answers[path] = self._ask_reference(Doubt(path, tuple(self._taken_over(but=path[0]))))
        return self.answers[path]

    def _taken_over(self, but: str) -> Iterator[TakenOver]:
        """Yield what is small of the state that has been applied to any other module."""
        backends = imported(self._backends)
        steps = [
            (backend.module, functools.partial(backend.restore, self._restored[backend.name]))
            for backend in backends
            if backend.name in self._restored
        ]
        for place, value in list(self._modules.taken_over.items()):
            steps.append((place[0], functools.partial(places.put, place, value)))
        for module, step in steps:
            if module != but and (pickled := small_pickle(step, backends)):
                yield TakenOver(module, pickled)
