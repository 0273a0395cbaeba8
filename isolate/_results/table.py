"""Trials as columns: for pandas, and as an HTML table."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

from isolate._errors import require
from isolate._text import brief, keywords, one_line, printable, shorten, size

from .table_row import OUTDATED, TableRow, row_of
from .varying import is_same

if TYPE_CHECKING:
    from .results import Trial

NO_MATH = "tex2jax_ignore mathjax_ignore"  # or Jupyter typesets whatever lies between two dollar signs
_MISSING = object()
_MOST_ROWS = 30
_MOST_COLUMNS = 20
_EDGE = 10  # rows at each end of a long table
_MOST_FAILURES = 5  # between those
_FEW = 2
_Columns = dict[str, list[Any]]
# The last columns of a DataFrame.
_FACTS: dict[str, Callable[[TableRow], Any]] = {
    "ok": lambda row: row.ok,
    "error": lambda row: row.error.line if row.error else None,
    "duration": lambda row: row.seconds,
    "attempts": lambda row: row.attempts,
    "gpu": lambda row: row.gpu_cell or None,
    "peak_memory": lambda row: row.peak_memory,
    "node": lambda row: row.node,
}


class _UserColumns(NamedTuple):
    """The columns whose names the user chose."""

    params: _Columns
    outcomes: _Columns  # values and metrics
    settings: _Columns  # parameters that are the same in every trial


def frame(trials: Sequence[Trial]) -> Any:
    pandas = require("pandas", "Results.to_pandas()")
    rows = [row_of(trial) for trial in trials]
    users = _user_columns(rows, _shared(trials))
    columns = {
        name: [None if cell is _MISSING else cell for cell in cells]
        for name, cells in (users.params | users.outcomes | users.settings).items()
    }
    if any(row.pruned for row in rows):
        columns.setdefault("pruned", [row.pruned for row in rows])
    if any(row.outdated for row in rows):
        columns[OUTDATED] = [row.outdated for row in rows]
    for name, fact in _FACTS.items():
        columns[name] = [fact(row) for row in rows]
    index = pandas.Index([row.index for row in rows], name="trial")

    def series(cells: list[Any]) -> Any:
        # Filled one by one, or pandas would unpack arrays and models that look like sequences.
        column = require("numpy", "Results.to_pandas()").empty(len(cells), dtype=object)
        for position, cell in enumerate(cells):
            column[position] = cell
        scalars = all(pandas.api.types.is_scalar(cell) for cell in cells)
        return pandas.Series(cells if scalars else column, index=index)

    return pandas.DataFrame({name: series(cells) for name, cells in columns.items()}, index)


def html(trials: Sequence[Trial], caption: str) -> str:
    positions = _positions_to_show(trials)
    rows = [row_of(trials[position]) for position in positions]
    params, outcomes, settings = _user_columns(rows, _shared(trials))
    outcomes = {name: cells for name, cells in outcomes.items() if not _repeats_value(name, outcomes)}
    columns = _fitted(params, _MOST_COLUMNS - min(len(outcomes), _MOST_COLUMNS // 2))
    columns += _fitted(outcomes, max(_MOST_COLUMNS - len(params), _MOST_COLUMNS // 2))
    facts = {
        "state": [", ".join(row.marks) for row in rows],
        "time": [row.time_cell for row in rows],
        "GPU": [row.gpu_cell for row in rows],
        "memory": [size(row.peak_memory) if row.peak_memory else "" for row in rows],
        "attempts": [row.attempts_cell for row in rows],
    }
    if len({trial.node for trial in trials if trial.node}) > 1:
        facts["node"] = [row.node or "" for row in rows]
    columns += [(name, cells) for name, cells in facts.items() if any(cells)]
    if settings:
        same = keywords({name: cells[0] for name, cells in settings.items()}, 2000)
        caption += f". The same in each: {same}"
    return f'<div class="{NO_MATH}">{_html_table(rows, positions, columns)}<p>{escape(caption)}</p></div>'


def _html_table(rows: list[TableRow], positions: list[int], columns: list[tuple[str, list[str]]]) -> str:
    """`positions` are the rows' among all trials. Dots stand for those in between."""
    has_errors = any(row.error for row in rows)
    names = ["trial", *(name for name, _ in columns)]
    head = [f"<th>{escape(shorten(one_line(name), 40))}</th>" for name in names]
    if has_errors:
        head.append('<th style="text-align:left">error</th>')
    lines = []
    for at, row in enumerate(rows):
        if at and positions[at] > positions[at - 1] + 1:
            lines.append("<td>...</td>" * len(head))
        cells = "".join(f'<td style="white-space:nowrap">{escape(column[at])}</td>' for _, column in columns)
        if has_errors:
            cells += f'<td style="text-align:left;min-width:16em;color:#d64545">{_error(row)}</td>'
        lines.append(f"<th>{row.index}</th>{cells}")
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f'<table class="dataframe"><thead><tr>{"".join(head)}</tr></thead><tbody>{body}</tbody></table>'


