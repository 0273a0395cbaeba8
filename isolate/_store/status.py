"""What `isolate status --json` prints. It comes from the record's JSON alone, so no pickle is loaded."""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from typing import Any

from isolate._engine.events import Running
from isolate._errors import TrialCancelled, TrialFailed
from isolate._results.live.tally import Tally
from isolate._results.results import AttemptRecord, Results, Trial

from .plain import plain
from .rows import TrialRow
from .snapshot import Snapshot, look

STATES = ("waiting", "running", "ok", "failed", "cancelled")
_NO_ATTEMPT: dict[str, Any] = {"node": None, "indices": (), "began": None, "seconds": None}
_ERRORS = {"failed": TrialFailed(), "cancelled": TrialCancelled()}
_decode = json.JSONDecoder(parse_constant=lambda text: repr(float(text))).decode  # strict JSON has no NaN


def status_of_folder(directory: str | os.PathLike[str]) -> dict[str, Any]:
    return look(
        directory, lambda snapshot, _: _status(snapshot), unread=("point", "exact", "given", "seen", "facts")
    )


def status_of_results(
    results: Results, directory: str | None = None, interrupted: bool = False
) -> dict[str, Any]:
    """Describe a sweep that has ended, as its folder would."""
    trials = [_from_trial(trial) for trial in results.trials]
    state = "interrupted" if interrupted else "finished"
    return {
        "state": state,
        "directory": directory,
        "total": len(trials),
        "counts": _counts(trials),
        "trials": trials,
    }


def _status(snapshot: Snapshot) -> dict[str, Any]:
    sweep, now = snapshot.sweep, time.time()
    present = set(os.listdir(snapshot.where.folder)) if snapshot.where.folder else set()
    # As one text, which is much quicker.
    texts = (f"[{r.params},{r.value},{r.metrics},{r.error},{r.attempts}]" for r in snapshot.trials)
    trials = [
        _from_row(row, columns, snapshot, now, row.folder in present)
        for row, columns in zip(snapshot.trials, _decode(f"[{','.join(texts)}]"), strict=True)
    ]
    alive = sweep.state == "running"
    return {
        "state": sweep.state,
        "directory": str(snapshot.where.path),
        "function": json.loads(sweep.name),
        "host": sweep.host,
        "pid": sweep.pid,
        "began": sweep.began,
        "ended": None if alive else sweep.written,
        "seconds_left": _seconds_left(snapshot, trials, now) if alive else None,
        "total": sweep.total,
        "counts": _counts(trials),
        "trials": trials,
    }


def _from_row(
    row: TrialRow, columns: list[Any], snapshot: Snapshot, now: float, has_folder: bool
) -> dict[str, Any]:
    params, value, metrics, error, attempts = columns
    if row.state == "running":
        attempts[-1]["seconds"] = max(now - attempts[-1]["began"], 0.0)
    return {
        "index": row.position,
        "params": params,
        "state": row.state,
        "pruned": bool(row.pruned) and row.state == "ok",
        "value": value if row.state == "ok" else None,
        "metrics": metrics,
        "error": error and f"{error['type']}: {error['summary']}",
        "place": error and error["place"],
        "directory": f"{snapshot.where.path}{os.sep}{row.folder}" if has_folder else None,
        **_last_attempt(attempts),
        "earlier": row.sweep != snapshot.sweep.number,
        "outdated": bool(row.outdated) and row.state == "ok",
        "seed": row.seed,
        "hydra_directory": row.output_folder,
    }


def _from_trial(trial: Trial) -> dict[str, Any]:
    error = trial.error
    return {
        "index": trial.index,
        "params": plain(trial.params),
        "state": "ok" if error is None else "cancelled" if isinstance(error, TrialCancelled) else "failed",
        "pruned": trial.pruned,
        "value": plain(trial.value),
        "metrics": plain(trial.metrics),
        "error": error and f"{type(error).__name__}: {error.summary}",
        "place": error and error.place,
        "directory": trial.directory and str(trial.directory),
        **_last_attempt([attempt._asdict() for attempt in trial.history]),
        "outdated": trial.outdated,
        "seed": trial.seed,
    }


def _last_attempt(attempts: list[dict[str, Any]]) -> dict[str, Any]:
    last = attempts[-1] if attempts else _NO_ATTEMPT
    return {
        "attempts": len(attempts),
        "node": last["node"],
        "gpus": list(last["indices"]),
        "began": last["began"],
        "seconds": last["seconds"],
    }


def _counts(trials: list[dict[str, Any]]) -> dict[str, int]:
    counts = Counter(trial["state"] for trial in trials)
    return {state: counts[state] for state in STATES}


def _seconds_left(snapshot: Snapshot, trials: list[dict[str, Any]], now: float) -> float | None:
    """Estimate as the live view does."""
    tally, running, own = Tally(), [], [trial for trial in trials if not trial["earlier"]]
    tally.opened = snapshot.sweep.began
    for trial in own:
        if trial["state"] == "running":
            running.append(Running(trial["index"], trial["node"], (), trial["began"], {}))
        elif trial["state"] != "waiting":
            history = (
                (AttemptRecord(trial["began"], trial["seconds"], "", (), (), ""),)
                if trial["attempts"]
                else ()
            )
            error = _ERRORS.get(trial["state"])
            tally.add(Trial(trial["index"], None, error=error, history=history, pruned=trial["pruned"]))
    return tally.seconds_left(snapshot.sweep.total, running, now)
