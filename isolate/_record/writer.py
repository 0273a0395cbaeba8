"""Writing the record. A change stays in memory until it is saved, so a full disk only delays it."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .._results.reports import pack
from .._supervisor.events import Outcome, Past
from .._text import MIB
from . import database, rows
from .resume_file import Entry, pieces_of
from .rows import SweepRow, TrialRow

_HEARTBEAT = 10.0  # how well the time of a kill is known
_REPLACE = f"INSERT OR REPLACE INTO trials VALUES ({', '.join('?' * len(TrialRow._fields))})"


@dataclass
class _Change:
    row: TrialRow
    parameters: dict[str, bytes] = field(default_factory=dict)
    pickles: Mapping[int, bytes] | None = None  # None leaves them as they are, like the next
    reports: Mapping[int, str] | None = None

    @property
    def size(self) -> int:
        return sum(map(len, (self.pickles or {}).values()))


class Writer:
    """Holds the folder's lock until it is closed. Any thread may use it."""

    def __init__(self, folder: Path, name: str, function: str, total: int | None) -> None:
        self._folder = folder
        self._lock = threading.RLock()
        self._changes: dict[Entry, _Change] = {}
        self._names: set[str] = set()  # of the rows that are not saved yet
        self._saved_reports: dict[int, set[int]] = {}  # of running trials
        self._next_try = 0.0
        self._closed = False
        with contextlib.ExitStack() as held:
            self._db = held.enter_context(database.writing(folder))
            try:
                with self._transaction():
                    self._begin(name, function, total if (total or 0) < 1 << 63 else None)
            except (sqlite3.OperationalError, OSError) as error:
                raise database.unusable(folder, error) from None
            except database.DAMAGE as error:
                raise database.damaged(folder, error) from None
            self._db.execute("PRAGMA busy_timeout = 20")
            self._file = (folder / database.NAME).stat()
            self._held = held.pop_all()

    def _begin(self, name: str, function: str, total: int | None) -> None:
        """Close what the last sweep left open, and forget the points that it never started."""
        db = self._db
        latest = db.execute(
            "SELECT number, written, name FROM sweeps ORDER BY number DESC LIMIT 1"
        ).fetchone()
        number, written, earlier_name = latest or (0, 0.0, '""')
        self.earlier_name: str = json.loads(earlier_name)
        db.execute("UPDATE sweeps SET state='interrupted' WHERE state='running'")
        present = set(os.listdir(self._folder))
        unstarted = db.execute("SELECT id, folder FROM trials WHERE attempts='[]'").fetchall()
        db.executemany(
            "DELETE FROM trials WHERE id=?", ([each] for each, name in unstarted if name not in present)
        )
        left = db.execute("SELECT * FROM trials WHERE state IN (?, ?)", rows.UNFINISHED).fetchall()
        closed = [(row.state, rows.abandoned(row, written)) for row in map(TrialRow._make, left)]
        db.executemany(_REPLACE, (row for _, row in closed))
        self.killed = [row for state, row in closed if state == "running"]
        self._last_id: int = db.execute("SELECT coalesce(max(id), 0) FROM trials").fetchone()[0]
        host, now = socket.gethostname(), time.time()
        self.sweep = SweepRow(
            number + 1, json.dumps(name), function, host, os.getpid(), total, now, now, "running"
        )
        db.execute("INSERT INTO sweeps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", self.sweep)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextlib.contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            if self._closed:  # only a Pool can be asked this late
                raise RuntimeError("cannot schedule new futures after shutdown")
            try:
                yield self._db
            except database.DAMAGE as error:
                raise database.damaged(self._folder, error) from None

    def find(self, entry: Entry) -> TrialRow | None:
        with self._reading() as db:
            if change := self._changes.get(entry):
                return change.row
            found = db.execute("SELECT * FROM trials WHERE point=? AND repeat=?", entry).fetchone()
            return TrialRow(*found) if found else None

    def outcome(self, row: TrialRow, index: int) -> Outcome:
        """Only for a trial that ended in an earlier sweep."""
        with self._reading() as db:
            return rows.outcome_of(db, row, index)

    def past(self, row: TrialRow) -> Past:
        with self._reading() as db:
            change = self._changes.get((row.point, row.repeat))
            unsaved = change.reports if change else None
            return Past(row.history, rows.reports_of(db, row) if unsaved is None else pack(unsaved.values()))

    def claim(self, name: str) -> tuple[int, str]:
        """Return the id and the folder's name for a new row. What has that name already is someone else's."""
        with self._lock:
            free, number = name, 1
            while self.has_folder(free) or os.path.lexists(self._folder / free):
                free = f"{name}_{(number := number + 1)}"
            self._names.add(free.lower())
            self._last_id += 1
            return self._last_id, free

    def put(
        self,
        row: TrialRow,
        parameters: Mapping[str, bytes] | None = None,
        pickles: Mapping[int, bytes] | None = None,
        reports: Mapping[int, str] | None = None,
    ) -> None:
        with self._lock:
            change = self._changes.setdefault((row.point, row.repeat), _Change(row))
            change.row = row
            change.parameters.update(parameters or {})
            change.pickles = change.pickles if pickles is None else pickles
            change.reports = change.reports if reports is None else reports

    def has_folder(self, name: str) -> bool:
        with self._reading() as db:
            return name.lower() in self._names or bool(
                db.execute("SELECT 1 FROM trials WHERE folder=?", [name]).fetchone()
            )

    def save(self) -> str | None:
        """Write what has changed. Returns a warning if that fails."""
        with self._lock:
            began = time.monotonic()
            idle = not self._changes and time.time() - self.sweep.written < _HEARTBEAT
            if idle or began < self._next_try or self._closed:
                return None
            try:
                self._save()
            except sqlite3.Error as error:
                if "locked" in str(error):  # a reader that met a commit halfway holds it for an instant
                    return None
                if self._is_in_place():
                    return self._failed(error, began)
        if not self._is_in_place():
            return (
                f"The record in {self._folder} has been deleted or moved. The sweep goes on, but the next "
                "call will not find its results there."
            )
        return None

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(self._file, (self._folder / database.NAME).stat())
        except OSError:
            return False

    def _save(self) -> None:
        # Smallest first, so that a value too large to fit does not block the rest.
        changes = sorted(self._changes.values(), key=lambda change: change.size)
        small = [change for change in changes if change.size < MIB]
        for batch in [small, *([change] for change in changes[len(small) :])]:
            self.sweep = sweep = self.sweep._replace(written=time.time())
            with self._transaction():
                for change in batch:
                    self._write(change)
                update = "UPDATE sweeps SET written=?, state=? WHERE number=?"
                self._db.execute(update, (sweep.written, sweep.state, sweep.number))
            for change in batch:
                row = change.row
                del self._changes[row.point, row.repeat]
                self._names.discard(row.folder.lower())
                if row.state != "running":
                    self._saved_reports.pop(row.id, None)
                elif change.reports is not None:
                    self._saved_reports[row.id] = set(change.reports)

    def _write(self, change: _Change) -> None:
        db, trial = self._db, change.row.id
        db.execute(_REPLACE, change.row)
        db.executemany("INSERT OR IGNORE INTO parameters VALUES (?, ?)", change.parameters.items())
        if change.pickles is not None:
            db.execute("DELETE FROM pieces WHERE trial=?", [trial])
            pieces = (
                (trial, part, *piece) for part, data in change.pickles.items() for piece in pieces_of(data)
            )
            db.executemany("INSERT INTO pieces VALUES (?, ?, ?, ?)", pieces)
        if (reports := change.reports) is not None:
            if not (saved := self._saved_reports.get(trial, set())):
                db.execute("DELETE FROM reports WHERE trial=?", [trial])
            dropped, added = saved.difference(reports), sorted(reports.keys() - saved)
            db.executemany("DELETE FROM reports WHERE trial=? AND number=?", ((trial, n) for n in dropped))
            db.executemany("INSERT INTO reports VALUES (?, ?, ?)", ((trial, n, reports[n]) for n in added))

    def _failed(self, error: sqlite3.Error, began: float) -> str:
        with contextlib.suppress(sqlite3.Error):
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # gives back the room that the attempt took
        self._next_try = (now := time.monotonic()) + 10 * (now - began)
        return (
            f"The record in {self._folder} could not be written ({error}). The sweep goes on, and keeps "
            "trying; what is still unsaved at the end will run again in the next call."
        )

    def close(self, state: str) -> int:
        """Returns how many trials could not be saved."""
        with self._lock, self._held:
            self._closed, self.sweep = True, self.sweep._replace(state=state)
            with contextlib.suppress(sqlite3.Error):
                self._db.execute("PRAGMA busy_timeout = 1000")
                self._save()
                self._db.execute("PRAGMA wal_checkpoint(PASSIVE)")  # closing does not, while anyone reads
            unsaved = len(self._changes)
            self._changes.clear()
            return unsaved
