"""Writing down what the caller has changed since it started, as entries (`entries.py`).

- Each value is an entry of its own, so one that cannot be sent costs no other.
- The user's modules come first (`own_modules.py`), so that a shared object has its home there (`entry_writer.py`).
- Then the settings that backends capture, what the program has set in other packages (`packages.py`), and the
  script's globals that are looked up by a string (`by_name.py`).
- Any of those may bring more of the user's modules into reach, so these are gone through once more at the end.

A worker keeps what its own import made wherever that is equal (`module_state.py`).
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from isolate._backend import Backend
from isolate._state.remarks import IN_INITIALIZER, Remark
from isolate._state.text.calls import called_from
from isolate._system import origins

from . import by_name
from .entries import ScriptGlobal, SnapshotEntry
from .entry_writer import EntryWriter
from .own_modules import OwnModules
from .packages import Packages
from .reach import Reach
from .set_up import SetUp


class Capture:
    """The caller's state now, as far as code that starts from `roots` can tell."""

    def __init__(
        self, roots: Sequence[Any], reach: Reach, backends: Sequence[Backend], like: Capture | None
    ) -> None:
        """`like` is an earlier capture on the user's thread, whose settings this one takes over."""
        self.reach = reach
        self.called = called_from(roots)  # the user's functions that a trial may call
        self.remarks: list[Remark] = []
        self._writer = EntryWriter(reach, backends)
        self.homes = self._writer.homes
        self.pieces = self._writer.pieces

        reach.widen()
        self.set_up: SetUp = like.set_up if like else SetUp(self.called, reach.modules)
        reach.add(sys.modules[name] for name in self.set_up.imports)

        own = OwnModules(self._writer, reach, self.called)
        own.add_reached()
        self.modules = own.entries
        self.open_files = own.open_files

        self.settings: dict[str, Any] = like.settings if like else {b.name: b.capture() for b in backends}
        self.libraries = {b.name: entry for b in backends if (entry := self._settings_of(b))}

        packages = Packages(self._writer, reach, self.called, backends, self.set_up, own.unsendable)
        packages.add_assigned()
        packages.add_left_by_calls()
        self.assigned = packages.entries

        self.by_name = self._script_globals(roots)

        own.add_reached()
        own.add_unreached()
        self.remarks += packages.remarks()

    def let_go(self) -> None:
        """Free the pickles, once the state is packed."""
        self.pieces.clear()

    def packages(self) -> set[str]:
        """Return the top-level packages that trials use."""
        return self.reach.packages(self.called)

    def _settings_of(self, backend: Backend) -> SnapshotEntry | None:
        """Return what the backend has captured, less the keys that cannot be sent."""
        settings = self.settings.get(backend.name)
        if settings is None:
            return None
        entry = self._writer.entry((backend.name,), settings)
        if entry.how != "unsendable":
            return entry
        reasons = {"its state": entry.content.reason}
        if isinstance(settings, dict):
            singly = {key: self._writer.entry((key,), value) for key, value in settings.items()}
            reasons = {key: each.content.reason for key, each in singly.items() if each.how == "unsendable"}
            rest = {key: settings[key] for key in settings if key not in reasons}
            entry = self._writer.entry((backend.name,), rest)
        if origins.top(backend.module) in self.packages():
            for key, reason in reasons.items():
                text = f"{backend.name}: {key} cannot be sent to trials ({reason}). Fix: {IN_INITIALIZER}"
                self.remarks.append(Remark((backend.name, str(key)), text))
        return None if entry.how == "unsendable" else entry

    def _script_globals(self, roots: Sequence[Any]) -> dict[str, SnapshotEntry]:
        values, late = by_name.wanted(self.called, [root for root in roots if isinstance(root, type)])
        entries = {}
        for name, value in values.items():
            entry = self._writer.entry(ScriptGlobal(name, is_late=name in late), value)
            if entry.how != "unsendable":
                entries[name] = entry
        return entries
