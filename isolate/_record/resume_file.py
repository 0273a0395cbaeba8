"""The resume file: an SQLite database of finished trials. docs/formats.md describes the format."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sqlite3
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._errors import IsolateError, warn
from .._results.reports import lines_of, pack
from .._supervisor.events import Outcome, Recorded
from .rows import history_of

Entry = tuple[str, int]  # a point's key, and which repeat of it
FORMAT = 2
_APPLICATION_ID = 0x69736F6C  # "isol"
_PIECE = 256 << 20  # SQLite refuses a blob of 1 GB
_SCHEMA = f"""
CREATE TABLE trials (
    point TEXT NOT NULL, repeat INTEGER NOT NULL, params TEXT NOT NULL, function TEXT NOT NULL,
    facts TEXT NOT NULL, PRIMARY KEY (point, repeat)
);
CREATE TABLE pieces (
    point TEXT NOT NULL, repeat INTEGER NOT NULL, position INTEGER NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (point, repeat, position)
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
"""


class Stored(NamedTuple):
    function: str  # the version of the code that it came from
    outcome: Outcome


def pieces_of(data: bytes) -> Iterator[tuple[int, memoryview]]:
    return ((at, memoryview(data)[at : at + _PIECE]) for at in range(0, len(data), _PIECE))


class ResumeFile:
    """Holds the file's lock until it is closed.

    `function` is a digest of the code and the fixed values; `old_function` gives it as format 1 had it.
    """

    def __init__(self, path: str, function: str, old_function: Callable[[], str]) -> None:
        self._path, self._function, self._old_function = path, function, old_function
        self._expected: dict[int, tuple[Entry, str]] = {}
        self._unsaved: list[tuple[tuple[Entry, str], Stored]] = []
        self._old: dict[
            str, dict[int, str]
        ] = {}  # format 1's entries: by key and repeat, how the point looked
        self._old_looks: set[str] = set()
        self._adopted: list[tuple[Entry, str, Entry]] = []  # the new place, the function, the old place
        self._warned = False
        self._lock = threading.Lock()
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            # Without a short wait, two sweeps that start together would both be refused.
            self._db = sqlite3.connect(path, timeout=0.5, isolation_level=None, check_same_thread=False)
        except (sqlite3.Error, OSError) as error:
            raise IsolateError(
                f"resume={path!r} cannot be opened ({error}); it must be a file's path."
            ) from None
        try:
            self._prepare()
        except BaseException as error:
            self._db.close()
            if not isinstance(error, sqlite3.Error):
                raise
            if "locked" in str(error):
                raise IsolateError(
                    f"resume={path!r} is in use by another sweep. Wait, or use another path."
                ) from None
            raise IsolateError(f"resume={path!r} cannot be used, and was left as it is: {error}.") from None

    def _prepare(self) -> None:
        db = self._db
        db.execute("PRAGMA locking_mode = EXCLUSIVE")  # the kernel drops it if we are killed
        db.execute("BEGIN EXCLUSIVE")
        owner, version, tables = (
            db.execute(query).fetchone()[0]
            for query in (
                "PRAGMA application_id",
                "PRAGMA user_version",
                "SELECT count(*) FROM sqlite_master",
            )
        )
        if not tables and not owner:
            for statement in _SCHEMA.split(";"):
                db.execute(statement)
        elif owner != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is another program's database")
        elif version > FORMAT:
            raise sqlite3.DatabaseError(
                f"it has format {version}, and this isolate reads up to {FORMAT}; upgrade"
            )
        self._format = version if tables else FORMAT
        old = "SELECT point, repeat, params FROM trials WHERE length(point) = 32 ORDER BY repeat"
        for point, repeat, params in db.execute(old).fetchall():
            self._old.setdefault(point, {})[repeat] = _look(params)
        self._old_looks = {look for looks in self._old.values() for look in looks.values()}
        db.execute("COMMIT")

    @property
    def has_old_entries(self) -> bool:
        return bool(self._old)

    def has_old(self, key: str, params: str) -> bool:
        """Tell whether an entry of format 1 that no point has adopted may have been meant for this one."""
        return bool(self._old.get(key)) or (key not in self._old and _look(params) in self._old_looks)

    def adopt(self, trial: int, entry: Entry, old_key: str, params: str) -> Stored | None:
        """Give a point the entry that format 1 had for it. From then on no other point can match it."""
        looks, look = self._old.get(old_key, {}), _look(params)
        repeat = next((repeat for repeat in looks if looks[repeat] == look), None)
        if repeat is None or not (found := self._read(trial, (old_key, repeat))):
            return None
        del looks[repeat]
        function = self._function if found.function == self._old_function() else found.function
        with self._lock:
            self._adopted.append((entry, function, (old_key, repeat)))
        self._compare(function)
        return Stored(function, found.outcome)

    def find(self, trial: int, entry: Entry) -> Stored | None:
        if found := self._read(trial, entry):
            self._compare(found.function)
        return found

    def _read(self, trial: int, entry: Entry) -> Stored | None:
        try:
            with self._lock:
                row = self._db.execute(
                    "SELECT function, facts FROM trials WHERE point=? AND repeat=?", entry
                ).fetchone()
                if row is None:
                    return None
                query = "SELECT data FROM pieces WHERE point=? AND repeat=? ORDER BY position"
                value = b"".join(piece for (piece,) in self._db.execute(query, entry))
            facts = json.loads(row[1])
            history, reports = history_of(facts["attempts"]), pack(facts.get("reports", ()))
            outcome = Outcome(trial, [value], None, history, facts["peak_memory"], facts["metrics"])
            later = {name: facts.get(name) for name in ("replay", "directory")}
            return Stored(row[0], outcome._replace(reports=reports, **later))
        except (sqlite3.Error, ValueError, KeyError, TypeError) as error:
            raise IsolateError(f"resume={self._path!r} is damaged, and was left as it is: {error}.") from None

    def _compare(self, function: str) -> None:
        if function != self._function and not self._warned:
            self._warned = True
            warn(
                f"The function, its fixed values or the seed have changed since results in {self._path} were "
                "recorded. They are kept; delete the file to run them again."
            )

    def expect(self, trial: int, entry: Entry, params: str) -> None:
        self._expected[trial] = entry, params

    def forget(self, trial: int) -> None:
        self._expected.pop(trial, None)

    def record(self, event: Recorded) -> str | None:
        return self.add(Stored(self._function, event)) if isinstance(event, Outcome) else None

    def add(self, stored: Stored) -> str | None:
        """Save the result of an expected trial. Returns a warning if that fails."""
        if not (key := self._expected.pop(stored.outcome.trial, None)) or stored.outcome.failure:
            return None
        with self._lock:
            self._unsaved.append((key, stored))
        try:
            self._save()
        except sqlite3.Error as error:
            return (
                f"Results could not be written to {self._path} ({error}). The sweep goes on, and tries again "
                "after each trial; what is still unsaved at the end will run again on resume."
            )
        return None

    def _save(self) -> None:
        with self._lock:
            if self._adopted or (self._unsaved and self._format < FORMAT):
                self._migrate()
            # Smallest first, so that one too large to fit does not block the rest.
            self._unsaved.sort(key=lambda entry: -len(entry[1].outcome.values[0]))
            while self._unsaved:
                ((point, repeat), params), (function, outcome) = self._unsaved[-1]
                attempts = [attempt._asdict() for attempt in outcome.history]
                facts = {
                    "attempts": attempts,
                    "peak_memory": outcome.peak,
                    "metrics": outcome.metrics,
                    "reports": lines_of(outcome.reports),
                    "replay": outcome.replay,
                    "directory": outcome.directory,
                }
                pieces = [(point, repeat, *piece) for piece in pieces_of(outcome.values[0])]
                with self._db:
                    self._db.execute("BEGIN")
                    self._db.execute("DELETE FROM pieces WHERE point=? AND repeat=?", (point, repeat))
                    self._db.executemany("INSERT INTO pieces VALUES (?, ?, ?, ?)", pieces)
                    row = (point, repeat, params, function, json.dumps(facts))
                    self._db.execute("INSERT OR REPLACE INTO trials VALUES (?, ?, ?, ?, ?)", row)
                self._unsaved.pop()

    def _migrate(self) -> None:
        with self._db:
            self._db.execute("BEGIN")
            self._db.execute(f"PRAGMA user_version = {FORMAT}")
            for new, function, old in self._adopted:
                move = "SET point=?, repeat=?{} WHERE point=? AND repeat=?"
                self._db.execute("UPDATE trials " + move.format(", function=?"), (*new, function, *old))
                self._db.execute("UPDATE pieces " + move.format(""), (*new, *old))
        self._format = FORMAT
        self._adopted.clear()

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._save()
        with self._lock:
            self._db.close()


def _look(params: str) -> str:
    """Reduce a point's text to what is the same in every run: no addresses, and no order of keys."""
    return "".join(sorted(re.sub(r"0x[0-9a-f]+", "", params)))
