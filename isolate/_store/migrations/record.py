"""A sweep's record of format 1, which had one digest for all of a trial's code and inputs."""

from __future__ import annotations

import json
import sqlite3
from pathlib import Path

from isolate._store.rows import INSERT_TRIAL, TrialRow, seed_in
from isolate._system import files

REPLACED = ("sweeps", "trials")


def copy_rows(db: sqlite3.Connection) -> None:
    db.execute(
        "INSERT INTO sweeps SELECT number, name, host, pid, total, began, written, state, NULL FROM old_sweeps"
    )
    latest = db.execute("SELECT function FROM old_sweeps ORDER BY number DESC").fetchone() or ("",)
    old = db.cursor()
    old.row_factory = sqlite3.Row
    for columns in map(dict, old.execute("SELECT * FROM old_trials")):
        function = columns.pop("function")
        outdated = function == "mixed" or latest[0] not in ("", function)  # a Pool's sweep had no digest
        seed = seed_in(json.loads(columns["facts"]).get("replay"))
        db.execute(INSERT_TRIAL, TrialRow(**columns, version=0, outdated=outdated, seed=seed))


def has_old_writer(file: Path) -> bool:
    """Such a sweep holds a lock, where a later one has a lease."""
    try:
        with open(file.with_suffix(".lock"), "rb") as lock:
            return file.name == "isolate.sqlite" and not files.try_lock(lock.fileno(), exclusive=False)
    except OSError:
        return False
