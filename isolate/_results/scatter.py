"""A plot of the score against each parameter that varies."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from isolate._errors import require
from isolate._goal import VALUE, Mode, as_number
from isolate._notes import without_notes
from isolate._text import one_line

from .abridging import told_apart
from .parameters import MISSING, columns_of, identity, varying, with_numbers
from .ranking import Key, is_complete, ranked, shown_score
from .scale import limits_for
from .table_row import row_of
from .wording import cell_text

if TYPE_CHECKING:
    from .results import Trial

_ACROSS = 3
_MOST_TICKS = 8
_LOOKS: dict[str, dict[str, Any]] = {
    "pruned, at its last report": {"marker": "x", "color": "0.6", "s": 20, "linewidths": 1},
    "off the scale": {"marker": "D", "color": "C3", "s": 16, "clip_on": False},
    "NaN or infinite": {"marker": "s", "color": "C3", "s": 16, "clip_on": False},
    "finished": {"marker": "o", "color": "C0", "s": 24},
    "best": {"marker": "*", "color": "C1", "s": 160},
}


class _Dot(NamedTuple):
    position: int  # its trial's, in the columns
    score: float
    kind: str


def plot_params(trials: Sequence[Trial], key: Key, mode: Mode | None) -> Any:
    require("matplotlib", "Results.plot_params()")
    from matplotlib import pyplot

    rows = [row_of(trial) for trial in trials]
    best = ranked(rows, mode or "min", key)[0]  # which also says why there is nothing to draw
    if not (columns := varying(columns_of(without_notes(row.params) for row in rows))):
        raise ValueError("there is nothing to plot: no parameter varies")
    dots = []
    for position, row in enumerate(rows):
        if row.ok and (score := shown_score(row, key)) is not None and math.isfinite(score):
            kind = "finished" if is_complete(row) else "pruned, at its last report"
            dots.append(_Dot(position, score, "best" if mode and row is best else kind))
    if limits := limits_for([[dot.score] for dot in dots], mode, times=20):
        for at, dot in enumerate(dots):
            if not limits.hold(dot.score):
                dots[at] = _Dot(dot.position, min(max(dot.score, limits.low), limits.high), "off the scale")
    scores = [dot.score for dot in dots] or [0.0]
    edge = min(scores) if mode == "max" else max(scores)
    for position, row in enumerate(rows):  # where training blows up is worth seeing
        if row.ok and not math.isfinite(shown_score(row, key) or 0):
            dots.append(_Dot(position, edge, "NaN or infinite"))
    across = min(len(columns), _ACROSS)
    down = math.ceil(len(columns) / across)
    size = (max(3.2 * across, 6), 2.8 * down + 0.6)
    figure = pyplot.figure(figsize=size, layout="constrained")
    for at, (name, cells) in enumerate(columns.items()):
        ax = figure.add_subplot(down, across, at + 1, sharey=figure.axes[0] if at else None)
        _draw(ax, name, with_numbers(cells), dots)
        if at % across == 0:
            ax.set_ylabel(one_line(_name_of(key)), parse_math=False)
    if limits:
        figure.axes[0].set_ylim(*limits)
    handles = {each.get_label(): each for ax in figure.axes for each in ax.collections}
    if len(handles) > 1:
        figure.legend(
            handles=list(handles.values()),
            loc="outside upper center",
            ncols=5,
            fontsize="small",
            frameon=False,
        )
    return figure


def _name_of(key: Key) -> str:
    if isinstance(key, int):
        return f"{VALUE}[{key}]"
    return key if isinstance(key, str) else VALUE


def _draw(ax: Any, name: str, cells: list[Any], dots: list[_Dot]) -> None:
    dots = [dot for dot in dots if cells[dot.position] is not MISSING]
    places = _places(ax, [cells[dot.position] for dot in dots])
    for kind, look in _LOOKS.items():
        if some := [(place, dot.score) for place, dot in zip(places, dots, strict=True) if dot.kind == kind]:
            ax.scatter(*zip(*some, strict=True), label=kind, **look)
    ax.set_xlabel(one_line(name), parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)


def _places(ax: Any, cells: list[Any]) -> list[float]:
    """Set the x axis up for these values, and return where each lies on it."""
    found = [None if isinstance(cell, (bool, str)) else as_number(cell) for cell in cells]
    numbers = [number for number in found if number is not None and math.isfinite(number)]
    if numbers and len(numbers) == len(cells):
        distinct = sorted(set(numbers))
        if distinct[0] == 0 and distinct[2:] and _suits_log(distinct[1:]):  # a weight decay, say
            ax.set_xscale("symlog", linthresh=distinct[1])
        elif _suits_log(distinct):
            ax.set_xscale("log")
        if len(distinct) <= _MOST_TICKS:
            ax.set_xticks(distinct, [f"{number:.3g}" if number % 1 else f"{number:g}" for number in distinct])
            ax.minorticks_off()
        return numbers
    kinds = {identity(cell): cell for cell in cells}
    labels = told_apart([cell_text(cell) for cell in kinds.values()], 20)
    slant = {"rotation": 30, "ha": "right"} if sum(map(len, labels)) > 24 else {}
    ax.set_xticks(range(len(kinds)), labels, parse_math=False, **slant)
    ax.set_xlim(-0.5, max(len(kinds), 1) - 0.5)
    order = {kind: place for place, kind in enumerate(kinds)}
    return [order[identity(cell)] for cell in cells]


def _suits_log(distinct: list[float]) -> bool:
    """It does if their middle is nearer the middle of a log axis than that of a linear one."""
    low, middle, high = distinct[0], statistics.median(distinct), distinct[-1]
    if low <= 0 or high < 8 * low:
        return False
    if len(distinct) == 2:
        return high >= 100 * low
    return abs(math.log(middle / low) / math.log(high / low) - 0.5) < abs((middle - low) / (high - low) - 0.5)
