"""A trial as a row of a table. `Results`, `isolate run`, `isolate status` and the live counts all read this.

A row is filled from a `Trial`, by `row_of`, or from a record, by `_store/status.py`. The record's reader loads
no pickle, so a field must be something that the record's JSON can give.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from isolate._errors import TrialCancelled, TrialError
from isolate._text import duration

if TYPE_CHECKING:
    from .results import Trial

STATES = ("waiting", "running", "ok", "failed", "cancelled")
OUTDATED = "outdated"


class RowError(NamedTuple):
    kind: str  # the name of its class
    summary: str
    place: str
    text: str = ""  # all of it; a record gives none

    @property
    def line(self) -> str:
        return f"{self.kind}: {self.summary}"


@dataclass(slots=True, kw_only=True, eq=False)  # not frozen, which would slow down a long record
class TableRow:
    """`params`, `value` and `metrics` are the user's objects if it is from a `Trial`, and else their JSON."""

    index: int
    params: Any
    state: str  # one of STATES; a pruned trial is "ok"
    value: Any
    metrics: Mapping[str, Any]
    error: RowError | None
    pruned: bool
    outdated: bool
    directory: str | None
    seed: int | None
    attempts: int

    # Of the last attempt, if there was one
    node: str | None = None
    gpu_indices: Sequence[int] = ()
    began: float = 0.0
    seconds: float = 0.0

    # Filled only from a `Trial`
    peak_memory: int | None = None

    # Filled only from a record
    earlier: bool = False  # the latest call did not ask for it
    hydra_directory: str | None = None

    @property
    def ok(self) -> bool:
        return self.state == "ok"

    @property
    def has_ended(self) -> bool:
        return self.state not in ("waiting", "running")

    @property
    def marks(self) -> list[str]:
        """What a reader must know about its value."""
        return [mark for mark, applies in (("pruned", self.pruned), (OUTDATED, self.outdated)) if applies]

    # A cell is empty where it has nothing to tell, and a table leaves out a column of empty cells.

    @property
    def time_cell(self) -> str:
        return duration(self.seconds) if self.attempts else ""

    @property
    def gpu_cell(self) -> str:
        return ",".join(map(str, self.gpu_indices))

    @property
    def attempts_cell(self) -> str:
        return str(self.attempts) if self.attempts > 1 else ""


def row_of(trial: Trial) -> TableRow:
    error = trial.error
    row = TableRow(
        index=trial.index,
        params=trial.params,
        state=_state_after(error),
        value=trial.value,
        metrics=trial.metrics,
        error=RowError(type(error).__name__, error.summary, error.place, str(error)) if error else None,
        pruned=trial.pruned,
        outdated=trial.outdated,
        directory=str(trial.directory) if trial.directory else None,
        seed=trial.seed,
        attempts=trial.attempts,
        peak_memory=trial.peak_memory,
    )
    if trial.history:
        last = trial.history[-1]
        row.node, row.gpu_indices = last.node, last.indices
        row.began, row.seconds = last.began, last.seconds
    return row


def _state_after(error: TrialError | None) -> str:
    if error is None:
        return "ok"
    return "cancelled" if isinstance(error, TrialCancelled) else "failed"


def totals(rows: Iterable[TableRow | Trial]) -> dict[str, int]:
    """Count the rows by how they look in a table. Only "outdated" counts a row for the second time."""
    counts: Counter[str] = Counter()
    for row in rows:
        counts["pruned" if row.pruned else _state_of(row)] += 1
        counts[OUTDATED] += row.outdated
    names = ("ok", "pruned", "failed", "cancelled", "running", "waiting", OUTDATED)
    return {name: counts[name] for name in names if counts[name]}


def _state_of(row: TableRow | Trial) -> str:
    return row.state if isinstance(row, TableRow) else _state_after(row.error)


def count_states(rows: Iterable[TableRow]) -> dict[str, int]:
    counts = Counter(row.state for row in rows)
    return {state: counts[state] for state in STATES}
