"""A command's result under other metrics, from the output in its log."""

from __future__ import annotations

import json
import pickle
import re
from collections.abc import Mapping
from typing import Any

from isolate._engine.events import Outcome
from isolate._results.reports import ReportLog, pack, unpack
from isolate._store.logs import attempts_in

from .metrics import Matcher


def reread(outcome: Outcome, log: str, old: str, new: str) -> Outcome | None:
    """`old` and `new` are the patterns, as they are recorded. Returns None if the log is not all there."""
    try:
        with open(log, "rb") as file:
            outputs = attempts_in(file.read())
    except OSError:
        return None
    last, old_patterns, new_patterns = len(outcome.history), _patterns(old), _patterns(new)
    value = (outcome.metrics or {}) if outcome.pruned else pickle.loads(outcome.values[0])
    if last not in outputs:
        return None
    # The log must give the recorded value once more. It would not if other ranks had printed such lines.
    matched = _merged(_matches(outputs[last], old_patterns))
    if repr(matched) != repr({name: value.get(name) for name in matched}):
        return None
    reports, latest = ReportLog(), {}
    own = [report for report in unpack(outcome.reports) if not report.metrics.keys() <= old_patterns.keys()]
    for number, attempt in enumerate(outcome.history, 1):
        matches = _matches(outputs.get(number, b""), new_patterns)
        # A log has no times, so its lines are spread evenly over the attempt.
        times = (attempt.began + attempt.seconds * (at + 1) / len(matches) for at in range(len(matches)))
        found = [
            *zip(times, matches, strict=True),
            *((r.time, r.metrics) for r in own if r.attempt == number),
        ]
        for time, metrics in sorted(found, key=lambda each: each[0]):
            reports.add(number, time, metrics)
        latest = _merged(matches)
    value = {name: item for name, item in value.items() if name not in matched} | latest
    return outcome._replace(
        values=[pickle.dumps(None if outcome.pruned else value, 5)],
        metrics=value,
        reports=pack(reports.lines.values()),
    )


def _patterns(recorded: str) -> dict[str, re.Pattern[str]]:
    return {name: re.compile(*pattern) for name, pattern in json.loads(recorded).items()}


def _matches(output: bytes, patterns: Mapping[str, re.Pattern[str]]) -> list[dict[str, Any]]:
    matcher = Matcher(patterns)
    return [*matcher.feed(1, output), *matcher.feed(1, b"")]


def _merged(matches: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: value for metrics in matches for name, value in metrics.items()}
