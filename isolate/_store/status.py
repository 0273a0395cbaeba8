"""What `isolate status` knows of a sweep, and the form that `--json` gives it, which the manual documents.

It comes from the record's JSON alone, so no pickle is loaded. A record may have 50,000 trials, and `--watch`
reads it every second.
"""

from __future__ import annotations

import json
import os
import time
from typing import Any, NamedTuple

from isolate._engine.events import Running
from isolate._goal import Goal
from isolate._results.live.tally import Tally
from isolate._results.ranking import shown_ranking
from isolate._results.results import Results
from isolate._results.table_row import RowError, TableRow, count_states, row_of

from .plain import plain, with_notes
from .rows import SweepRow, TrialRow
from .snapshot import Snapshot, look

_UNREAD = ("point", "given", "seen", "facts")
_decode = json.JSONDecoder(parse_constant=lambda text: repr(float(text))).decode  # strict JSON has no NaN


class SweepStatus(NamedTuple):
    state: str
    directory: str
    function: str  # empty for a Pool
    host: str
    pid: int
    began: float
    ended: float | None
    seconds_left: float | None
    total: int | None
    goal: Goal | None
    rows: list[TableRow]

    def as_json(self) -> dict[str, Any]:
        fields = self._asdict()
        del fields["rows"]
        trials = [_as_json(row) for row in self.rows]
        return (
            fields
            | _goal_as_json(self.goal, self.rows)
            | {"counts": count_states(self.rows), "trials": trials}
        )


def read_status(directory: str | os.PathLike[str]) -> SweepStatus:
    return look(directory, lambda snapshot, _: _status(snapshot), unread=_UNREAD)


def status_of_folder(directory: str | os.PathLike[str]) -> dict[str, Any]:
    return read_status(directory).as_json()


def status_of_results(
    results: Results, directory: str | None = None, interrupted: bool = False
) -> dict[str, Any]:
    """Describe a sweep that has ended, as its folder would."""
    rows = [row_of(trial) for trial in results.trials]
    trials = [_as_json(row) for row in rows]
    for trial in trials:
        del trial["earlier"], trial["hydra_directory"]  # only a record knows them
        for name in ("params", "value", "metrics"):
            trial[name] = plain(trial[name])
    return {
        "state": "interrupted" if interrupted else "finished",
        "directory": directory,
        "total": len(rows),
        **_goal_as_json(results._goal, rows),
        "counts": count_states(rows),
        "trials": trials,
    }


def _goal_as_json(goal: Goal | None, rows: list[TableRow]) -> dict[str, Any]:
    best = next((row.index for row in shown_ranking(rows, goal)), None)
    return {"goal": goal and goal._asdict(), "best": best}


def _as_json(row: TableRow) -> dict[str, Any]:
    return {
        "index": row.index,
        "params": row.params,
        "state": row.state,
        "pruned": row.pruned,
        "value": row.value,
        "metrics": row.metrics,
        "error": row.error.line if row.error else None,
        "place": row.error.place if row.error else None,
        "directory": row.directory,
        "attempts": row.attempts,
        "node": row.node,
        "gpus": list(row.gpu_indices),
        "began": row.began if row.attempts else None,
        "seconds": row.seconds if row.attempts else None,
        "earlier": row.earlier,
        "outdated": row.outdated,
        "seed": row.seed,
        "hydra_directory": row.hydra_directory,
    }


def _status(snapshot: Snapshot) -> SweepStatus:
    sweep, now = snapshot.sweep, time.time()
    rows = _table_rows(snapshot, now)
    is_running = sweep.state == "running"
    return SweepStatus(
        state=sweep.state,
        directory=str(snapshot.where.path),
        function=json.loads(sweep.name),
        host=sweep.host,
        pid=sweep.pid,
        began=sweep.began,
        ended=None if is_running else sweep.written,
        seconds_left=_seconds_left(sweep, rows, now) if is_running else None,
        total=sweep.total,
        goal=snapshot.goal,
        rows=rows,
    )


def _table_rows(snapshot: Snapshot, now: float) -> list[TableRow]:
    root = f"{snapshot.where.path}{os.sep}"
    present = set(os.listdir(snapshot.where.folder)) if snapshot.where.folder else set()
    rows = []
    for stored, decoded in zip(snapshot.trials, _decoded(snapshot.trials), strict=True):
        params, exact, value, metrics, error, attempts = decoded
        is_ok = stored.state == "ok"
        row = TableRow(
            index=stored.position,
            params=with_notes(params, exact),
            state=stored.state,
            value=value if is_ok else None,
            metrics=metrics,
            error=RowError(error["type"], error["summary"], error["place"]) if error else None,
            pruned=is_ok and bool(stored.pruned),
            outdated=is_ok and bool(stored.outdated),
            directory=f"{root}{stored.folder}" if stored.folder in present else None,
            seed=stored.seed,
            attempts=len(attempts),
            earlier=stored.sweep != snapshot.sweep.number,
            hydra_directory=stored.output_folder,
        )
        if attempts:
            last = attempts[-1]
            row.node, row.gpu_indices, row.began = last["node"], last["indices"], last["began"]
            row.seconds = max(now - row.began, 0.0) if row.state == "running" else last["seconds"]
        rows.append(row)
    return rows


def _decoded(trials: list[TrialRow]) -> Any:
    """Decode the JSON columns of all trials as one text, which is much quicker than one by one."""
    texts = (
        f"[{row.params},{row.exact},{row.value},{row.metrics},{row.error},{row.attempts}]" for row in trials
    )
    return _decode(f"[{','.join(texts)}]")


def _seconds_left(sweep: SweepRow, rows: list[TableRow], now: float) -> float | None:
    """Estimate as the live view does."""
    tally, running = Tally(), []
    tally.opened = sweep.began
    for row in rows:
        if row.earlier:
            continue
        if row.has_ended:
            tally.add(row)
        elif row.state == "running":
            running.append(Running(row.index, row.node or "", gpus=(), since=row.began, metrics={}))
    return tally.seconds_left(sweep.total, running, now)
