"""Trials, their reports and their means as pandas' DataFrames."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from isolate._errors import require
from isolate._goal import Mode
from isolate._text import brief

from .columns import shared_by, user_columns
from .parameters import MISSING, columns_of, means, with_numbers
from .ranking import Key
from .replay import has_typed_parameters
from .reports import as_dicts, unpack
from .table_row import OUTDATED, TableRow, row_of

if TYPE_CHECKING:
    from .results import Trial

# The last columns of the trials' DataFrame.
_FACTS: dict[str, Callable[[TableRow], Any]] = {
    "ok": lambda row: row.ok,
    "error": lambda row: row.error.line if row.error else None,
    "duration": lambda row: row.seconds,
    "attempts": lambda row: row.attempts,
    "gpu": lambda row: row.gpu_cell or None,
    "peak_memory": lambda row: row.peak_memory,
    "node": lambda row: row.node,
}


def frame(trials: Sequence[Trial]) -> Any:
    pandas = require("pandas", "Results.to_pandas()")
    rows, marks = [row_of(trial) for trial in trials], _marks(trials)
    users = user_columns(rows, shared_by(row.params for row in rows), taken=[*_FACTS, *marks])
    facts = {name: [fact(row) for row in rows] for name, fact in _FACTS.items()}
    read = _reader(trials)
    params, settings = (
        {name: read(cells) for name, cells in each.items()} for each in (users.params, users.settings)
    )
    columns = params | users.outcomes | settings | marks | facts
    index = pandas.Index([row.index for row in rows], name="trial")
    return _frame({name: _series(cells) for name, cells in columns.items()}).set_axis(index)


def frame_of_reports(trials: Sequence[Trial]) -> Any:
    require("pandas", "Results.curves()")
    reports = [unpack(trial._reports) for trial in trials]
    records = as_dicts([report for some in reports for report in some])
    names = list(dict.fromkeys(name for record in records for name in record))
    ours = [f"isolate_{name}" if f"isolate_{name}" in names else name for name in ("attempt", "time")]
    owners = [position for position, some in enumerate(reports) for _ in some]

    def for_each_report(cells: list[Any]) -> Any:
        return _series(cells).take(owners).reset_index(drop=True)

    def metric(name: str) -> Any:
        return _series([record.get(name) for record in records])

    of_trials = {"trial": [trial.index for trial in trials], **_marks(trials)}
    columns = {name: for_each_report(cells) for name, cells in of_trials.items()}

    def add(kind: str, name: str, series: Any) -> None:
        while name in columns or name in ours:
            name = f"{kind}_{name}"
        columns[name] = series

    for name, cells in columns_of(trial.params for trial in trials).items():
        add("param", name, for_each_report(_reader(trials)(cells)))
    for name in names:
        if name not in ours:
            add("metric", name, metric(name))
    return _frame(columns | {name: metric(name) for name in ours})


def frame_of_means(trials: Sequence[Trial], over: Sequence[str], key: Key, mode: Mode | None) -> Any:
    pandas = require("pandas", "Results.mean_over()")
    found = means([row_of(trial) for trial in trials], over, key, mode)
    columns = ["mean", "std", "count"]
    table = pandas.DataFrame([(each.mean, each.std, each.trials) for each in found], columns=columns)
    levels = [
        _series(_reader(trials)([_label(each.setting[name]) for each in found])).rename(name)
        for name in found[0].setting
    ]
    return table.set_index(levels) if levels else table


def _reader(trials: Sequence[Trial]) -> Callable[[list[Any]], list[Any]]:
    """A function's parameters keep their types."""
    return with_numbers if has_typed_parameters(trials) else list


def _label(value: Any) -> Any:
    """An index takes only what can be hashed."""
    if isinstance(value, (list, tuple)):
        return tuple(map(_label, value))
    return value if isinstance(value, Hashable) else brief(value)


def _marks(trials: Sequence[Trial]) -> dict[str, list[Any]]:
    marks = {"pruned": [trial.pruned for trial in trials], OUTDATED: [trial.outdated for trial in trials]}
    return {name: cells for name, cells in marks.items() if any(cells)}


def _frame(columns: Mapping[str, Any]) -> Any:
    import pandas

    return pandas.DataFrame(dict(enumerate(columns.values()))).set_axis(
        _series(list(columns)), axis="columns"
    )


def _series(cells: list[Any]) -> Any:
    import numpy
    import pandas

    cells = [None if cell is MISSING else cell for cell in cells]
    if all(pandas.api.types.is_scalar(cell) and not _has_surrogates(cell) for cell in cells):
        return pandas.Series(cells)
    # Filled one by one, or pandas would unpack arrays and models that look like sequences.
    column = numpy.empty(len(cells), dtype=object)
    for position, cell in enumerate(cells):
        column[position] = cell
    return pandas.Series(column, dtype=object)


def _has_surrogates(cell: Any) -> bool:
    """A file name in another encoding has, and pandas' own type for text cannot hold them."""
    return isinstance(cell, str) and not cell.isascii() and cell.encode(errors="ignore").decode() != cell