def _repeats_value(name: str, columns: _Columns) -> bool:
    """Tell whether a metric adds nothing to the value's column of the same name, as with a command."""
    values = columns.get(name.removeprefix("metric_")) if name.startswith("metric_") else None
    pairs = zip(columns[name], values or (), strict=False)
    return bool(values) and all(metric is _MISSING or is_same(metric, value) for metric, value in pairs)


def _fitted(columns: _Columns, most: int) -> list[tuple[str, list[str]]]:
    named = list(columns.items())
    rest = [("...", ["..."] * len(cells)) for _, cells in named[most : most + 1]]
    return [(name, [_cell(cell) for cell in cells]) for name, cells in named[:most]] + rest


def _error(row: TableRow) -> str:
    """One line and the place, which open to the whole text."""
    if (error := row.error) is None:
        return ""
    line = escape(shown := shorten(one_line(error.summary), 120))
    if row.state == "cancelled" or error.text == shown:
        return line
    place = f'<br><span style="opacity:0.7">{escape(error.place)}</span>' if error.place else ""
    whole = f'<pre style="white-space:pre-wrap;margin:0.5em 0">{escape(printable(error.text))}</pre>'
    return f'<details><summary style="cursor:pointer">{line}{place}</summary>{whole}</details>'


def _positions_to_show(trials: Sequence[Trial]) -> list[int]:
    """Choose both ends of a long table, and the first failures between them."""
    if len(trials) <= _MOST_ROWS:
        return list(range(len(trials)))
    failed = [position for position in range(_EDGE, len(trials) - _EDGE) if trials[position].error]
    return [*range(_EDGE), *failed[:_MOST_FAILURES], *range(len(trials) - _EDGE, len(trials))]


def _shared(trials: Sequence[Trial]) -> set[Any]:
    """Return the parameters that are the same in every trial, unless they are too few to be in the way."""
    first = spread("param", trials[0].params) if trials else {}
    names = set(first)
    for trial in trials:
        if len(names) <= _FEW:
            return set()
        point = spread("param", trial.params)
        names = {name for name in names if is_same(first[name], point.get(name, _MISSING))}
    return names if len(names) > _FEW else set()


def _user_columns(rows: Sequence[TableRow], shared: set[Any]) -> _UserColumns:
    """`shared` names the settings. A name that is taken gets its kind as a prefix."""
    kinds: dict[str, list[Mapping[Any, Any]]] = {
        "param": [spread("param", row.params) for row in rows],
        "value": [spread("value", row.value) if row.ok and not row.pruned else {} for row in rows],
        "metric": [row.metrics for row in rows],
    }
    columns = _UserColumns(params={}, outcomes={}, settings={})
    taken = set(_FACTS)
    if any(row.outdated for row in rows):
        taken.add(OUTDATED)
    for kind, records in kinds.items():
        for key in dict.fromkeys(key for record in records for key in record):
            name = str(key)
            while name in taken or (name == "value" and kind != "value"):
                name = f"{kind}_{name}"
            taken.add(name)
            cells = [record.get(key, _MISSING) for record in records]
            if kind != "param":
                columns.outcomes[name] = cells
            elif key in shared:
                columns.settings[name] = cells
            else:
                columns.params[name] = cells
        if kind == "value" and not any(records):
            columns.outcomes["value"] = [_MISSING] * len(rows)
    return columns


def spread(name: str, value: Any) -> Mapping[Any, Any]:
    """A dict with names for keys is a record. Any other, such as counts by class, is one value."""
    is_record = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    return value if is_record else {name: value}


def _cell(value: Any) -> str:
    if value is _MISSING:
        return ""
    return shorten(one_line(value[:200]) if isinstance(value, str) else brief(value), 60)
