"""What the live display says at one moment, whichever screen draws it."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from isolate._engine.events import Running, Status
from isolate._text import GIB, duration, keywords, one_line, shorten
from isolate._workers.protocol import GpuReading

from .tally import Tally

_GRAPHIC = re.compile(r"\s*(?:\|[^|]*\||[━╸╺]+)\s*|\s{2,}")


class TrialLine(NamedTuple):
    name: str
    elapsed: str = ""
    metrics: str = ""
    params: str = ""
    bar: str = ""  # for a row of its own


class DeviceLine(NamedTuple):
    name: str
    fill: float | None  # the share of its memory in use
    note: str
    trials: list[TrialLine]


class View(NamedTuple):
    headline: str
    fill: float | None  # the share of the trials that have ended
    failures: str  # the part of the headline that counts them, if any
    devices: list[DeviceLine]
    drawn: str  # when; a view stays as it is while its program is busy, suspended or dead
    best: str = ""


def summary(tally: Tally, total: int | None, lists_all: bool) -> str:
    """With `lists_all`, the points that were never submitted are cancelled trials too, as in the table."""
    cancelled = tally.stopped + (max(total - tally.ended, 0) if lists_all and total else 0)
    counts = _counts(tally, total) + [f"{cancelled} cancelled"] * bool(cancelled)
    best = f". Best: {tally.best}" if tally.best else ""
    return f"{', '.join(counts)} in {duration(time.time() - tally.opened)}{best}"


def view_of(
    tally: Tally,
    total: int | None,
    status: Status,
    params: Mapping[int, Any],
    rows: int,
    bars: Callable[[int], list[str]] = lambda trial: [],
) -> View:
    """Describe the sweep in a headline, the time, and at most `rows` further rows."""
    now, running = time.time(), tally.running(status)
    parts = [*_counts(tally, total), _activity(running)]
    if status.waiting and not running:
        parts.append("waiting for room on a GPU")
    elif (left := tally.seconds_left(total, running, now)) is not None:
        roughly = duration(left) if left >= 10 else f"{max(left, 1):.0f} s"
        parts.append(f"about {roughly} left")
    else:
        parts.append(f"{duration(now - tally.opened)} so far")
    groups, rows = _groups(status, running), max(rows - bool(tally.best), 0)
    hidden = groups[max(rows - 1, 0) :] if len(groups) > rows else []
    groups = groups[: len(groups) - len(hidden)]
    room = rows - len(groups) - bool(hidden)
    each = _rows_each([len(runs) for _, runs in groups], room)
    listed = [run.trial for _, runs in groups for run in runs[:each]]
    roomy = len(listed) + sum(bool(bars(trial)) for trial in listed) <= room
    devices = []
    for device, runs in groups:
        shown = runs[:each]
        trials = [_trial_line(run, now, params.get(run.trial, {}), bars(run.trial), roomy) for run in shown]
        more = ""
        if unlisted := runs[each:]:
            more = _activity(unlisted, "more " if shown else "")
        devices.append(device._replace(note=", ".join(filter(None, (device.note, more))), trials=trials))
    if hidden:
        devices.append(DeviceLine(f"and {len(hidden)} more", None, "", []))
    fill = min(tally.ended / total, 1) if total else None
    failures = f"{tally.failed} failed" if tally.failed else ""
    drawn, best = time.strftime("as of %Y-%m-%d %H:%M:%S %Z"), tally.best and f"best so far: {tally.best}"
    return View(", ".join(parts), fill, failures, devices, drawn, best)


def _trial_line(run: Running, now: float, params: Any, bars: list[str], roomy: bool) -> TrialLine:
    """A trial's bars share one row, so that the view keeps its height as inner ones come and go."""
    if bars[1:] or not roomy:
        bars = [_GRAPHIC.sub(" ", bar) for bar in bars]
    bar = shorten(one_line("  ".join(bars)), 200)
    metrics = "starting" if run.starting else keywords(run.metrics)
    if not roomy:
        metrics, bar = "  ".join(filter(None, (metrics, bar))), ""
    return TrialLine(f"trial {run.trial}", duration(max(now - run.since, 0)), metrics, keywords(params), bar)


def _activity(runs: list[Running], more: str = "") -> str:
    starting = sum(run.starting for run in runs)
    counts = ((len(runs) - starting, "running"), (starting, "starting"))
    return ", ".join(f"{number} {more}{doing}" for number, doing in counts if number) or "0 running"


def _counts(tally: Tally, total: int | None) -> list[str]:
    done = f"{tally.done} done" if total is None else f"{tally.done} of {total} done"
    others = (tally.outdated, "outdated"), (tally.pruned, "pruned"), (tally.failed, "failed")
    return [done, *(f"{number} {state}" for number, state in others if number)]


def _groups(status: Status, running: list[Running]) -> list[tuple[DeviceLine, list[Running]]]:
    several = len({node for node, _ in status.gpus} | {run.node for run in running}) > 1

    def name(node: str, device: str) -> str:
        return f"{one_line(node)} {device}" if several else device

    groups = []
    for node, gpu in status.gpus:
        fill = None if gpu.lost or not gpu.total else min(gpu.used / gpu.total, 1)
        runs = [run for run in running if run.node == node and gpu.uuid in run.gpus]
        groups.append((DeviceLine(name(node, f"GPU {gpu.index}"), fill, _use(gpu), []), runs))
    for node in sorted({run.node for run in running if not run.gpus}):
        runs = [run for run in running if run.node == node and not run.gpus]
        groups.append((DeviceLine(name(node, "CPU"), None, "", []), runs))
    return groups


def _use(gpu: GpuReading) -> str:
    busy = "" if gpu.utilization is None else f", {gpu.utilization:.0%} busy"
    return "lost" if gpu.lost else f"{gpu.used / GIB:.1f} of {gpu.total / GIB:.1f} GiB{busy}"


def _rows_each(wanted: list[int], room: int) -> int:
    """Return the most trials that each device can list, so that all of them fit in `room` rows."""
    each = min(max(wanted, default=0), max(room, 0))
    while each and sum(min(number, each) for number in wanted) > room:
        each -= 1
    return each
