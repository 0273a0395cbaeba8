"""Packing a function and the caller's state, as they are now, for the workers."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import threading
from collections.abc import Mapping
from types import FunctionType
from typing import Any, NamedTuple

from isolate._api.options import Options
from isolate._backend import Backend, imported, known_backends, known_libraries
from isolate._commands.command import Command
from isolate._commands.plan import CommandPlan
from isolate._state.pickles import parcel
from isolate._state.remarks import Remark, Remarks
from isolate._state.snapshot import entries, seeding, sources, surroundings
from isolate._state.snapshot.capture import Capture
from isolate._state.snapshot.reach import Reach, called_from, met_by
from isolate._state.text import code, program
from isolate._state.writes.later_changes import LaterChanges
from isolate._state.writes.lost_writes import WatchedValues as Watched
from isolate._store.inputs.keys import digest
from isolate._system import origins
from isolate._system.collector import collector_paused
from isolate._workers.wire.changes import Target
from isolate._workers.wire.messages import SCRIPT_VARIABLE, Job, Script, State, StaticImports
from isolate._workers.wire.pieces import HUGE, LARGE, Parcel, Pieces
from isolate._workers.wire.scripts import Head

from .rerun import refuse_rerun
from .watchlist import Watchlist

_LOCAL = ("CUDA_", "RAY_", "ISOLATE_")
_capturing = threading.RLock()  # a capture sets the warning filters aside for moments


class PackedCall(NamedTuple):
    call: Parcel
    imports: StaticImports
    state: State | None  # if not the job's
    watched: Watched | None = None
    targets: tuple[Target, ...] = ()


class _Captured(NamedTuple):
    state: State
    capture: Capture


class JobBuilder:
    """Knows the backends of one sweep, and packs things with their help."""

    def __init__(self, options: Options) -> None:
        self._options = options
        known = known_backends()
        if isinstance(options.backend, Backend):
            known[options.backend.name] = options.backend
        self._frameworks = list(known.values())
        self.backends = [*self._frameworks, *(row for row in known_libraries() if row.name not in known)]
        if options.backend == "auto":
            self._chosen = self._frameworks
        elif isinstance(options.backend, str):
            self._chosen = [known[options.backend]]
        else:
            self._chosen = [options.backend] if options.backend else []
        self.heads: list[Head] = []  # of the commands that the job's function runs
        self._plan = CommandPlan(options, self._frameworks)
        self.remarks = Remarks(options.may_differ)
        self._watchlist = Watchlist(options, self.remarks)
        self.open_files = contextlib.ExitStack()  # the caller's, to which trials add lines
        self._appended: set[Any] = set()
        self._state: State | None = None
        self._thread = threading.get_ident()
        self._environment = dict(os.environ)

    def job(self, fn: Any, entry: Any, constants: dict[str, Any]) -> Job:
        """Pack what every trial shares. `entry` is the user's function, if `fn` only wraps it."""
        refuse_rerun()
        o = self._options
        self._entry, self._fixed = entry, {**o.fixed, **constants}
        shared = {f"{code.name_of(entry)}()": fn, "fixed": self._fixed}
        shared |= {"initializer": o.initializer, "initargs": o.initargs}
        pickled, reach = parcel.serialize(shared, self.backends), Reach()
        self._roots, self._loggers = met_by(pickled.notes), pickled.notes.loggers
        reach.add(self._roots)
        commands = _commands_in(pickled.notes, reach)
        if heads := [head for command in commands for head in command.heads()]:
            self._plan.require(heads if isinstance(fn, Command) else ())
            self.remarks.make(self._plan.remarks(heads))
            self.heads = heads
        path = [os.path.abspath(each) for each in sys.path if isinstance(each, str) and (each or _folder())]
        snapshot, self._edited = sources.snapshot(path)
        self._draw = seeding.Draw(imported(self.backends), advance=o.seed is None)
        self._first = self._latest = self._capture(self._roots, reach, LARGE)
        if entry is not None and not isinstance(entry, Command):
            self._watchlist.begin(entry, self._first.capture.called, self._fixed, is_direct=fn is entry)
        self._imports = self._static_imports(entry, reach, commands)
        self._changes = LaterChanges(self._first.capture.called)
        self._specs = {name: sys.modules[name].__spec__ for name in self._first.state.modules}
        main = vars(sys.modules["__main__"])
        attributes: dict[str, Any] = {
            name: main[name] for name in ("__file__", "__package__", "__doc__") if name in main
        }
        environment = dict(self._environment)
        if isinstance(main.get("__file__"), str) and _folder():
            environment[SCRIPT_VARIABLE] = os.path.realpath(main["__file__"])
        variables = {name: value for backend in self.backends for name, value in backend.variables.items()}
        state = self._first.state
        if isinstance(fn, Command) and o.initializer is None:  # none of the caller's code will run
            state = state._replace(imports=())
        if o.cluster:  # others stay behind, since they may be secrets or describe the caller's machine
            set_here = self._first.capture.set_up.variables
            variables |= {
                name: None for name in set_here if name not in variables and not name.startswith(_LOCAL)
            }
        return Job(
            Script(list(sys.argv), path, _folder(), attributes),
            snapshot,
            backends=parcel.pack({"backends": self.backends, "backend": self._chosen}, ()),
            frameworks=tuple(backend.module for backend in self._frameworks),
            import_variables=variables,
            state=state,
            code=self._with_state(shared, pickled, self._first).packed(LARGE),
            environment=environment,
            env=o.env,
            threads=o.threads,
            preload=o.preload,
            reuse=o.reuse,
            is_recorded=bool(o.directory or o.resume),
            may_differ=o.may_differ,
        )

    @property
    def latest_capture(self) -> Capture:
        return self._latest.capture

    def script_source(self, path: str) -> bytes | None:
        return self._plan.source_of(path)

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], fn: Any = None) -> PackedCall:
        """Pack one call as it is now, with its own function if it has one. Any thread may call this."""
        values = {"arguments": args, "keywords": kwargs}
        imports = self._for_point(self._imports, self._entry, kwargs)
        if fn is None:
            self.remarks.make(self._changes.find())
        if fn is None and not self._first.capture.homes and (plain := parcel.pack_plain((args, kwargs))):
            return PackedCall(plain, imports, None, *self._watchlist.of_point(args, kwargs))
        # In one pickle, so that an argument which the function also captures is one object.
        # The function goes first, so that calls which differ only in their arguments begin with the same bytes.
        values = values if fn is None else {f"{code.name_of(fn)}()": fn, **values}
        pickled = parcel.serialize(values, self.backends)
        met, captured = met_by(pickled.notes), self._first
        if fn is not None or self._is_beyond(met, captured):
            roots, reach = [*self._roots, *met], Reach()
            reach.add(roots)
            captured = self._state_for(roots, reach, is_submitted=fn is not None)
            if fn is not None:
                imports = self._static_imports(fn, reach, _commands_in(pickled.notes, reach))
                imports = self._for_point(imports, fn, kwargs)
        state = None if captured is self._first else captured.state
        if fn is None:
            watching = self._watchlist.of_point(args, kwargs)
        else:
            watching = self._watchlist.of_call(fn, captured.capture.called, args, kwargs)
        packed = self._with_state(values, pickled, captured).packed(in_chunks=fn is not None)
        return PackedCall(packed, imports, state, *watching)

    def chosen_gpus(self) -> tuple[int, ...]:
        return tuple(
            dict.fromkeys(index for backend in imported(self._frameworks) for index in backend.chosen_gpus())
        )

    def _is_beyond(self, met: list[Any], captured: _Captured) -> bool:
        """Tell whether a point brings code of the user's that the state was not captured for."""
        if not any(origins.is_own(parcel.module_of(obj)) for obj in met):
            return False
        homes = {parcel.module_of(obj) for obj in met} - captured.state.whole - {"__main__"}
        known = {fn.__code__ for fn in captured.capture.called}
        new = [fn for fn in called_from(met) if fn.__code__ not in known]
        return bool(new) or any(map(origins.is_users, homes))

    def _state_for(self, roots: list[Any], reach: Reach, is_submitted: bool) -> _Captured:
        # joblib submits later calls from our own thread, which lacks the settings of the user's.
        on_behalf = threading.get_ident() != self._thread and not program.frames()
        if (on_behalf or not is_submitted) and not self._is_beyond(roots, self._latest):
            return self._latest
        if not is_submitted:  # so that points which take turns share one state
            self._roots = roots
        captured = self._capture(roots, reach, HUGE, like=self._latest if on_behalf else None)
        for name in captured.state.whole & self._specs.keys():
            if sys.modules[name].__spec__ is not self._specs[name]:
                text = f"{name} was reloaded, but this Pool runs it as it was at its start. Fix: make a new Pool."
                self.remarks.make([Remark((name,), text)])
        self._latest = captured
        return captured

    def _capture(
        self, roots: list[Any], reach: Reach, share_from: int, like: _Captured | None = None
    ) -> _Captured:
        backends = imported(self.backends)
        with _capturing, collector_paused():
            capture = Capture(roots, reach, backends, like.capture if like else None)
            interpreter = surroundings.capture(self._loggers, capture.open_files)
            for file in set(capture.open_files) - self._appended:
                self._appended.add(file)
                self.open_files.enter_context(surroundings.written_at_the_end(file))
        self.remarks.make([*map(_edited, sorted(self._edited & reach.modules)), *capture.remarks])
        now = dict(os.environ) if not self._options.cluster else self._environment
        state = State(
            modules={name: entries.dumps(each) for name, each in capture.modules.items()},
            others=pickle.dumps((capture.assigned, capture.by_name, capture.libraries), 5),
            pieces=Pieces.of(capture.pieces, share_from),
            whole=frozenset(reach.modules),
            assigned_names=frozenset(s[-1][1] for m, s in capture.set_up.assignments if origins.is_users(m)),
            imports=tuple(capture.set_up.imports),
            texts=tuple(text.source for text in program.texts()),
            surroundings=interpreter,
            random=self._draw.numbers(backends),
            variables={name: now.get(name) for name, _ in now.items() ^ self._environment.items()},
            pid=os.getpid(),
        )
        capture.let_go()
        if state != self._state:  # or each queued call would hold its own copy
            self._state = state
        return _Captured(self._state or state, capture)

    def _with_state(
        self, values: Mapping[str, Any], pickled: parcel.Pickled, captured: _Captured
    ) -> parcel.Pickled:
        """Pickle the values again if they share anything with the modules whose state travels."""
        homes, whole = captured.capture.homes, captured.state.whole
        functions = (obj for _, obj in pickled.notes.definitions if isinstance(obj, FunctionType))
        shares = homes and not homes.keys().isdisjoint(pickled.notes.memo.copy())
        if shares or any(fn.__globals__.get("__name__") in whole for fn in functions):
            return parcel.serialize(values, self.backends, homes, whole)
        return pickled

    def _for_point(self, imports: StaticImports, fn: Any, params: Mapping[str, Any]) -> StaticImports:
        """A command's point may choose the script."""
        if not isinstance(fn, Command):
            return imports
        head = fn.head({**self._fixed, **params})
        commands = self._plan.commands([head] if head else [], is_alone=True)
        return imports._replace(key=digest((imports.key, head and tuple(head))), commands=commands)

    def _static_imports(self, fn: Any, reach: Reach, commands: list[Command]) -> StaticImports:
        order = {name: position for position, name in enumerate(list(sys.modules))}
        modules = sorted(reach.installed, key=lambda name: (order.get(origins.top(name), 0), name))
        if isinstance(self._options.backend, str) and self._options.backend != "auto":
            modules += [backend.module for backend in self._chosen if backend.module]
        entry = code.underlying(fn)
        # An initializer runs first, and may set variables that these imports read.
        if entry and self._options.initializer is None:
            modules += code.leading_imports(entry.__code__)
        names: set[str] = set().union(*[code.names(part.__code__) for part in reach.functions])
        names.update(piece for name in modules for piece in name.replace(":", ".").split("."))
        packages = {origins.top(name.partition(":")[0]) for name in modules}
        for backend in self.backends:
            modules += backend.preload(names) if backend.module in packages else ()
        key = digest(entry.__code__ if entry else code.name_of(fn))
        heads = [head for command in commands for head in command.heads()]
        planned = self._plan.commands(heads, is_alone=False) if commands else None
        return StaticImports(key, tuple(dict.fromkeys(["isolate_backends", *modules])), planned)


def _edited(module: str) -> Remark:
    text = (
        f"{origins.location(sys.modules[module])} was edited after it was imported, so trials would run other code "
        f"than this process. Fix: importlib.reload({module}), or %autoreload; in a script, run it again."
    )
    return Remark((module,), text)


def _commands_in(notes: Any, reach: Reach) -> list[Command]:
    """Find the commands that were pickled, or that the user's modules hold for their functions."""
    held: list[Any] = [fn.__globals__.get(name) for fn in reach.functions for name in code.names(fn.__code__)]
    if any(isinstance(obj, type) and issubclass(obj, Command) for obj in notes.referenced):
        held += [obj for _, obj in notes.memo.copy().values()]
    return list(dict.fromkeys(obj for obj in held if issubclass(type(obj), Command)))


def _folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None
