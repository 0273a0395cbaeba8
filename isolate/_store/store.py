"""The store of a running sweep.

- A change stays in memory until it is saved, so a full disk only delays it. Reading gives a row as it was last
  put, but a query's condition sees only what is saved.
- Any thread but the supervisor's may read it and put changes. Only the recorder's thread saves them.
- A row is saved in one transaction with its pickles, its reports and the inputs that it refers to.
- Trouble in reading raises. Trouble in saving is returned as a warning, and the next save tries again.
- Nothing is saved once the lease is lost or the file is replaced: it may be another sweep's by then.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import socket
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from isolate._engine.events import Outcome, Past
from isolate._goal import Goal
from isolate._results.reports import pack
from isolate._text import MIB

from . import database, rows
from .database import Location
from .rows import INSERT_TRIAL, Inputs, Occurrence, Output, SweepRow, TrialRow

_HEARTBEAT = 10.0  # how well the time of a kill is known
_PIECE = 256 * MIB  # SQLite refuses a blob of 1 GB


@dataclass
class _Change:
    row: TrialRow
    parameters: dict[str, bytes] = field(default_factory=dict)
    pickles: Mapping[int, bytes] | None = None  # None leaves them as they are, like the next
    reports: Mapping[int, str] | None = None

    @property
    def size(self) -> int:
        return sum(map(len, (self.pickles or {}).values()))


class Store:
    """Holds the lease until it is closed."""

    def __init__(
        self, where: Location, name: str, total: int | None, goal: Goal | None, notice: Callable[[str], None]
    ) -> None:
        self.where = where
        self._lock = threading.RLock()
        self._changes: dict[int, _Change] = {}  # by the row's id
        self._new_inputs: dict[str, str] = {}
        self._last_inputs: Inputs | None = None
        self._last_digest = ""
        self._new_outputs: dict[str, Output] = {}
        self._names: set[str] = set()  # of the folders of rows that are not saved yet
        self._saved_reports: dict[int, set[int]] = {}  # of running trials
        self._next_try = 0.0
        self._closed = False
        if total is not None and total >= 1 << 63:  # more than SQLite's integers hold
            total = None
        self.inputs = functools.lru_cache(maxsize=256)(self._read_inputs)
        with contextlib.ExitStack() as held:
            self._db, self._lease = held.enter_context(database.writing(where, notice))
            with self._reading(), self._transaction():
                self._begin(name, total, goal)
            self._db.execute("PRAGMA busy_timeout = 20")
            self._file = where.file.stat()
            self._held = held.pop_all()

    def _begin(self, name: str, total: int | None, goal: Goal | None) -> None:
        """Close what the last sweep left open, and forget the points that it never started."""
        db = self._db
        latest = db.execute("SELECT number, written FROM sweeps ORDER BY number DESC LIMIT 1").fetchone()
        number, written = latest or (0, 0.0)
        db.execute("UPDATE sweeps SET state='interrupted' WHERE state='running'")
        present = set(os.listdir(self.where.folder)) if self.where.folder else set()
        unstarted = db.execute("SELECT id, folder FROM trials WHERE attempts='[]' AND state!='ok'").fetchall()
        db.executemany(
            "DELETE FROM trials WHERE id=?", ([each] for each, folder in unstarted if folder not in present)
        )
        left = self.rows("state IN (?, ?)", *rows.UNFINISHED)
        closed = [(row.state, rows.abandoned(row, written)) for row in left]
        db.executemany(INSERT_TRIAL, (row for _, row in closed))
        self.killed = [row for state, row in closed if state == "running"]
        self._drop_unused_inputs()
        self.outputs = {
            json.loads(name): Output(*rest) for name, *rest in db.execute("SELECT * FROM outputs")
        }
        self._last_id: int = db.execute("SELECT coalesce(max(id), 0) FROM trials").fetchone()[0]
        now = time.time()
        self.sweep = SweepRow(
            number=number + 1,
            name=json.dumps(name),
            host=socket.gethostname(),
            pid=os.getpid(),
            total=total,
            began=now,
            written=now,
            state="running",
            goal=rows.goal_text(goal),
        )
        db.execute("INSERT INTO sweeps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", self.sweep)

    def _drop_unused_inputs(self) -> None:
        """A running trial's grow, and each step leaves a row behind."""
        users = (("given", "trials"), ("seen", "trials"), ("seen", "outputs"))
        used = " UNION ".join(
            f"SELECT {column} FROM {table} WHERE {column} NOT NULL" for column, table in users
        )
        self._db.execute(f"DELETE FROM inputs WHERE digest NOT IN ({used})")

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextlib.contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        """The lock is taken outside: Ctrl-C can leave a generator suspended, and with it whatever it holds."""
        if self._closed:  # only a Pool can be asked this late
            raise RuntimeError("cannot schedule new futures after shutdown")
        try:
            yield self._db
        except database.TROUBLE as error:
            raise database.explained(error, self.where) from None

    # Reading

    def rows(self, condition: str, *values: Any) -> list[TrialRow]:
        """Return the saved rows that meet the condition, each as it is now."""
        with self._lock, self._reading() as db:
            found = db.execute(f"SELECT * FROM trials WHERE {condition}", values).fetchall()
            saved = map(TrialRow._make, found)
            return [change.row if (change := self._changes.get(row.id)) else row for row in saved]

    def row(self, number: int) -> TrialRow:
        with self._lock:
            return self._changes[number].row if number in self._changes else self.rows("id=?", number)[0]

    def versions(self, occurrence: Occurrence) -> list[TrialRow]:
        """Return what earlier calls have left of a trial, the latest first."""
        return sorted(self.rows("point=? AND repeat=?", *occurrence), key=rows.age, reverse=True)

    def _read_inputs(self, digest: str | None) -> Inputs:
        with self._lock, self._reading() as db:
            if digest is None:
                return {}
            query = "SELECT inputs FROM inputs WHERE digest=?"
            return dict(json.loads(self._new_inputs.get(digest) or db.execute(query, [digest]).fetchone()[0]))

    def outcome(self, row: TrialRow, index: int) -> Outcome:
        """Only for a trial that has a result."""
        with self._lock, self._reading() as db:
            change = self._changes.get(row.id)
            if change and change.pickles is not None:
                return rows.outcome_from(row, index, change.pickles, self.past(row).reports)
            return rows.outcome_of(db, row, index)

    def past(self, row: TrialRow) -> Past:
        with self._lock, self._reading() as db:
            change = self._changes.get(row.id)
            unsaved = change.reports if change else None
            return Past(row.history, rows.reports_of(db, row) if unsaved is None else pack(unsaved.values()))

    def ended(self, sweep: int) -> float:
        with self._lock, self._reading() as db:
            query = "SELECT coalesce(max(written), 0) FROM sweeps WHERE number<=?"
            return float(db.execute(query, [sweep]).fetchone()[0])

    def has_folder(self, name: str) -> bool:
        with self._lock:
            return name.lower() in self._names or bool(self.rows("folder=?", name))

    # Changing

    def claim(self, name: str) -> tuple[int, str | None]:
        """Return the id and the folder's name for a new row. What has that name already is someone else's."""
        with self._lock:
            self._last_id += 1
            if self.where.folder is None:
                return self._last_id, None
            free, number = name, 1
            while self.has_folder(free) or os.path.lexists(self.where.folder / free):
                number += 1
                free = f"{name}_{number}"
            self._names.add(free.lower())
            return self._last_id, free

    def put(
        self,
        row: TrialRow,
        parameters: Mapping[str, bytes] | None = None,
        pickles: Mapping[int, bytes] | None = None,
        reports: Mapping[int, str] | None = None,
    ) -> None:
        with self._lock:
            change = self._changes.setdefault(row.id, _Change(row))
            change.row = row
            change.parameters.update(parameters or {})
            if pickles is not None:
                change.pickles = pickles
            if reports is not None:
                change.reports = reports

    def put_inputs(self, inputs: Inputs) -> str:
        """Return the digest by which a row refers to them. Most trials share theirs."""
        with self._lock:
            if inputs != self._last_inputs:
                text = json.dumps(inputs, sort_keys=True)
                digest = hashlib.sha256(text.encode()).hexdigest()[:32]
                self._new_inputs[digest] = text
                self._last_inputs, self._last_digest = dict(inputs), digest
            return self._last_digest

    def put_output(self, name: str, output: Output) -> None:
        with self._lock:
            self.outputs[name] = self._new_outputs[name] = output

    def set_total(self, total: int) -> None:
        with self._lock:
            self.sweep = self.sweep._replace(total=total)

    # Saving

    def save(self) -> str | None:
        """Write what has changed. Returns a warning if that fails."""
        with self._lock:
            began = time.monotonic()
            idle = not self._changes and time.time() - self.sweep.written < _HEARTBEAT
            if idle or began < self._next_try or self._closed:
                return None
            try:
                if lost := self._why_lost():
                    return lost
                self._save()
            except (sqlite3.Error, OSError) as error:
                if "locked" not in str(error):  # a reader that met a commit halfway holds it for an instant
                    return self._failed(error, began)
        return None

    def _why_lost(self) -> str | None:
        try:
            is_in_place = os.path.samestat(self._file, self.where.file.stat())
        except (FileNotFoundError, NotADirectoryError):
            is_in_place = False
        if is_in_place and self._lease.is_held():
            return None
        what = "been taken over by another sweep" if is_in_place else "been deleted or moved"
        return (
            f"The record in {self.where.path} has {what}. The sweep goes on, but the next call will not find "
            "its further results there."
        )

    def _save(self) -> None:
        # Smallest first, so that a value too large to fit does not block the rest.
        changes = sorted(self._changes.values(), key=lambda change: change.size)
        small = [change for change in changes if change.size < MIB]
        for batch in [small, *([change] for change in changes[len(small) :])]:
            self.sweep = sweep = self.sweep._replace(written=time.time())
            with self._transaction():
                self._db.executemany("INSERT OR IGNORE INTO inputs VALUES (?, ?)", self._new_inputs.items())
                outputs = ((json.dumps(name), *output) for name, output in self._new_outputs.items())
                self._db.executemany("INSERT OR REPLACE INTO outputs VALUES (?, ?, ?)", outputs)
                for change in batch:
                    self._write(change)
                update = "UPDATE sweeps SET total=?, written=?, state=? WHERE number=?"
                self._db.execute(update, (sweep.total, sweep.written, sweep.state, sweep.number))
            self._new_inputs.clear()
            self._new_outputs.clear()
            for change in batch:
                self._saved(change)
        if self.where.folder is None and any(change.pickles for change in changes):
            self._db.execute("PRAGMA wal_checkpoint(PASSIVE)")  # so that the one file has every result

    def _saved(self, change: _Change) -> None:
        row = change.row
        del self._changes[row.id]
        self._names.discard((row.folder or "").lower())
        if row.state != "running":
            self._saved_reports.pop(row.id, None)
        elif change.reports is not None:
            self._saved_reports[row.id] = set(change.reports)

    def _write(self, change: _Change) -> None:
        db, trial = self._db, change.row.id
        db.execute(INSERT_TRIAL, change.row)
        db.executemany("INSERT OR IGNORE INTO parameters VALUES (?, ?)", change.parameters.items())
        if change.pickles is not None:
            db.execute("DELETE FROM pieces WHERE trial=?", [trial])
            pieces = (
                (trial, part, at, memoryview(data)[at : at + _PIECE])
                for part, data in change.pickles.items()
                for at in range(0, len(data), _PIECE)
            )
            db.executemany("INSERT INTO pieces VALUES (?, ?, ?, ?)", pieces)
        if (reports := change.reports) is not None:
            if not (saved := self._saved_reports.get(trial, set())):
                db.execute("DELETE FROM reports WHERE trial=?", [trial])
            dropped, added = saved.difference(reports), sorted(reports.keys() - saved)
            db.executemany("DELETE FROM reports WHERE trial=? AND number=?", ((trial, n) for n in dropped))
            db.executemany("INSERT INTO reports VALUES (?, ?, ?)", ((trial, n, reports[n]) for n in added))

    def _failed(self, error: Exception, began: float) -> str:
        with contextlib.suppress(sqlite3.Error):
            if isinstance(error, sqlite3.Error):  # then the lease is still ours
                # This gives back the room that the attempt took.
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        now = time.monotonic()
        self._next_try = now + 10 * (now - began)  # so that failing takes a small share of the time
        return (
            f"The record in {self.where.path} could not be written ({error}). The sweep goes on, and keeps "
            "trying; what is still unsaved at the end will run again in the next call."
        )

    def close(self, state: str) -> int:
        """Returns how many trials could not be saved."""
        with self._lock, self._held:
            self._closed, self.sweep = True, self.sweep._replace(state=state)
            with contextlib.suppress(sqlite3.Error, OSError):
                if not self._why_lost():
                    self._db.execute("PRAGMA busy_timeout = 1000")
                    self._save()
                    self._drop_unused_inputs()
                    self._db.execute("PRAGMA wal_checkpoint(PASSIVE)")  # closing does not, while anyone reads
            unsaved = len(self._changes)
            self._changes.clear()
            return unsaved
