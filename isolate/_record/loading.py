"""`load`: a sweep's results, from its folder."""

from __future__ import annotations

import json
import os
import pickle
import sqlite3
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from .._errors import warn
from .._results.results import Results, Trial
from .._supervisor.events import Outcome
from .._text import count
from .logs import LOG
from .rows import UNFINISHED, cut_short, outcome_of
from .snapshot import Snapshot, look
from .trials import Form, trial_of, value_of


class _Stored(NamedTuple):
    outcome: Outcome
    form: Form
    value: Any  # as JSON has it, like the next
    params: Any
    exact: Any


def load(directory: str | os.PathLike[str]) -> Results:
    """Return every trial in the folder that a sweep had as `directory=`, while it runs or afterwards.

    Unfinished trials hold `TrialCancelled`, and a value that cannot be rebuilt here is given as its text.
    This loads pickles, which can run any code: load only folders that you trust.
    """
    snapshot, stored, pickles = look(directory, _read)
    if outdated := [row.position for row in snapshot.trials if snapshot.is_outdated(row)]:
        warn(
            f"{count(len(outdated), 'result')} in {snapshot.folder} came from another function, other fixed values "
            f"or another seed than the latest sweep there had. The first is trial {outdated[0]}."
        )
    known: dict[str, Any] = {}  # trials share a value, as their points did

    def rebuild(digest: str, shown: Any) -> Any:
        if digest not in known:
            known[digest] = _rebuilt(lambda: pickle.loads(pickles[digest]), shown)
        return known[digest]

    stored.reverse()  # so that each pickle is let go once it is loaded
    return Results(_trial(stored.pop(), rebuild) for _ in range(len(stored)))


def _read(snapshot: Snapshot, db: sqlite3.Connection) -> tuple[Snapshot, list[_Stored], dict[str, bytes]]:
    stored, now = [], time.time()
    for row in snapshot.trials:
        if row.state in UNFINISHED:
            row = cut_short(row, now, f"is still {row.state}")
        outcome = outcome_of(db, row, row.position)._replace(directory=str(snapshot.folder / row.folder))
        form = json.loads(row.facts).get("form", "value")
        stored.append(_Stored(outcome, form, *map(json.loads, (row.value, row.params, row.exact))))
    return snapshot, stored, dict(db.execute("SELECT digest, data FROM parameters"))


def _trial(stored: _Stored, rebuild: Callable[[str, Any], Any]) -> Trial:
    outcome = stored.outcome
    value = None if outcome.failure else _rebuilt(lambda: value_of(outcome, stored.form), stored.value)
    log = os.path.join(outcome.directory or "", LOG)
    params, exact = stored.params, stored.exact
    if isinstance(exact, dict):
        params |= {name: rebuild(digest, params[name]) for name, digest in exact.items()}
    elif exact:
        params = rebuild(exact, params)
    return trial_of(outcome, params, value, log if os.path.exists(log) else None)


def _rebuilt(unpickle: Callable[[], Any], shown: Any) -> Any:
    try:
        return unpickle()
    except (Exception, SystemExit):  # it may import a module of the user's that reads the command line
        return shown
