"""The reports of all trials, as a plot."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from isolate._errors import require, warn
from isolate._goal import Goal, reported_number
from isolate._text import brief, count, listing, one_line

from .abridging import best_first
from .reports import Report, as_dicts, unpack
from .scale import limits_for
from .table_row import TableRow, row_of
from .wording import labels_of

if TYPE_CHECKING:
    from .results import Trial

_MOST_NAMED = 20  # in the legend, without a goal
_SMALL = 10  # trials, which are all named even with a goal
_TOP = 8
_BESIDE = 45  # characters of a label that leave room for the plot beside it
_MOST_MARKED = 30  # points on a curve
_DASHES = ("-", "--", ":", "-.")
_GREY = {"color": "0.75", "linewidth": 0.8, "zorder": 1}
_Curve = list[tuple[Any, Any]]


class _Point(NamedTuple):
    x: Any
    y: Any
    progress: float  # how far training had come; NaN if the reports do not say
    row: dict[str, Any]


def plot_curves(
    trials: Sequence[Trial], metric: str, x: str | None, ax: Any, top: int | None, goal: Goal | None
) -> Any:
    require("matplotlib", "Results.plot_curves()")
    if not isinstance(metric, str):
        raise TypeError(f"plot_curves() draws one metric, given by its name, not {brief(metric)}")
    if top and not goal:
        raise ValueError(
            "top= needs a goal to tell the best trials by: give the sweep minimize= or maximize="
        )
    curves, names = _curves(trials, metric, x)
    if goal and (top or len(curves) > _SMALL):
        named, title = best_first(list(curves), goal)[: top or _TOP], "The best"
    else:
        named, title = list(curves)[:_MOST_NAMED], "The first"
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(9, 5.5), layout="constrained")[1]
    has_others = ax.has_data()
    lines = _draw(ax, curves, named)
    title = f"{title} {len(named)} of {len(curves)}" if len(named) < len(curves) else ""
    is_below = len(lines) <= _SMALL and max(len(line.get_label()) for line in lines) > _BESIDE
    place = {"loc": "upper left", "bbox_to_anchor": (0, -0.2) if is_below else (1, 1)}
    legend = ax.legend(handles=lines, title=title or None, frameon=False, fontsize="small", **place)
    for text in legend.get_texts():
        text.set_parse_math(False)
    seconds = x == "time" and "isolate_time" not in names
    ax.set_xlabel("seconds" if seconds else one_line(x or "report"), parse_math=False)
    ax.set_ylabel(one_line(metric), parse_math=False)
    if all(type(at) is int for curve in curves.values() for at, _ in curve) and ax.get_xscale() == "linear":
        ax.xaxis.get_major_locator().set_params(integer=True)
    ax.spines[["top", "right"]].set_visible(False)
    if ax.get_yscale() == "linear" and ax.get_autoscaley_on() and not has_others:
        _limit(
            ax,
            [[y for _, y in curve] for curve in curves.values()],
            goal if goal and goal.name == metric else None,
        )
    return ax


def _curves(trials: Sequence[Trial], metric: str, x: str | None) -> tuple[dict[TableRow, _Curve], list[str]]:
    """Also returns the names in all reports."""
    names: dict[str, None] = {}
    curves, left_out = {}, []
    for trial in trials:
        rows = as_dicts(reports := unpack(trial._reports))
        names.update((name, None) for row in rows for name in row)
        if points := _points(trial, reports, rows, metric, x):
            curves[row_of(trial)] = points
        elif any(row.get(metric) is not None for row in rows):
            left_out.append(trial.index)
    if not curves:
        raise ValueError(_why_nothing(list(names), metric, x))
    if left_out:
        warn(
            f"Trials {brief(left_out)} are not drawn: none of their reports has both {metric!r} and {x!r}. "
            "Fix: give both in one report()."
        )
    return curves, list(names)


def _draw(ax: Any, curves: dict[TableRow, _Curve], named: list[TableRow]) -> list[Any]:
    """Return the legend's lines. No other line looks like one of them."""
    from matplotlib.lines import Line2D

    lines = []
    labels = labels_of([row.params for row in named], 50)
    for row, label, style in zip(named, labels, _styles(len(named), len(ax.lines)), strict=True):
        marks = [row.error.kind] if row.error else row.marks
        label = f"{row.index}: {label}".removesuffix(": ") + (f" ({', '.join(marks)})" if marks else "")
        marker = {"marker": "." if len(curves[row]) <= _MOST_MARKED else ""}
        lines += ax.plot(*zip(*curves[row], strict=True), label=label, **style | marker | _end_mark(row))
    for row in [row for row in curves if row not in named]:
        ax.plot(*zip(*curves[row], strict=True), **_GREY | _end_mark(row))
    if any(row.pruned for row in curves):
        lines.append(Line2D([], [], color="0.5", marker="x", linestyle="", label="where one was pruned"))
    return lines


def _end_mark(row: TableRow) -> dict[str, Any]:
    return {"marker": "x", "markevery": [-1], "markersize": 5} if row.pruned else {}


def _styles(number: int, taken: int) -> list[dict[str, Any]]:
    """`taken` counts the lines that the Axes has already."""
    from matplotlib import colormaps, rcParams
    from matplotlib.colors import to_rgb

    colors = rcParams["axes.prop_cycle"].by_key().get("color", [])
    colors = [color for color in colors if len(set(to_rgb(color))) > 1]  # grey is for the rest
    if number > len(colors) * len(_DASHES):
        colors = [colormaps["turbo"](at / number) for at in range(number)]
    styles = [{"color": color, "linestyle": dash} for dash in _DASHES for color in colors]
    return list(itertools.islice(itertools.cycle(styles), taken, taken + number))


def _limit(ax: Any, series: list[list[float]], goal: Goal | None) -> None:
    if limits := limits_for(series, goal.mode if goal else None, times=3):
        ax.set_ylim(*limits)
        beyond = sum(any(math.isfinite(y) and not limits.hold(y) for y in each) for each in series)
        ax.set_title(f"Off the scale: {count(beyond, 'curve')}", loc="right", fontsize="small")


def _points(
    trial: Trial, reports: list[Report], rows: list[dict[str, Any]], metric: str, x: str | None
) -> _Curve:
    points: list[_Point] = []
    turns: dict[frozenset[str], int] = {}
    attempt = redone = 0
    for report, row in zip(reports, rows, strict=True):
        if row.get(metric) is None or (x is not None and row.get(x) is None):
            continue
        value = row[metric] if (number := reported_number(row[metric])) is None else number
        turns[frozenset(report.metrics)] = report.turn + 1
        at = sum(turns.values()) - 1 - redone if x is None else row[x]
        if x == "time" and x not in report.metrics:
            at -= trial.history[0].began if trial.history else reports[0].time
        for name, given in ((x, at), (metric, value)):
            if not isinstance(given, (int, float)):
                raise TypeError(f"trial {trial.index} reported {name}={brief(given)}, which is not a number")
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
            return f"no trial has reported {name!r}. Reports have {listing(names)}."
    return f"no report has a value for {metric!r}" + (f" together with one for {x!r}" if x else "")
