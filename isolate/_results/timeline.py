"""A plot of which trial ran where and when."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from isolate._errors import require
from isolate._text import one_line

if TYPE_CHECKING:
    from .results import Trial

# Told apart by hatching too, for print and for colour-blind readers.
_STYLES = {
    "done": ("#9ecae1", ""),
    "done on a retry": ("#a1d99b", ""),
    "pruned": ("#c6b8e0", ".."),
    "failed, retried": ("#fdd08a", "//"),
    "failed": ("#f4908a", "xx"),
    "cancelled": ("#d0d0d0", ""),
}
_GAP = 0.5  # between devices, in lanes
_MOST_LABELS = 300


class _Bar(NamedTuple):
    began: float
    seconds: float
    trial: int
    kind: str


def plot(trials: Sequence[Trial], ax: Any = None) -> Any:
    require("matplotlib", "Results.plot()")
    from matplotlib.collections import PolyCollection

    devices = _lanes(trials)
    if not devices:
        raise ValueError("there is nothing to plot: no trial has run")
    placed: list[tuple[float, _Bar]] = []
    ticks, top = [], 0.0
    for lanes in devices.values():
        placed += [(top + row, bar) for row, lane in enumerate(lanes) for bar in lane]
        ticks.append(top + (len(lanes) - 1) / 2)
        top += len(lanes) + _GAP
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(9, min(1.2 + 0.3 * top, 12)), layout="constrained")[1]
    start = min(bar.began for _, bar in placed)
    length = max(max(bar.began + bar.seconds for _, bar in placed) - start, 1e-3)
    unit, scale = _unit_for(length)
    shapes: dict[str, list[Any]] = {kind: [] for kind in _STYLES}
    for y, bar in placed:
        left = (bar.began - start) / scale
        right = left + max(bar.seconds, length / 300 if bar.kind != "done" else length / 2000) / scale
        shapes[bar.kind].append([(left, y - 0.42), (right, y - 0.42), (right, y + 0.42), (left, y + 0.42)])
        if len(placed) <= _MOST_LABELS and bar.seconds / length > 0.011 * len(str(bar.trial)) and top < 60:
            ax.text((left + right) / 2, y, bar.trial, ha="center", va="center_baseline", size=8, color="k")
    edge = 0.6 if len(placed) <= _MOST_LABELS else 0
    for kind, (color, hatch) in _STYLES.items():
        if shapes[kind]:
            style = {"facecolor": color, "edgecolor": "white", "linewidth": edge, "hatch": hatch or None}
            ax.add_collection(PolyCollection(shapes[kind], label=kind, **style))
    ax.set(xlim=(0, length * 1.01 / scale), ylim=(top - _GAP - 0.3, -0.7), xlabel=unit)
    ax.set_yticks(ticks, list(devices), parse_math=False)
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=len(_STYLES), frameon=False, borderaxespad=0)
    return ax


def _unit_for(seconds: float) -> tuple[str, int]:
    """Return the unit's name, and its length in seconds."""
    if seconds < 300:
        return "seconds", 1
    if seconds < 18000:
        return "minutes", 60
    return "hours", 3600


def _lanes(trials: Sequence[Trial]) -> dict[str, list[list[_Bar]]]:
    """Sort each device's attempts into as few lanes as hold them without overlap."""
    bars: dict[tuple[str, int], list[_Bar]] = {}
    for trial in trials:
        for number, span in enumerate(trial.history, 1):
            bar = _Bar(span.began, span.seconds, trial.index, _kind(span.outcome, number, trial))
            for index in span.indices or (-1,):
                bars.setdefault((span.node, index), []).append(bar)
    several = len({node for node, _ in bars}) > 1
    devices: dict[str, list[list[_Bar]]] = {}
    for node, index in sorted(bars):
        name = "CPU" if index < 0 else f"GPU {index}"
        lanes = devices.setdefault(f"{one_line(node)} {name}" if several else name, [])
        for bar in sorted(bars[node, index]):
            # A start is read from one clock and a length from another, so neighbours may seem to overlap.
            free = (lane for lane in lanes if lane[-1].began + lane[-1].seconds * 0.99 <= bar.began + 1e-3)
            if (lane := next(free, None)) is None:
                lanes.append([bar])
            else:
                lane.append(bar)
    return devices


def _kind(outcome: str, attempt: int, trial: Trial) -> str:
    if trial.pruned and attempt == trial.attempts:
        return "pruned"
    if outcome == "ok":
        return "done" if attempt == 1 else "done on a retry"
    if outcome == "TrialCancelled":
        return "cancelled"
    return "failed" if attempt == trial.attempts else "failed, retried"
