"""Trials as columns: for pandas, and as an HTML table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from isolate._errors import TrialCancelled, TrialError, require
from isolate._text import brief, duration, keywords, one_line, printable, shorten, size

from .varying import is_same

if TYPE_CHECKING:
    from .results import Trial

NO_MATH = "tex2jax_ignore mathjax_ignore"  # or Jupyter typesets whatever lies between two dollar signs
OUTDATED = "outdated"
_MISSING = object()
_FACTS = ("ok", "error", "duration", "attempts", "gpu", "peak_memory", "node")
_MOST_ROWS = 30
_MOST_COLUMNS = 20
_EDGE = 10
_FEW = 2
_Columns = dict[str, list[Any]]


def frame(trials: Sequence[Trial]) -> Any:
    pandas = require("pandas", "Results.to_pandas()")
    params, outcomes, shared = _columns(trials, _shared(trials))
    columns = {
        name: [None if cell is _MISSING else cell for cell in cells]
        for name, cells in (params | outcomes | shared).items()
    }
    if any(trial.pruned for trial in trials):
        columns.setdefault("pruned", [trial.pruned for trial in trials])
    if any(trial.outdated for trial in trials):
        columns[OUTDATED] = [trial.outdated for trial in trials]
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
    params, outcomes, shared = _columns(shown, _shared(trials))
    outcomes = {name: cells for name, cells in outcomes.items() if not _repeats_value(name, outcomes)}
    columns = _fitted(params, _MOST_COLUMNS - min(len(outcomes), _MOST_COLUMNS // 2))
    columns += _fitted(outcomes, max(_MOST_COLUMNS - len(params), _MOST_COLUMNS // 2))
    facts = {
        "state": [", ".join(marks_of(trial)) for trial in shown],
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
            cells += f'<td style="text-align:left;min-width:16em;color:#d64545">{_error(trial.error)}</td>'
        rows.append(f"<th>{trial.index}</th>{cells}")
    head = "".join(f"<th>{escape(shorten(one_line(name), 40))}</th>" for name in names)
    head += '<th style="text-align:left">error</th>' if errors else ""
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    table = f'<table class="dataframe"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    if shared:
        settings = keywords({name: cells[0] for name, cells in shared.items()}, 2000)
        caption += f". The same in each: {settings}"
    return f'<div class="{NO_MATH}">{table}<p>{escape(caption)}</p></div>'


def marks_of(trial: Trial) -> list[str]:
    """Return what a reader must know about a trial's value."""
    return [mark for mark, applies in (("pruned", trial.pruned), (OUTDATED, trial.outdated)) if applies]


def _repeats_value(name: str, columns: _Columns) -> bool:
    """Tell whether a metric adds nothing to the value's column of the same name, as with a command."""
    values = columns.get(name.removeprefix("metric_")) if name.startswith("metric_") else None
    pairs = zip(columns[name], values or (), strict=False)
    return bool(values) and all(metric is _MISSING or is_same(metric, value) for metric, value in pairs)


def _fitted(columns: _Columns, most: int) -> list[tuple[str, list[str]]]:
    named = list(columns.items())
    rest = [("...", ["..."] * len(cells)) for _, cells in named[most : most + 1]]
    return [(name, [_cell(cell) for cell in cells]) for name, cells in named[:most]] + rest


def _error(error: TrialError | None) -> str:
    """One line and the place, which open to the whole text."""
    if error is None:
        return ""
    line = escape(shown := shorten(one_line(error.summary), 120))
    if isinstance(error, TrialCancelled) or str(error) == shown:
        return line
    place = f'<br><span style="opacity:0.7">{escape(error.place)}</span>' if error.place else ""
    whole = f'<pre style="white-space:pre-wrap;margin:0.5em 0">{escape(printable(str(error)))}</pre>'
    return f'<details><summary style="cursor:pointer">{line}{place}</summary>{whole}</details>'


def _rows_to_show(trials: Sequence[Trial]) -> list[int]:
    """Choose both ends of a long table, and the first failures between them."""
    if len(trials) <= _MOST_ROWS:
        return list(range(len(trials)))
    failed = [position for position in range(_EDGE, len(trials) - _EDGE) if trials[position].error][:5]
    return [*range(_EDGE), *failed, *range(len(trials) - _EDGE, len(trials))]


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


def _columns(trials: Sequence[Trial], shared: set[Any]) -> tuple[_Columns, _Columns, _Columns]:
    """Return the columns of the other parameters, of values and metrics, and of the `shared` parameters.

    A name that is taken gets its kind as a prefix.
    """
    kinds: dict[str, list[Mapping[Any, Any]]] = {
        "param": [spread("param", trial.params) for trial in trials],
        "value": [spread("value", trial.value) if trial.ok and not trial.pruned else {} for trial in trials],
        "metric": [trial.metrics for trial in trials],
    }
    params: _Columns = {}
    outcomes: _Columns = {}
    settings: _Columns = {}
    taken = {*_FACTS, *([OUTDATED] if any(trial.outdated for trial in trials) else [])}
    for kind, rows in kinds.items():
        for key in dict.fromkeys(key for row in rows for key in row):
            name = str(key)
            while name in taken or (name == "value" and kind != "value"):
                name = f"{kind}_{name}"
            taken.add(name)
            columns = outcomes if kind != "param" else settings if key in shared else params
            columns[name] = [row.get(key, _MISSING) for row in rows]
        if kind == "value" and not any(rows):
            outcomes["value"] = [_MISSING] * len(trials)
    return params, outcomes, settings


def spread(name: str, value: Any) -> Mapping[Any, Any]:
    """A dict with names for keys is a record. Any other, such as counts by class, is one value."""
    is_record = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    return value if is_record else {name: value}


def _cell(value: Any) -> str:
    if value is _MISSING:
        return ""
    return shorten(one_line(value[:200]) if isinstance(value, str) else brief(value), 60)


def _gpu(trial: Trial) -> str | None:
    return ",".join(map(str, trial.history[-1].indices)) or None if trial.history else None
