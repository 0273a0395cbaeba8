"""The reports of all trials, as a table and as a plot."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from isolate._errors import require, warn
from isolate._text import brief, keywords, one_line, shorten

from .reports import Report, as_dicts, unpack
from .table import spread
from .table_row import OUTDATED, TableRow, row_of
from .varying import is_same

if TYPE_CHECKING:
    from .results import Trial

_MOST_NAMED = 20  # in the legend
_MOST_MARKED = 30  # points on a curve
_DASHES = ("-", "--", ":", "-.")


class _Point(NamedTuple):
    x: Any
    y: Any
    progress: float  # how far training had come; NaN if the reports do not say
    row: dict[str, Any]


def curves(trials: Sequence[Trial]) -> Any:
    pandas, numpy = (require(name, "Results.curves()") for name in ("pandas", "numpy"))
    reports = [unpack(trial._reports) for trial in trials]
    metrics = pandas.DataFrame(as_dicts([report for some in reports for report in some]))
    if metrics.empty:
        metrics = pandas.DataFrame(columns=["attempt", "time"])
    ours = [f"isolate_{name}" if f"isolate_{name}" in metrics else name for name in ("attempt", "time")]
    owners = numpy.repeat(numpy.arange(len(trials)), [len(some) for some in reports])
    columns = {"trial": numpy.array([trial.index for trial in trials], dtype=int)[owners]}
    if any(trial.outdated for trial in trials):
        columns[OUTDATED] = numpy.array([trial.outdated for trial in trials])[owners]

    def add(kind: str, name: str, cells: Any) -> None:
        while name in columns or name in ours:
            name = f"{kind}_{name}"
        columns[name] = cells

    params = [spread("param", trial.params) for trial in trials]
    for name in dict.fromkeys(name for row in params for name in row):
        cells = numpy.empty(len(trials), dtype=object)  # filled one by one, or arrays would be unpacked
        for position, row in enumerate(params):
            cells[position] = row.get(name)
        scalars = all(map(pandas.api.types.is_scalar, cells))
        add("param", name, pandas.Series(list(cells) if scalars else cells).array.take(owners))
    for name in metrics.columns.drop(ours):
        add("metric", name, metrics[name])
    return pandas.DataFrame(columns | {name: metrics[name] for name in ours})


def plot_curves(trials: Sequence[Trial], metric: str, x: str | None, ax: Any) -> Any:
    require("matplotlib", "Results.plot_curves()")
    if not isinstance(metric, str):
        raise TypeError(f"plot_curves() draws one metric, given by its name, not {brief(metric)}")
    names: dict[str, None] = {}
    drawn, left_out = [], []
    for trial in trials:
        rows = as_dicts(reports := unpack(trial._reports))
        names.update((name, None) for row in rows for name in row)
        if points := _points(trial, reports, rows, metric, x):
            drawn.append((trial, points))
        elif any(row.get(metric) is not None for row in rows):
            left_out.append(trial.index)
    if not drawn:
        raise ValueError(_why_nothing(list(names), metric, x))
    if left_out:
        warn(
            f"Trials {brief(left_out)} are not drawn: none of their reports has both {metric!r} and {x!r}. "
            "Fix: give both in one report()."
        )
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(9, 4.5), layout="constrained")[1]
    varying = _varying([trial.params for trial, _ in drawn])
    lines = []
    for position, (trial, points) in enumerate(drawn):
        style = {
            "linestyle": _DASHES[position // 10 % 4],
            "marker": "." if len(points) <= _MOST_MARKED else "",
        }
        lines += ax.plot(*zip(*points, strict=True), label=_label(row_of(trial), varying), **style)
    seconds = x == "time" and "isolate_time" not in names
    ax.set_xlabel("seconds" if seconds else one_line(x or "report"), parse_math=False)
    ax.set_ylabel(one_line(metric), parse_math=False)
    if all(type(at) is int for _, points in drawn for at, _ in points) and ax.get_xscale() == "linear":
        ax.xaxis.get_major_locator().set_params(integer=True)
    ax.spines[["top", "right"]].set_visible(False)
    title = f"The first {_MOST_NAMED} of {len(lines)}" if lines[_MOST_NAMED:] else None
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    legend = ax.legend(handles=lines[:_MOST_NAMED], title=title, frameon=False, fontsize="small", **place)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return ax


def _points(
    trial: Trial, reports: list[Report], rows: list[dict[str, Any]], metric: str, x: str | None
) -> list[tuple[Any, Any]]:
    points: list[_Point] = []
    turns: dict[frozenset[str], int] = {}
    attempt = redone = 0
    for report, row in zip(reports, rows, strict=True):
        if row.get(metric) is None or (x is not None and row.get(x) is None):
            continue
        value = row[metric]
        while isinstance(value, list) and len(value) == 1:  # an array of one element
            value = value[0]
        turns[frozenset(report.metrics)] = report.turn + 1
        at = sum(turns.values()) - 1 - redone if x is None else row[x]
        if x == "time" and x not in report.metrics:
            at -= trial.history[0].began if trial.history else reports[0].time
        for name, number in ((x, at), (metric, value)):
            if not isinstance(number, (int, float)):
                raise TypeError(f"trial {trial.index} reported {name}={brief(number)}, which is not a number")
        progress = row.get("step", row.get("epoch")) if x is None else at
        progress = progress if isinstance(progress, (int, float)) else math.nan
        if report.attempt != attempt:  # it may have gone back to its checkpoint, or to the start
            attempt = report.attempt
            back = _first_redone(points, progress, {k: v for k, v in report.metrics.items() if k != metric})
            if x is None and points[back:]:
                redone, at = redone + at - points[back].x, points[back].x
            del points[back:]
        points.append(_Point(at, value, progress, row))
    return [(point.x, point.y) for point in points]


def _first_redone(points: list[_Point], progress: float, metrics: dict[str, Any]) -> int:
    """Return where a retry's first report falls. Steps start again in each epoch, and epochs in each fold."""

    def only_rises(name: str) -> bool:
        values = [point.row.get(name) for point in points]
        whole = [value for value in values if type(value) is int]
        return whole == values and all(a <= b for a, b in itertools.pairwise(whole))

    counters = [name for name, value in metrics.items() if type(value) is int and only_rises(name)]
    for position, point in enumerate(points):
        if point.progress >= progress and all(point.row[name] >= metrics[name] for name in counters):
            return position
    return len(points)


def _why_nothing(names: list[str], metric: str, x: str | None) -> str:
    if not names:
        return "there is nothing to plot: no trial has called isolate.report()"
    for name in (metric, x):
        if name is not None and name not in names:
            return (
                f"no trial has reported {name!r}. Reports have {shorten(', '.join(map(repr, names)), 300)}."
            )
    return f"no report has a value for {metric!r}" + (f" together with one for {x!r}" if x else "")


def _varying(points: list[Any]) -> set[Any]:
    rows = [point for point in points if isinstance(point, Mapping)]
    names = {name for row in rows for name in row}
    return {
        name for name in names if not all(is_same(row.get(name), rows[0].get(name)) for row in rows)
    } or names


def _label(row: TableRow, varying: set[Any]) -> str:
    params = row.params
    if isinstance(params, Mapping):
        params = {name: value for name, value in params.items() if name in varying}
    marks = [row.error.kind] if row.error else row.marks
    note = f" ({', '.join(marks)})" if marks else ""
    return f"{row.index}: {keywords(params, 50)}".removesuffix(": ") + note
