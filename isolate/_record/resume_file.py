"""The resume file: an SQLite database of finished trials. docs/resuming.md describes the format."""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
import threading

from .._errors import IsolateError, warn
from .._results.results import AttemptRecord
from .._supervisor.events import Outcome, Printed, Retrying

FORMAT = 1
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


class ResumeFile:
    """Holds the file's lock until it is closed. `function` is a digest of the code and the fixed values."""

    def __init__(self, path: str, function: str) -> None:
        self._path, self._function = path, function
        self._expected: dict[int, tuple[str, int, str]] = {}
        self._unsaved: list[tuple[tuple[str, int, str], Outcome]] = []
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
        db.execute("COMMIT")

    def find(self, trial: int, point: str, repeat: int) -> Outcome | None:
        key = (point, repeat)
        try:
            with self._lock:
                row = self._db.execute(
                    "SELECT function, facts FROM trials WHERE point=? AND repeat=?", key
                ).fetchone()
                if row is None:
                    return None
                query = "SELECT data FROM pieces WHERE point=? AND repeat=? ORDER BY position"
                value = b"".join(piece for (piece,) in self._db.execute(query, key))
            facts = json.loads(row[1])
            history = tuple(
                AttemptRecord(
                    s["began"], s["seconds"], s["node"], tuple(s["gpus"]), tuple(s["indices"]), s["outcome"]
                )
                for s in facts["attempts"]
            )
            stored = Outcome(trial, [value], None, history, facts["peak_memory"], facts["metrics"])
        except (sqlite3.Error, ValueError, KeyError, TypeError) as error:
            raise IsolateError(f"resume={self._path!r} is damaged, and was left as it is: {error}.") from None
        if row[0] != self._function and not self._warned:
            self._warned = True
            warn(
                f"The function, its fixed values or the seed have changed since results in {self._path} were "
                "recorded. They are kept; delete the file to run them again."
            )
        return stored

    def expect(self, trial: int, point: str, repeat: int, params: str) -> None:
        self._expected[trial] = (point, repeat, params)

    def record(self, event: Printed | Retrying | Outcome) -> str | None:
        if (
            not isinstance(event, Outcome)
            or not (key := self._expected.pop(event.trial, None))
            or event.failure
        ):
            return None
        self._unsaved.append((key, event))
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
            # Smallest first, so that one too large to fit does not block the rest.
            self._unsaved.sort(key=lambda entry: -len(entry[1].values[0]))
            while self._unsaved:
                (point, repeat, params), outcome = self._unsaved[-1]
                attempts = [span._asdict() for span in outcome.history]
                facts = json.dumps(
                    {"attempts": attempts, "peak_memory": outcome.peak, "metrics": outcome.metrics}
                )
                value = memoryview(outcome.values[0])
                pieces = [(point, repeat, at, value[at : at + _PIECE]) for at in range(0, len(value), _PIECE)]
                with self._db:
                    self._db.execute("BEGIN")
                    self._db.execute("DELETE FROM pieces WHERE point=? AND repeat=?", (point, repeat))
                    self._db.executemany("INSERT INTO pieces VALUES (?, ?, ?, ?)", pieces)
                    row = (point, repeat, params, self._function, facts)
                    self._db.execute("INSERT OR REPLACE INTO trials VALUES (?, ?, ?, ?, ?)", row)
                self._unsaved.pop()

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._save()
        with self._lock:
            self._db.close()
