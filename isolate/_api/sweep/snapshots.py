"""The caller's state, taken at the call and again whenever a later call needs it.

`map` and its like take it once, and again only for a point that brings code of its own. A Pool takes it at each
`submit`. Equal states are one object, so that queued calls share it.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from isolate._api.options import Options
from isolate._backend import Backend, imported
from isolate._state.pickles import parcel
from isolate._state.remarks import Remark, Remarks
from isolate._state.snapshot import entries, seeding, sources, surroundings
from isolate._state.snapshot.capture import Capture
from isolate._state.snapshot.reach import Reach
from isolate._state.text import program
from isolate._state.text.calls import called_from
from isolate._system import origins
from isolate._system.collector import collector_paused
from isolate._workers.wire.messages import State
from isolate._workers.wire.pieces import HUGE, LARGE, Pieces

_capturing = threading.RLock()  # a capture sets the warning filters aside for moments


class Snapshot(NamedTuple):
    state: State  # what travels
    capture: Capture  # what the caller learned in making it

    def lacks(self, met: list[Any]) -> bool:
        """Tell whether these objects bring code of the user's that it was not taken for."""
        if not any(origins.is_own(parcel.module_of(obj)) for obj in met):
            return False
        modules = {parcel.module_of(obj) for obj in met} - self.state.whole - {"__main__"}
        known = {fn.__code__ for fn in self.capture.called}
        return any(fn.__code__ not in known for fn in called_from(met)) or any(map(origins.is_users, modules))


class Snapshots:
    def __init__(
        self, options: Options, backends: Sequence[Backend], remarks: Remarks, owner: contextlib.ExitStack
    ) -> None:
        """`owner` ends the appending to those of the caller's open files to which trials add lines."""
        self._options, self._backends, self._remarks, self._owner = options, backends, remarks, owner
        self.environment = dict(os.environ)  # at the call
        self._appended: set[Any] = set()
        self._state: State | None = None
        self._thread = threading.get_ident()

    def begin(
        self, roots: list[Any], reach: Reach, loggers: list[logging.Logger], search_path: list[str]
    ) -> None:
        """`roots` are the functions, classes and modules that every trial gets. Raises StateError."""
        self.roots, self._loggers = roots, loggers
        self.sources, self._edited = sources.snapshot(search_path)
        self._draw = seeding.Draw(imported(self._backends), advance=self._options.seed is None)
        self.first = self.latest = self._take(roots, reach, LARGE)
        self._specs = {name: sys.modules[name].__spec__ for name in self.first.state.modules}

    def for_call(self, roots: list[Any], reach: Reach, is_submitted: bool) -> Snapshot:
        """`is_submitted` is whether the call brings its own function, as a Pool's does."""
        # joblib submits later calls from our own thread, which lacks the settings of the user's.
        is_on_behalf = threading.get_ident() != self._thread and not program.frames()
        if (is_on_behalf or not is_submitted) and not self.latest.lacks(roots):
            return self.latest
        if not is_submitted:  # so that points which take turns share one state
            self.roots = roots
        snapshot = self._take(roots, reach, HUGE, like=self.latest.capture if is_on_behalf else None)
        for name in snapshot.state.whole & self._specs.keys():
            if sys.modules[name].__spec__ is not self._specs[name]:
                text = f"{name} was reloaded, but this Pool runs it as it was at its start. Fix: make a new Pool."
                self._remarks.make([Remark((name,), text)])
        self.latest = snapshot
        return snapshot

    def _take(self, roots: list[Any], reach: Reach, share_from: int, like: Capture | None = None) -> Snapshot:
        backends = imported(self._backends)
        with _capturing, collector_paused():
            capture = Capture(roots, reach, backends, like)
            interpreter = surroundings.capture(self._loggers, capture.open_files)
            for file in set(capture.open_files) - self._appended:
                self._appended.add(file)
                self._owner.enter_context(surroundings.written_at_the_end(file))
        self._remarks.make([*map(_edited, sorted(self._edited & reach.modules)), *capture.remarks])
        now = self.environment if self._options.cluster else dict(os.environ)
        assignments = capture.set_up.assignments
        state = State(
            modules={name: entries.dumps(each) for name, each in capture.modules.items()},
            others=pickle.dumps((capture.assigned, capture.by_name, capture.libraries), 5),
            pieces=Pieces.of(capture.pieces, share_from),
            whole=frozenset(reach.modules),
            assigned_names=frozenset(
                steps[-1].key if steps[1:] else (module, steps[0].key)
                for module, steps in assignments
                if origins.is_users(module)
            ),
            imports=tuple(capture.set_up.imports),
            texts=tuple(text.source for text in program.texts()),
            surroundings=interpreter,
            random=self._draw.numbers(backends),
            variables={name: now.get(name) for name, _ in now.items() ^ self.environment.items()},
            pid=os.getpid(),
        )
        capture.let_go()
        if self._state is None or state != self._state:
            self._state = state
        return Snapshot(self._state, capture)


def _edited(module: str) -> Remark:
    text = (
        f"{origins.location(sys.modules[module])} was edited after it was imported, so trials would run other code "
        f"than this process. Fix: importlib.reload({module}), or %autoreload; in a script, run it again."
    )
    return Remark((module,), text)
