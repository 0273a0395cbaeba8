"""In the caller: noticing a metric that is text in one place and a number in another."""

from __future__ import annotations

import re
from collections.abc import Iterator

from isolate._results.reports import unpack
from isolate._results.results import Trial
from isolate._text import brief

_PUNCTUATED = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?[,;)\]}]")


class MetricKinds:
    def __init__(self) -> None:
        self.names: set[str] = set()  # of the metrics that are still watched
        self._numeric: set[str] = set()
        self._texts: dict[str, str] = {}  # the first trial that ended with one, in words

    def warnings_after(self, trial: Trial) -> Iterator[str]:
        for name in sorted(self.names & trial.metrics.keys()) if trial.ok else ():
            matches = [last := trial.metrics[name]]
            if isinstance(last, str):
                self._texts.setdefault(name, f"the text {brief(last)} in trial {trial.index}")
                matches = [report.metrics.get(name) for report in unpack(trial._reports)]
            if any(isinstance(match, (int, float)) for match in matches):
                self._numeric.add(name)
            if isinstance(last, str) and _PUNCTUATED.fullmatch(last):
                self.names.remove(name)
                yield (
                    f"The metric {name!r} is the text {brief(last)}, and no number. Fix: leave the {last[-1]!r} out of "
                    "its group, as ([^\\s,\\]]+) does in a progress bar."
                )
            elif name in self._numeric and name in self._texts:
                self.names.remove(name)
                yield (
                    f"The metric {name!r} is {self._texts[name]}, where other matches are numbers. "
                    "Fix: make its pattern match only the lines and the characters that are meant."
                )
