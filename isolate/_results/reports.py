"""A trial's calls of `report`: thinned evenly past a limit, and kept as text, which takes a fifth of the room."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from isolate._text import MIB, brief

MOST_REPORTS = 10_000
MOST_BYTES = 8 * MIB
_MOST_SERIES = 100  # a name may hold the step, so that no two reports are alike


class Report(NamedTuple):
    number: int  # among all of the trial's, dropped ones too
    turn: int  # among those with the same names
    attempt: int
    time: float
    metrics: dict[str, Any]


class _Kept(NamedTuple):
    turn: int
    number: int


@dataclass
class _Series:
    """The reports with one set of names. Thinning them all as one could drop every validation score."""

    turns: int = 0
    stride: int = 1
    kept: list[_Kept] = field(default_factory=list)
    size: int = 0


class ReportLog:
    """`lines` holds each kept report as JSON, by its number."""

    def __init__(self, packed: bytes = b"") -> None:
        """Go on from the reports of an earlier call."""
        self.lines: dict[int, str] = {}
        self.count = 0
        self._series: dict[frozenset[str], _Series] = {}
        self._size = 0
        for report in unpack(packed):
            self._keep(self._series_of(report.metrics), report)
        for series in self._series.values():
            if len(series.kept) > 2:
                series.stride = series.kept[1].turn - series.kept[0].turn

    def add(self, attempt: int, time: float, metrics: dict[str, Any]) -> None:
        series = self._series_of(metrics)
        if series.kept and series.kept[-1].turn % series.stride:  # it was kept only for being the last
            self._drop(series, series.kept.pop().number)
        self._keep(series, Report(self.count, series.turns, attempt, time, metrics))
        while len(self.lines) > MOST_REPORTS or self._size > MOST_BYTES:
            by_size = self._size > MOST_BYTES
            long = [each for each in self._series.values() if len(each.kept) > 2]
            if not long:
                break
            self._halve(max(long, key=lambda each: each.size if by_size else len(each.kept)))

    def before(self, number: int) -> ReportLog:
        """Return it as it was when that was the next number. The numbers in between are not used again."""
        log = ReportLog(pack(line for each, line in self.lines.items() if each < number))
        log.count = self.count
        return log

    def _series_of(self, metrics: dict[str, Any]) -> _Series:
        names = frozenset(metrics)
        if names not in self._series and len(self._series) >= _MOST_SERIES:
            names = frozenset()
        if names not in self._series:
            self._series[names] = _Series()
        return self._series[names]

    def _keep(self, series: _Series, report: Report) -> None:
        try:
            line = json.dumps(report)
        except ValueError:  # an integer of thousands of digits
            line = json.dumps(report._replace(metrics={k: brief(v) for k, v in report.metrics.items()}))
        self.lines[report.number] = line
        self.count, series.turns = report.number + 1, report.turn + 1
        series.kept.append(_Kept(report.turn, report.number))
        series.size += len(line)
        self._size += len(line)

    def _halve(self, series: _Series) -> None:
        series.stride *= 2
        *earlier, last = series.kept
        series.kept = [*(each for each in earlier if not each.turn % series.stride), last]
        for turn, number in earlier:
            if turn % series.stride:
                self._drop(series, number)

    def _drop(self, series: _Series, number: int) -> None:
        size = len(self.lines.pop(number))
        series.size -= size
        self._size -= size


def pack(lines: Iterable[str]) -> bytes:
    text = "\n".join(lines)
    return zlib.compress(text.encode(), 1) if text else b""


def lines_of(packed: bytes) -> list[str]:
    return zlib.decompress(packed).decode().split("\n") if packed else []


def numbered(packed: bytes) -> dict[int, str]:
    return {int(line[1 : line.index(",")]): line for line in lines_of(packed)}


def unpack(packed: bytes) -> list[Report]:
    return [Report(*fields) for fields in json.loads(f"[{','.join(lines_of(packed))}]")]


def as_dicts(reports: list[Report]) -> list[dict[str, Any]]:
    """Add `attempt` and `time` to the metrics. They make way for metrics of those names."""
    taken = {name for report in reports for name in report.metrics}
    attempt, time = (f"isolate_{name}" if name in taken else name for name in ("attempt", "time"))
    return [{**report.metrics, attempt: report.attempt, time: report.time} for report in reports]
