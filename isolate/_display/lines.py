"""Turning a trial's raw output into whole, harmless lines."""

from __future__ import annotations

from .._text import printable

_LONGEST = 1 << 16


class Lines:
    """Holds the unfinished line of each stream of each running trial."""

    def __init__(self) -> None:
        self._partial: dict[int, dict[tuple[int, int], bytes]] = {}

    def feed(self, trial: int, rank: int, stream: int, data: bytes) -> str | None:
        """Return the lines that `data` completes, without the last newline."""
        partial = self._partial.setdefault(trial, {})
        whole, newline, rest = (partial.get((rank, stream), b"") + data).rpartition(b"\n")
        rest = rest[rest.rfind(b"\r", 0, -1) + 1 :] if rest.strip(b"\r") else b""  # a bar's latest redraw
        if len(rest) > _LONGEST:
            whole, newline, rest = whole + newline + rest, b"\n", b""
        partial[rank, stream] = rest
        return _text(whole) if newline else None

    def end(self, trial: int) -> list[tuple[int, int, str]]:
        """Return the rank, stream and text of the trial's unfinished lines."""
        left = ((*key, _text(data)) for key, data in self._partial.pop(trial, {}).items())
        return [line for line in left if line[2].strip()]


def _text(data: bytes) -> str:
    return printable(data.decode(errors="replace"))
