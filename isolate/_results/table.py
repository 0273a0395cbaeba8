"""Trials as columns: for pandas, and as an HTML table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from .._errors import require
from .._text import brief, duration, one_line, shorten, size

if TYPE_CHECKING:
    from .results import Trial

NO_MATH = "tex2jax_ignore mathjax_ignore"  # or Jupyter typesets whatever lies between two dollar signs
_MISSING = object()
_FACTS = ("ok", "error", "duration", "attempts", "gpu", "peak_memory", "node")
_MOST_ROWS = 30
_MOST_COLUMNS = 20
_EDGE = 10


def frame(trials: Sequence[Trial]) -> Any:
    pandas = require("pandas", "Results.to_pandas()")
    columns = {
        name: [None if cell is _MISSING else cell for cell in cells]
        for name, cells in _columns(trials).items()
    }
    for trial in trials:
        error = trial.error and f"{type(trial.error).__name__}: {trial.error.summary}"
        facts = trial.ok, error, trial.duration, trial.attempts, _gpu(trial), trial.peak_memory, trial.node
        for name, fact in zip(_FACTS, facts, strict=True):
            columns.setdefault(name, []).append(fact)
    index = pandas.Index([trial.index for trial in trials], name="trial")

    def series(cells: list[Any]) -> Any:
        # Filled one by one, or pandas would unpack arrays and models that look like sequences.
        column = require("numpy", "Results.to_pandas()").empty(len(cells), dtype=object)
        for position, cell in enumerate(cells):
            column[position] = cell
        scalars = all(pandas.api.types.is_scalar(cell) for cell in cells)
        return pandas.Series(cells if scalars else column, index=index)

    return pandas.DataFrame({name: series(columns.get(name, [])) for name in (*columns, *_FACTS)}, index)


def html(trials: Sequence[Trial], caption: str) -> str:
    positions = _rows_to_show(trials)
    shown = [trials[position] for position in positions]
    named = list(_columns(shown).items())
    columns = [(name, [_cell(cell) for cell in cells]) for name, cells in named[:_MOST_COLUMNS]]
    columns += [("...", ["..."] * len(shown))] if named[_MOST_COLUMNS:] else []
    facts = {
        "time": [duration(trial.duration) if trial.history else "" for trial in shown],
        "GPU": [_gpu(trial) or "" for trial in shown],
        "memory": [size(trial.peak_memory) if trial.peak_memory else "" for trial in shown],
        "attempts": [str(trial.attempts) if trial.attempts > 1 else "" for trial in shown],
    }
    if len({trial.node for trial in trials if trial.node}) > 1:
        facts["node"] = [trial.node or "" for trial in shown]
    columns += [(name, cells) for name, cells in facts.items() if any(cells)]
    names, errors = ["trial", *(name for name, _ in columns)], any(trial.error for trial in shown)
    rows = []
    for row, (position, trial) in enumerate(zip(positions, shown, strict=True)):
        if row and position > positions[row - 1] + 1:
            rows.append("<td>...</td>" * (len(names) + errors))
        cells = "".join(f'<td style="white-space:nowrap">{escape(column[row])}</td>' for _, column in columns)
        if errors:
            error = shorten(one_line(trial.error.summary), 120) if trial.error else ""
            cells += f'<td style="text-align:left;min-width:16em;color:#d64545">{escape(error)}</td>'
        rows.append(f"<th>{trial.index}</th>{cells}")
    head = "".join(f"<th>{escape(shorten(one_line(name), 40))}</th>" for name in names)
    head += '<th style="text-align:left">error</th>' if errors else ""
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    table = f'<table class="dataframe"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="{NO_MATH}">{table}<p>{escape(caption)}</p></div>'


def _rows_to_show(trials: Sequence[Trial]) -> list[int]:
    """Choose both ends of a long table, and the first failures between them."""
    if len(trials) <= _MOST_ROWS:
        return list(range(len(trials)))
    failed = [position for position in range(_EDGE, len(trials) - _EDGE) if trials[position].error][:5]
    return [*range(_EDGE), *failed, *range(len(trials) - _EDGE, len(trials))]


def _columns(trials: Sequence[Trial]) -> dict[str, list[Any]]:
    """Spread parameters, values and metrics over columns. A name that is taken gets its kind as a prefix."""
    kinds: dict[str, list[Mapping[Any, Any]]] = {
        "param": [_spread("param", trial.params) for trial in trials],
        "value": [_spread("value", trial.value) if trial.ok else {} for trial in trials],
        "metric": [trial.metrics for trial in trials],
    }
    columns: dict[str, list[Any]] = {}
    for kind, rows in kinds.items():
        for key in dict.fromkeys(key for row in rows for key in row):
            name = str(key)
            while name in columns or name in _FACTS or (name == "value" and kind != "value"):
                name = f"{kind}_{name}"
            columns[name] = [row.get(key, _MISSING) for row in rows]
        if kind == "value" and not any(rows):
            columns["value"] = [_MISSING] * len(trials)
    return columns


def _spread(name: str, value: Any) -> Mapping[Any, Any]:
    """A dict with names for keys is a record. Any other, such as counts by class, is one value."""
    is_record = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    return value if is_record else {name: value}


def _cell(value: Any) -> str:
    if value is _MISSING:
        return ""
    return shorten(one_line(value[:200]) if isinstance(value, str) else brief(value), 60)


def _gpu(trial: Trial) -> str | None:
    return ",".join(map(str, trial.history[-1].indices)) or None if trial.history else None
