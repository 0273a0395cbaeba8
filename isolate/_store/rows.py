"""The rows of the record's tables, and how they stand for outcomes."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from isolate import _errors
from isolate._engine.events import Failure, Outcome
from isolate._errors import TrialCancelled
from isolate._goal import Goal
from isolate._results.live import error_text
from isolate._results.live.failure_sites import place_of
from isolate._results.replay import Replay, Stored
from isolate._results.reports import pack
from isolate._results.results import AttemptRecord

EXCEPTION = -1  # the part of a trial's pickles that holds it; the others are the ranks' values
UNKNOWN_VALUE = json.dumps("<a value that cannot be rebuilt here>")
Inputs = dict[str, str]  # digests, by name
Form = Literal["value", "ranks", "batch"]  # rank 0's value; a list of every rank's; the one in joblib's list
UNFINISHED = ("waiting", "running")
_FAILURE = ("cause", "advice", "traceback", "stacks", "output", "code", "raised_by_function", "rank")


class Occurrence(NamedTuple):
    point: str  # its key
    repeat: int  # among the points with that key in one sweep


class SweepRow(NamedTuple):
    number: int
    name: str  # JSON
    host: str
    pid: int
    total: int | None
    began: float
    written: float
    state: str  # "running" until it has ended, and for good if it was killed
    goal: str | None = None  # JSON, like `goal_text`


class Output(NamedTuple):
    """A file that trials have written."""

    until: float  # when the last of them was last seen running
    seen: str | None  # the digest of that one's inputs


class TrialRow(NamedTuple):
    """`params`, `exact` and all from `value` on are JSON."""

    id: int
    point: str
    repeat: int
    version: int  # a trial that runs again after a change has a new row
    folder: str | None  # a resume file has none
    params: str
    exact: str
    sweep: int
    position: int
    given: str | None = None  # the digest of its code and values; None if it is from before those were known
    seen: str | None = None  # the same for the files that it read
    state: str = "waiting"
    was: str | None = None  # the state that it goes back to if it waits in vain
    pruned: bool = False
    outdated: bool = False
    seed: int | None = None
    output_folder: str | None = None  # Hydra's own, for a job
    value: str = "null"
    metrics: str = "{}"
    error: str = "null"
    attempts: str = "[]"
    facts: str = "{}"

    @property
    def history(self) -> tuple[AttemptRecord, ...]:
        return history_of(json.loads(self.attempts))


INSERT_TRIAL = f"INSERT OR REPLACE INTO trials VALUES ({', '.join('?' * len(TrialRow._fields))})"


def age(row: TrialRow) -> tuple[int, int]:
    """Among a trial's rows, the greatest is the one that the latest call chose."""
    return row.sweep, row.version


def seed_in(replay: Stored | None) -> int | None:
    return Replay(*replay).seed if replay else None


def restarted(row: TrialRow) -> TrialRow:
    """Return the row without what its last attempt ended with."""
    ending = ("was", "pruned", "value", "metrics", "error", "facts")
    return row._replace(state="running", **{name: TrialRow._field_defaults[name] for name in ending})


def history_of(attempts: Iterable[dict[str, Any]]) -> tuple[AttemptRecord, ...]:
    return tuple(
        AttemptRecord(
            a["began"], a["seconds"], a["node"], tuple(a["gpus"]), tuple(a["indices"]), a["outcome"]
        )
        for a in attempts
    )


def attempts_text(history: Iterable[AttemptRecord]) -> str:
    return json.dumps([attempt._asdict() for attempt in history])


def error_of(failure: Failure | None) -> str:
    if failure is None:
        return "null"
    named = {
        "type": failure.kind.__name__,
        "summary": error_text.summary(failure),
        "place": place_of(failure),
    }
    return json.dumps(named | {name: getattr(failure, name) for name in _FAILURE})


def goal_text(goal: Goal | None) -> str | None:
    return goal and json.dumps(goal)


