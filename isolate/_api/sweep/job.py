"""Packing what all trials share as a `Job`, and then each call, for the workers."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from isolate._api.options import Options
from isolate._backend import Backend
from isolate._external import External, Plan
from isolate._state.pickles import parcel
from isolate._state.remarks import Remark, Remarks
from isolate._state.snapshot.capture import Capture
from isolate._state.snapshot.reach import Reach, met_by
from isolate._state.text import code
from isolate._state.writes.later_changes import LaterChanges
from isolate._workers.variables import PORTABLE
from isolate._workers.wire.messages import SCRIPT_VARIABLE, Job, Script, State, StaticImports
from isolate._workers.wire.pieces import LARGE, Parcel

from .backends import SweepBackends
from .preloads import Preloads, externals_in
from .rerun import refuse_rerun
from .snapshots import Snapshot, Snapshots
from .watchlist import Watching, Watchlist

_LOCAL = ("CUDA_", "RAY_", "ISOLATE_")


class PackedCall(NamedTuple):
    call: Parcel
    imports: StaticImports
    state: State | None  # if not the job's
    watching: Watching


class JobBuilder:
    def __init__(self, options: Options, backends: SweepBackends) -> None:
        self._options, self._backends = options, backends
        self.remarks = Remarks(options.may_differ)
        self.open_files = contextlib.ExitStack()  # the caller's, to which trials add lines
        self._snapshots = Snapshots(options, backends.every, self.remarks, self.open_files)
        self._preloads = Preloads(options, backends)
        self._watchlist = Watchlist(options, self.remarks)

    @property
    def backends(self) -> Sequence[Backend]:
        return self._backends.every

    @property
    def latest_capture(self) -> Capture:
        return self._snapshots.latest.capture

    @property
    def plan(self) -> Plan | None:
        return self._preloads.plan

    def job(self, fn: Any, entry: Any, constants: dict[str, Any]) -> Job:
        """Pack what every trial shares. `entry` is the user's function, if `fn` only wraps it."""
        refuse_rerun()
        o = self._options
        self._entry, self._fixed = entry, {**o.fixed, **constants}
        shared = {f"{code.name_of(entry)}()": fn, "fixed": self._fixed}
        shared |= {"initializer": o.initializer, "initargs": o.initargs}
        pickled, reach = parcel.serialize(shared, self.backends), Reach()
        reach.add(roots := met_by(pickled.notes))
        if externals := externals_in(pickled.notes, reach):
            self.remarks.make(self._preloads.plan_for(externals).review(externals, isinstance(fn, External)))
        script = _script()
        self._snapshots.begin(roots, reach, pickled.notes.loggers, script.path)
        first = self._snapshots.first
        if entry is not None and not isinstance(entry, External):
            self._watchlist.begin(entry, first.capture.called, self._fixed, is_direct=fn is entry)
        self._imports = self._preloads.of_function(entry, reach, externals)
        self._later_changes = LaterChanges(first.capture.called)
        environment = dict(self._snapshots.environment)
        if isinstance(script.main.get("__file__"), str) and script.folder:
            environment[SCRIPT_VARIABLE] = os.path.realpath(script.main["__file__"])
        variables = {name: value for backend in self.backends for name, value in backend.variables.items()}
        if o.cluster:
            self.remarks.make(self._left_behind(first.capture, {*variables, *PORTABLE, *o.env}))
        runs_no_code = isinstance(fn, External) and o.initializer is None
        return Job(
            script,
            self._snapshots.sources,
            backends=parcel.pack({"backends": self.backends, "backend": self._backends.chosen}, ()),
            frameworks=tuple(backend.module for backend in self._backends.frameworks),
            import_variables=variables,
            state=first.state._replace(imports=()) if runs_no_code else first.state,
            code=self._with_state(shared, pickled, first).packed(LARGE),
            environment=environment,
            env=o.env,
            threads=o.threads,
            preload=o.preload,
            reuse=o.reuse,
            is_recorded=bool(o.directory or o.resume),
            may_differ=o.may_differ,
            stop_timeout=o.stop_timeout,
            mps=o.mps,
        )

    def _left_behind(self, capture: Capture, following: Collection[str]) -> Iterator[Remark]:
        """A variable that the script sets may be a secret, so other machines get it only if `env=` says so."""
        bodies = [body for fn in capture.called for body in code.nested(fn.__code__)]
        for name, place in capture.set_up.variables.items():
            if name in os.environ and name not in following and not name.startswith(_LOCAL):
                text = (
                    f"{place}: {name} is set on this machine only. Fix: if trials need it, pass it in env=."
                )
                yield Remark((name,), text, is_error=any(name in body.co_consts for body in bodies))

    def point(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> PackedCall:
        """Pack a call of the job's own function."""
        imports = self._preloads.of_point(self._imports, self._entry, {**self._fixed, **kwargs})
        self.remarks.make(self._later_changes.find())
        snapshot = self._snapshots.first
        if not snapshot.capture.homes and (plain := parcel.pack_plain((args, kwargs))):
            return PackedCall(plain, imports, None, self._watchlist.of_point(args, kwargs))
        values = {"arguments": args, "keywords": kwargs}
        pickled = parcel.serialize(values, self.backends)
        if snapshot.lacks(met := met_by(pickled.notes)):
            snapshot = self._snapshots.for_call(*self._reach_of(met), is_submitted=False)
        watching = self._watchlist.of_point(args, kwargs)
        packed = self._with_state(values, pickled, snapshot).packed()
        return PackedCall(packed, imports, self._own_state(snapshot), watching)

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> PackedCall:
        """Pack a call of any function, with the caller's state as it is now. Any thread may call this."""
        # In one pickle, so that an argument which the function also captures is one object.
        # The function goes first, so that calls which differ only in their arguments begin with the same bytes.
        values = {f"{code.name_of(fn)}()": fn, "arguments": args, "keywords": kwargs}
        pickled = parcel.serialize(values, self.backends)
        roots, reach = self._reach_of(met_by(pickled.notes))
        snapshot = self._snapshots.for_call(roots, reach, is_submitted=True)
        imports = self._preloads.of_function(fn, reach, externals_in(pickled.notes, reach))
        imports = self._preloads.of_point(imports, fn, {**self._fixed, **kwargs})
        watching = self._watchlist.of_call(fn, snapshot.capture.called, args, kwargs)
        packed = self._with_state(values, pickled, snapshot).packed(in_chunks=True)
        return PackedCall(packed, imports, self._own_state(snapshot), watching)

    def _reach_of(self, met: list[Any]) -> tuple[list[Any], Reach]:
        roots, reach = [*self._snapshots.roots, *met], Reach()
        reach.add(roots)
        return roots, reach

    def _own_state(self, snapshot: Snapshot) -> State | None:
        return None if snapshot is self._snapshots.first else snapshot.state

    def _with_state(
        self, values: Mapping[str, Any], pickled: parcel.Pickled, snapshot: Snapshot
    ) -> parcel.Pickled:
        """Pickle the values again if they share anything with the modules whose state travels."""
        homes, whole = snapshot.capture.homes, snapshot.state.whole
        functions = (obj for _, obj in pickled.notes.definitions if isinstance(obj, FunctionType))
        shares = homes and not homes.keys().isdisjoint(pickled.notes.memo.copy())
        if shares or any(fn.__globals__.get("__name__") in whole for fn in functions):
            return parcel.serialize(values, self.backends, homes, whole)
        return pickled


def _script() -> Script:
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        folder = None
    path = [os.path.abspath(each) for each in sys.path if isinstance(each, str) and (each or folder)]
    main = vars(sys.modules["__main__"])
    attributes: dict[str, Any] = {
        name: main[name] for name in ("__file__", "__package__", "__doc__") if name in main
    }
    return Script(list(sys.argv), path, folder, attributes)
