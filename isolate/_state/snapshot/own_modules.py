"""The entries of the user's own modules.

- A module that the function can reach is carried whole: an entry for each of its places (see `places.py`).
- Of any other, only the plain globals are carried, which an import may copy.
- A dict or a bag of settings that cannot be sent is sent field by field, so that one lock costs no setting.
"""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from isolate._state.pickles.pickling import is_plain
from isolate._state.text import code
from isolate._system import origins
from isolate._workers.wire.messages import Path
from isolate._workers.wire.pieces import LARGE

from . import places
from .entries import SnapshotEntry
from .entry_writer import EntryWriter
from .reach import Reach

_NUMBERS = frozenset({type(None), bool, int, float})


class OwnModules:
    """`called` holds the user's functions that a trial may call."""

    def __init__(self, writer: EntryWriter, reach: Reach, called: Sequence[FunctionType]) -> None:
        self.entries: dict[str, list[SnapshotEntry]] = {}  # by module
        self.unsendable: set[Path] = set()
        self.open_files: list[Any] = []  # to which trials may add lines
        self._writer = writer
        self._reach = reach
        self._called = called

    def add_reached(self) -> None:
        """Add the modules that are in reach by now, and those that their values bring into it."""
        self._reach.widen()
        while new := self._reach.modules - self.entries.keys():
            # A module is listed once its import has ended, so whoever made an object comes first.
            for name in [name for name in list(sys.modules) if name in new]:
                self._add_module(name)
            self._reach.widen()

    def add_unreached(self) -> None:
        """Add what only an import reads: `from config import PATH` leaves no other trace of `config`."""
        for module in [name for name in origins.users_modules() if name not in self.entries]:
            self.entries[module] = [
                SnapshotEntry((module, name), "plain", value)
                for name, value in list(vars(sys.modules[module]).items())
                if name[:2] != "__" and is_plain(value) and sys.getsizeof(value) < LARGE
            ]

    def _add_module(self, name: str) -> None:
        entries = self.entries[name] = []
        for path, value in places.of_module(name).items():
            if type(value) in _NUMBERS or (type(value) is str and len(value) < 100):
                # The usual case, spared the writer's checks.
                entries.append(SnapshotEntry(path, "plain", value))
            else:
                self._add_place(path, value, entries)

    def _add_place(self, path: Path, value: Any, entries: list[SnapshotEntry], depth: int = 3) -> None:
        entry = self._writer.entry_as_home(path, value)
        if entry.how != "unsendable":
            entries.append(entry)
            return
        self.unsendable.add(path)
        unsendable = entry.content._replace(is_missed=self._is_missed(path[-1]))
        if depth and (fields := places.fields(value)):
            entries.append(SnapshotEntry(path, "fields", unsendable._replace(outline="")))
            for name, field in list(fields.items()):
                self._add_place((*path, name), field, entries, depth - 1)
        elif unsendable.is_missed:
            entries.append(SnapshotEntry(path, "unsendable", unsendable))
            if type(value) is io.TextIOWrapper and value.mode.startswith("w") and not value.closed:
                self.open_files.append(value)

    def _is_missed(self, name: Any) -> bool:
        """Tell whether trials use the value of this name, and do not make their own."""
        bodies = (fn.__code__ for fn in self._called)
        users = [body for body in bodies if name in code.variables(body) or name in body.co_consts]
        is_made_anew = any(
            name in code.operands(body, "STORE_GLOBAL", "STORE_ATTR")
            for body in users
            if body.co_name != "__init__"
        )
        return bool(users) and not is_made_anew
