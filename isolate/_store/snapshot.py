"""A store as a reader finds it."""

from __future__ import annotations

import json
import os
import sqlite3
import time
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeVar

from isolate._goal import Goal

from . import database
from .database import Location
from .rows import UNFINISHED, Occurrence, SweepRow, TrialRow, abandoned, age

_T = TypeVar("_T")


class Snapshot(NamedTuple):
    where: Location
    sweep: SweepRow  # the latest, with its true state
    trials: list[TrialRow]  # in order of `position`, which no two share
    goal: Goal | None  # of the latest call that had one


def listed(indices: Sequence[int]) -> str:
    return ", ".join(map(str, indices[:8])) + (", ..." if indices[8:] else "")


def look(
    directory: str | os.PathLike[str],
    query: Callable[[Snapshot, sqlite3.Connection], _T],
    unread: Collection[str] = (),
    replaced: bool = False,
) -> _T:
    """Run `query`, which may read more from the same moment. The columns in `unread` are left empty."""
    columns = ", ".join("''" if name in unread else name for name in TrialRow._fields)
    where = Location.of(directory)
    was_in_use, now = where.is_in_use(), time.time()

    def read(db: sqlite3.Connection) -> _T:
        latest = db.execute("SELECT * FROM sweeps ORDER BY number DESC LIMIT 1").fetchone()
        sweep = SweepRow(*latest) if latest else _no_sweep_yet(now)
        # Asked before and after, since a sweep may begin or end in between.
        if sweep.state == "running" and not (was_in_use or where.is_in_use()):
            sweep = sweep._replace(state="interrupted")
        rows = list(map(TrialRow._make, db.execute(f"SELECT {columns} FROM trials")))
        rows.sort(key=attrgetter("sweep"), reverse=True)
        if sweep.state != "running":
            rows = [abandoned(row, sweep.written) if row.state in UNFINISHED else row for row in rows]
        others = _replaced(db, sweep)
        trials = _numbered([row for row in rows if row.id not in others], sweep)
        if replaced:
            begun = [row for row in rows if row.id in others and row.attempts != "[]"]
            trials += _after(trials, begun, sweep)
        goal = db.execute("SELECT goal FROM sweeps WHERE goal NOT NULL ORDER BY number DESC").fetchone()
        return query(Snapshot(where, sweep, trials, goal and Goal(*json.loads(goal[0]))), db)

    return database.read(where, read)


def _no_sweep_yet(now: float) -> SweepRow:
    return SweepRow(number=0, name='""', host="", pid=0, total=None, began=now, written=now, state="running")


def _replaced(db: sqlite3.Connection, sweep: SweepRow) -> set[int]:
    """Return the ids of the rows that are not their trial's latest. A rerun that never began replaces nothing."""
    versions: dict[Occurrence, list[TrialRow]] = {}
    several = "(point, repeat) IN (SELECT point, repeat FROM trials WHERE version > 0)"
    for row in map(TrialRow._make, db.execute(f"SELECT * FROM trials WHERE {several}")):
        versions.setdefault(Occurrence(row.point, row.repeat), []).append(row)

    def rank(row: TrialRow) -> tuple[bool, tuple[int, int]]:
        is_due = row.state == "waiting" and sweep.state == "running"
        return is_due or row.attempts != "[]" or row.state == "failed", age(row)

    return {row.id for rows in versions.values() for row in sorted(rows, key=rank)[:-1]}


def _numbered(rows: list[TrialRow], sweep: SweepRow) -> list[TrialRow]:
    """Keep each trial's number. One that a later sweep has given to another trial goes to the end."""
    by_position: dict[int, TrialRow] = {}
    displaced = [row for row in rows if by_position.setdefault(row.position, row) is not row]
    kept = [by_position[position] for position in sorted(by_position)]
    return kept + _after(kept, displaced, sweep)


def _after(numbered: list[TrialRow], rows: list[TrialRow], sweep: SweepRow) -> list[TrialRow]:
    first = max(numbered[-1].position + 1 if numbered else 0, sweep.total or 0)
    rows = sorted(rows, key=lambda row: (-row.sweep, row.position))
    return [row._replace(position=position) for position, row in enumerate(rows, first)]
