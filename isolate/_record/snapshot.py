"""A sweep's folder as a reader finds it."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, TypeVar

from . import database
from .rows import MIXED, UNFINISHED, SweepRow, TrialRow, abandoned

_T = TypeVar("_T")


class Snapshot(NamedTuple):
    folder: Path
    sweep: SweepRow  # the latest, with its true state
    trials: list[TrialRow]  # in order of `position`, which no two share

    def is_outdated(self, row: TrialRow) -> bool:
        """Tell whether its result is from other code than the latest sweep's. A Pool has no code of its own."""
        return row.state == "ok" and (row.function == MIXED or self.sweep.function not in ("", row.function))


def listed(indices: Sequence[int]) -> str:
    return ", ".join(map(str, indices[:8])) + (", ..." if indices[8:] else "")


def look(
    directory: str | os.PathLike[str],
    query: Callable[[Snapshot, sqlite3.Connection], _T],
    unread: Collection[str] = (),
) -> _T:
    """Run `query`, which may read more from the same moment. The columns in `unread` are left empty."""
    columns = ", ".join("''" if name in unread else name for name in TrialRow._fields)
    folder = Path(os.path.abspath(os.path.expanduser(directory)))
    was_in_use, now = database.is_in_use(folder), time.time()

    def read(db: sqlite3.Connection) -> _T:
        latest = db.execute("SELECT * FROM sweeps ORDER BY number DESC LIMIT 1").fetchone()
        sweep = SweepRow(*latest) if latest else SweepRow(0, '""', "", "", 0, None, now, now, "running")
        # Asked before and after, since a sweep may begin or end in between.
        if sweep.state == "running" and not (was_in_use or database.is_in_use(folder)):
            sweep = sweep._replace(state="interrupted")
        rows = list(map(TrialRow._make, db.execute(f"SELECT {columns} FROM trials")))
        rows.sort(key=attrgetter("sweep"), reverse=True)
        if sweep.state != "running":
            rows = [abandoned(row, sweep.written) if row.state in UNFINISHED else row for row in rows]
        return query(Snapshot(folder, sweep, _numbered(rows, sweep)), db)

    return database.read(folder, read)


def _numbered(rows: list[TrialRow], sweep: SweepRow) -> list[TrialRow]:
    """Keep each trial's number. One that a later sweep has given to another trial goes to the end."""
    by_position: dict[int, TrialRow] = {}
    displaced = [row for row in rows if by_position.setdefault(row.position, row) is not row]
    displaced.sort(key=lambda row: (-row.sweep, row.position))
    end = max(max(by_position, default=-1) + 1, sweep.total or 0)
    kept = [by_position[position] for position in sorted(by_position)]
    return kept + [row._replace(position=position) for position, row in enumerate(displaced, end)]
