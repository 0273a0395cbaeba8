"""`load`: a sweep's results, from its folder or its resume file."""

from __future__ import annotations

import json
import os
import sqlite3
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from isolate._engine.events import Outcome
from isolate._errors import warn
from isolate._results.results import Results, Trial

from .logs import LOG
from .plain import NOTE, with_notes
from .rebuilding import Rebuilder
from .rows import UNFINISHED, Form, cut_short, outcome_of
from .snapshot import Snapshot, listed, look
from .trials import trial_of


class _Stored(NamedTuple):
    outcome: Outcome
    form: Form
    value: Any  # as JSON has it, like the next
    params: Any
    exact: Any


def load(directory: str | os.PathLike[str], *, replaced: bool = False) -> Results:
    """Return every trial in what a sweep had as `directory=` or `resume=`, while it runs or afterwards.

    Each point has its latest trial. With `replaced`, those that a rerun has replaced follow.
    Unfinished trials hold `TrialCancelled`, and a value that cannot be rebuilt here is given as its text.
    This loads pickles, which can run any code: load only folders that you trust.
    """
    snapshot, stored, pickles = look(directory, _read, replaced=replaced)
    outdated = [row.position for row in snapshot.trials if row.outdated and row.state == "ok"]
    if outdated and not replaced:
        warn(
            f"In {snapshot.where.path}, the results of these trials came wholly or partly from other code or "
            f"inputs than the latest call's: {listed(outdated)}."
        )
    rebuilder = Rebuilder()
    known: dict[str, Any] = {}  # trials share a value, as their points did

    def parameter(digest: str, shown: Any) -> Any:
        if digest not in known:
            known[digest] = rebuilder.load(pickles.get(digest, b""), shown)
        return known[digest]

    stored.reverse()  # so that each pickle is let go once it is loaded
    results = Results((_trial(stored.pop(), rebuilder, parameter) for _ in range(len(stored))), snapshot.goal)
    if rebuilder.problem:
        warn(
            f"What cannot be rebuilt in this process is given as its text. The first cause: {rebuilder.problem}"
        )
    return results


def _read(snapshot: Snapshot, db: sqlite3.Connection) -> tuple[Snapshot, list[_Stored], dict[str, bytes]]:
    stored, now = [], time.time()
    for row in snapshot.trials:
        if row.state in UNFINISHED:
            row = cut_short(row, now, f"is still {row.state}")
        outcome = outcome_of(db, row, row.position)
        if row.folder:
            outcome = outcome._replace(directory=str(snapshot.where.path / row.folder))
        form = json.loads(row.facts).get("form", "value")
        stored.append(_Stored(outcome, form, *map(json.loads, (row.value, row.params, row.exact))))
    return snapshot, stored, dict(db.execute("SELECT digest, data FROM parameters"))


def _trial(stored: _Stored, rebuilder: Rebuilder, parameter: Callable[[str, Any], Any]) -> Trial:
    outcome, params, exact = stored.outcome, stored.params, stored.exact
    if isinstance(exact, dict):
        params = with_notes(params, exact)
        params |= {name: parameter(digest, params[name]) for name, digest in exact.items() if digest != NOTE}
    elif exact:
        params = parameter(exact, params)
    log = os.path.join(outcome.directory or os.devnull, LOG)
    value = None if outcome.failure else _value(outcome.values, stored.form, stored.value, rebuilder)
    return trial_of(outcome, params, value, log if os.path.exists(log) else None)


def _value(pickles: list[bytes], form: Form, shown: Any, rebuilder: Rebuilder) -> Any:
    if form == "ranks":
        each_shown = shown if isinstance(shown, list) else [shown] * len(pickles)
        return list(map(rebuilder.load, pickles, each_shown))
    if form == "batch":
        return rebuilder.load(pickles[0], [shown])[0]
    return rebuilder.load(pickles[0], shown)
