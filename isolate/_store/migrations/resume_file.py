"""Resume files of formats 1 and 2. They held only successes, under other keys than the store's.

A key cannot be worked out again without its point. So a row keeps its old key, behind `PREFIX`, until a
sweep brings a point that had it.
"""

from __future__ import annotations

import json
import re
import sqlite3
from collections.abc import Iterable

from isolate._store.rows import INSERT_TRIAL, UNKNOWN_VALUE, TrialRow, attempts_text, history_of, seed_in

REPLACED = ("trials", "pieces")
PREFIX = "old:"
_FORMAT_1_KEY = 32  # hex digits


def copy_rows(db: sqlite3.Connection) -> None:
    old = db.execute("SELECT point, repeat, params, facts FROM old_trials ORDER BY rowid").fetchall()
    for position, (point, repeat, params, text) in enumerate(old):
        facts, number = json.loads(text), position + 1
        kept = {name: facts.get(name) for name in ("peak_memory", "replay", "directory")}
        row = TrialRow(number, PREFIX + point, repeat, 0, None, json.dumps(params), "null", 0, position)
        row = row._replace(
            state="ok",
            seed=seed_in(kept["replay"]),
            value=UNKNOWN_VALUE,
            metrics=json.dumps(facts["metrics"] or {}),
            attempts=attempts_text(history_of(facts["attempts"])),
            facts=json.dumps(kept),
        )
        db.execute(INSERT_TRIAL, row)
        reports = ((number, json.loads(line)[0], line) for line in facts.get("reports", ()))
        db.executemany("INSERT INTO reports VALUES (?, ?, ?)", reports)
        pieces = "SELECT ?, 0, position, data FROM old_pieces WHERE point=? AND repeat=?"
        db.execute(f"INSERT INTO pieces {pieces}", (number, point, repeat))


class OldRows:
    """The rows that no point has adopted yet. `shown` is a point as text."""

    def __init__(self, rows: Iterable[TrialRow]) -> None:
        self._by_key: dict[str, dict[int, TrialRow]] = {}
        for row in sorted(rows, key=lambda row: row.repeat):
            self._by_key.setdefault(row.point.removeprefix(PREFIX), {})[row.repeat] = row
        rows_of_1 = [rows for key, rows in self._by_key.items() if len(key) == _FORMAT_1_KEY]
        self._looks_of_1 = {_look(json.loads(row.params)) for rows in rows_of_1 for row in rows.values()}

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def take_of_format_2(self, key: str, repeat: int) -> TrialRow | None:
        return self._by_key.get(key, {}).pop(repeat, None)

    def take_of_format_1(self, key: str, shown: str) -> TrialRow | None:
        """Its keys did not tell all points apart, so the point must also look the same."""
        rows = self._by_key.get(key, {})
        alike = (repeat for repeat, row in rows.items() if _look(json.loads(row.params)) == _look(shown))
        return rows.pop(next(alike, -1), None)

    def is_in_doubt(self, key: str | None, shown: str) -> bool:
        """Tell whether a row of format 1 may have been meant for a point that could not take one."""
        if key is not None and key in self._by_key:
            return bool(self._by_key[key])
        return _look(shown) in self._looks_of_1


def _look(shown: str) -> str:
    """Reduce a point's text to what is the same in every run: no addresses, and no order of keys."""
    return "".join(sorted(re.sub(r"0x[0-9a-f]+", "", shown)))