def pruned_for(row: TrialRow) -> str | None:
    """Return the goal by which a pruned trial was behind."""
    goal: str | None = json.loads(row.facts).get("goal")
    return goal


def ended(row: TrialRow, outcome: Outcome, form: Form, sweep: SweepRow) -> TrialRow:
    failure = outcome.failure
    facts = {"peak_memory": outcome.peak, "where": outcome.where, "replay": outcome.replay, "form": form}
    if outcome.pruned:
        facts["goal"] = sweep.goal
    if row.folder is None:
        facts["directory"] = outcome.directory
    return row._replace(
        state=_state_after(failure),
        was=None,
        pruned=outcome.pruned,
        seed=seed_in(outcome.replay),
        value="null" if failure else UNKNOWN_VALUE,
        metrics=json.dumps(outcome.metrics or {}),
        error=error_of(failure),
        attempts=attempts_text(outcome.history),
        facts=json.dumps(facts),
    )


def _state_after(failure: Failure | None) -> str:
    if failure is None:
        return "ok"
    return "cancelled" if failure.kind is TrialCancelled else "failed"


def pickles_of(outcome: Outcome) -> dict[int, bytes]:
    if not outcome.failure:
        return dict(enumerate(outcome.values))
    return {EXCEPTION: outcome.failure.exception} if outcome.failure.exception else {}


def abandoned(row: TrialRow, at: float, why: str = "") -> TrialRow:
    """Return an unfinished row as it stands once its sweep has ended, at the time `at`."""
    if row.state == "waiting" and row.was:
        return row._replace(state=row.was, was=None)
    if not why:
        why = "was never started" if row.state == "waiting" else "was running when its sweep was killed"
    return cut_short(row, at, why)._replace(state="cancelled")


def cut_short(row: TrialRow, at: float, why: str) -> TrialRow:
    if row.state == "running" and (history := row.history):
        last = history[-1]._replace(seconds=max(at - history[-1].began, 0.0), outcome=TrialCancelled.__name__)
        row = row._replace(attempts=attempts_text((*history[:-1], last)))
    return row._replace(error=error_of(Failure(TrialCancelled, why)), pruned=False)


def outcome_of(db: sqlite3.Connection, row: TrialRow, index: int) -> Outcome:
    """Read all that the record has of a trial that has ended."""
    parts: dict[int, list[bytes]] = {}
    for part, data in db.execute(
        "SELECT part, data FROM pieces WHERE trial=? ORDER BY part, position", [row.id]
    ):
        parts.setdefault(part, []).append(data)
    pickles = {part: b"".join(pieces) for part, pieces in parts.items()}
    return outcome_from(row, index, pickles, reports_of(db, row))


def outcome_from(row: TrialRow, index: int, pickles: Mapping[int, bytes], reports: bytes) -> Outcome:
    exception, failure, facts = pickles.get(EXCEPTION), None, json.loads(row.facts)
    if error := json.loads(row.error):
        kind = vars(_errors)[error["type"]]
        fields: dict[str, Any] = {name: error[name] for name in _FAILURE}
        fields["stacks"] = tuple(error["stacks"])
        failure = Failure(kind, exception=None if kind is TrialCancelled else exception, **fields)
    elif 0 not in pickles:
        raise LookupError(f"the value of trial {row.position} is missing")
    return Outcome(
        trial=index,
        values=[] if failure else list(pickles.values()),
        failure=failure,
        history=row.history,
        peak=facts.get("peak_memory"),
        metrics=json.loads(row.metrics),
        where=facts.get("where", ""),
        replay=facts.get("replay"),
        reports=reports,
        directory=facts.get("directory"),
        pruned=bool(row.pruned),
        outdated=bool(row.outdated),
    )


def reports_of(db: sqlite3.Connection, row: TrialRow) -> bytes:
    return pack(
        line for (line,) in db.execute("SELECT report FROM reports WHERE trial=? ORDER BY number", [row.id])
    )
