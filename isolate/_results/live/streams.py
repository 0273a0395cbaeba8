"""The output of the running trials, as whole, harmless lines."""

from __future__ import annotations

import time
from typing import NamedTuple

from isolate._results.lines import Lines

_AT_REST = 2.0  # seconds of silence, after which no bar is about to move the cursor back up


class Said(NamedTuple):
    trial: int
    rank: int
    stream: int
    text: str


class Streams:
    def __init__(self) -> None:
        self._lines: dict[int, dict[tuple[int, int], Lines]] = {}  # by trial, then by rank and stream
        self._fed_at: dict[tuple[int, int, int], float] = {}

    def feed(self, trial: int, rank: int, stream: int, data: bytes) -> list[Said]:
        streams = self._lines.setdefault(trial, {})
        if (rank, stream) not in streams:
            streams[rank, stream] = Lines()
        self._fed_at[trial, rank, stream] = time.monotonic()
        said = _said(trial, rank, stream, streams[rank, stream].feed(data))
        return said and self.completed(trial, rank, but=stream) + said

    def completed(self, trial: int, rank: int, but: int | None = None) -> list[Said]:
        """Return the rank's full bars that were held back."""
        streams = self._lines.get(trial, {})
        keys = [key for key in streams if key[0] == rank and key[1] != but]
        return [said for key in keys for said in _said(trial, *key, streams[key].completed())]

    def at_rest(self) -> list[Said]:
        """Return the lines that were held back, of the streams that have fallen silent."""
        found, since = [], time.monotonic() - _AT_REST
        for trial, rank, stream in [key for key, at in self._fed_at.items() if at < since]:
            del self._fed_at[trial, rank, stream]
            found += _said(trial, rank, stream, self._lines[trial][rank, stream].rest())
        return found

    def end(self, trial: int) -> list[Said]:
        found = []
        for (rank, stream), lines in self._lines.pop(trial, {}).items():
            self._fed_at.pop((trial, rank, stream), None)
            found += _said(trial, rank, stream, lines.end())
        return found

    def bars(self, trial: int) -> list[str]:
        """Return the bars of the first rank that has any."""
        streams = self._lines.get(trial, {})
        return next(filter(None, (streams[key].bars() for key in sorted(streams))), [])


def _said(trial: int, rank: int, stream: int, text: str | None) -> list[Said]:
    return [] if text is None else [Said(trial, rank, stream, text)]
