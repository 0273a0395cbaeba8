"""Finding metrics in a program's output, a line at a time."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Mapping
from typing import Any

from isolate._text import printable

_LONGEST_LINE = 1 << 16  # characters; more are read as several lines, cut at a space
_LINE_END = re.compile(r"[\n\r\x08]+")  # a progress bar goes back with one of the last two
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
    """Reads one stream, in pieces that may end anywhere."""

    def __init__(self, patterns: Mapping[str, re.Pattern[str]]) -> None:
        self._patterns = patterns
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._begun = ""

    def feed(self, data: bytes) -> Iterator[dict[str, Any]]:
        """Yield the metrics of each line that has some. Empty data ends the stream."""
        if not self._patterns:
            return
        *lines, rest = _LINE_END.split(self._begun + self._decoder.decode(data, final=not data))
        if not data or len(rest) > _LONGEST_LINE:
            # What is kept may hold a name whose value is still to come.
            cut = rest.rfind(" ") if data else len(rest)
            lines.append(rest[:cut])
            rest = rest[-1024:] if data else ""
        self._begun = rest
        for line in map(printable, filter(None, lines)):
            found = {
                name: _value(match)
                for name, pattern in self._patterns.items()
                for match in pattern.finditer(line + "\n")
                if match[0]
            }
            if found:
                yield found


def _value(match: re.Match[str]) -> int | float | str:
    group = next((at for at, text in enumerate(match.groups(), 1) if text is not None), 0)
    text = match[group].strip()
    if (exponent := _EXPONENT.match(match.string, match.end(group))) and _NUMBER.fullmatch(
        text + exponent[0]
    ):
        text += exponent[0]  # `[0-9.]+` would make 1 of 1e-05
    for number in (text, text.removesuffix(".")):  # `[0-9.]+` also takes the end of a sentence
        if _NUMBER.fullmatch(number):
            return int(number) if number.lstrip("+-").isdigit() and len(number) < 100 else float(number)
    return text
