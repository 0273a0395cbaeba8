"""Finding metrics in a program's output, a line at a time."""

from __future__ import annotations

import codecs
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from isolate._text import printable

# A longer line is read in windows that overlap by half, since a pattern's time may grow faster than its text.
_WINDOW = 1 << 16  # characters
_MARGIN = 1024  # at a window's ends, where a match may have been cut short
_LINE_END = re.compile(r"[\n\r\x08]+")  # a progress bar goes back with one of the last two
_REPEAT = r"(\.|\\[dDsSwW]|\[\^?\]?(?:\\.|[^]\\])*\])[*+]\??"
_LEADING_REPEAT = re.compile(
    rf"(?:\(\?[aisu]+\))?(?P<from>)(?:{_REPEAT}|\((?:\?P<\w+>|\?:)?{_REPEAT}\)(?![*+?{{]))"
)
_REFERENCE = re.compile(r"\\\d|\(\?P=|\(\?\(")
_EXPONENT = re.compile(r"[eE][-+]\d+")
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE | re.ASCII)


def checked(metrics: Any) -> dict[str, re.Pattern[str]]:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must map names to regular expressions; got {type(metrics).__name__}")
    patterns = {}
    for name, pattern in metrics.items():
        if not isinstance(name, str) or not isinstance(getattr(pattern, "pattern", pattern), str):
            raise TypeError(f"metrics must map names to regular expressions; got {name!r}: {pattern!r}")
        try:
            patterns[name] = re.compile(pattern)
        except re.error as error:
            raise ValueError(f"the metric {name!r} is not a regular expression: {error}") from None
    return patterns


class Matcher:
    """Reads both streams, in the order in which they were written.

    A line counts from when its value was printed, not from when it ends. A progress bar's ends only when the
    bar is closed, which may be long after the final score has come on the other stream.
    """

    def __init__(self, patterns: Mapping[str, re.Pattern[str]]) -> None:
        self._streams = {stream: _Stream(patterns) for stream in (1, 2)}
        self._pieces = 0
        self._latest: dict[str, int] = {}  # the piece that had each metric's last value

    def feed(self, stream: int, data: bytes) -> Iterator[dict[str, Any]]:
        """Yield the metrics of each line that has some. Empty data ends the stream."""
        self._pieces += 1
        for piece, found in self._streams[stream].feed(data, self._pieces):
            if news := {name: value for name, value in found.items() if piece >= self._latest.get(name, 0)}:
                self._latest |= dict.fromkeys(news, piece)
                yield news


class _Stream:
    """Reads one stream, in pieces that may end anywhere."""

    def __init__(self, patterns: Mapping[str, re.Pattern[str]]) -> None:
        self._patterns = {name: (pattern, _guarded(pattern)) for name, pattern in patterns.items()}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._begun = ""  # of the current line
        self._judged = 0  # characters of that, which an earlier window has had
        self._found: dict[str, Any] = {}  # in those windows
        self._piece = 0  # the last that added to the line

    def feed(self, data: bytes, piece: int) -> Iterator[tuple[int, dict[str, Any]]]:
        if not self._patterns:
            return
        text = self._decoder.decode(data, final=not data)
        *lines, rest = _LINE_END.split(text if data else text + "\n")
        for line in lines:
            self._add(line, piece)
            if self._begun:
                self._match(printable(self._begun) + "\n", until=math.inf)
            found, self._found, self._begun, self._judged = self._found, {}, "", 0
            if found:
                yield self._piece, found
        self._add(rest, piece)

    def _add(self, text: str, piece: int) -> None:
        if text:
            self._piece = piece
        for at in range(0, len(text), _WINDOW // 2):
            self._begun += text[at : at + _WINDOW // 2]
            if len(self._begun) > _WINDOW:
                window = printable(self._begun)
                self._match(window, until=len(window) - _MARGIN)
                self._begun = window[-_WINDOW // 2 :]
                self._judged = max(len(self._begun) - _MARGIN, 0)

    def _match(self, text: str, until: float) -> None:
        for name, (pattern, guarded) in self._patterns.items():
            at = min(self._judged, _MARGIN)  # so that ^ does not match where a window begins
            while at < len(text) and (match := pattern.match(text, at) or guarded.search(text, at)):
                if match[0] and self._judged < match.end(_group(match)) <= until:
                    self._found[name] = _value(match)
                at = max(match.end(), match.start() + 1)


def _guarded(pattern: re.Pattern[str]) -> re.Pattern[str]:
    """Have a pattern that begins with a repeat, such as `.*`, tried only where a run of its characters begins.

    If it fails there it fails further in too, and trying each place would take the square of the run's length.
    """
    if not (start := _LEADING_REPEAT.match(pattern.pattern)) or _REFERENCE.search(pattern.pattern):
        return pattern
    at, repeated = start.start("from"), start[2] or start[3]
    return re.compile(f"{pattern.pattern[:at]}(?<!{repeated}){pattern.pattern[at:]}", pattern.flags)


def _group(match: re.Match[str]) -> int:
    return next((at for at, text in enumerate(match.groups(), 1) if text is not None), 0)


def _value(match: re.Match[str]) -> int | float | str:
    group = _group(match)
    text = match[group].strip()
    if (exponent := _EXPONENT.match(match.string, match.end(group))) and _NUMBER.fullmatch(
        text + exponent[0]
    ):
        text += exponent[0]  # `[0-9.]+` would make 1 of 1e-05
    for number in (text, text.removesuffix(".")):  # `[0-9.]+` also takes the end of a sentence
        if _NUMBER.fullmatch(number):
            return int(number) if number.lstrip("+-").isdigit() and len(number) < 100 else float(number)
    return text
