"""Sizes, durations and users' values as short, harmless text."""

from __future__ import annotations

import itertools
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

MIB = 1 << 20
GIB = 1 << 30

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~])?")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_BREAKS = re.compile(r"[\n\t\u2028\u2029]\s*")

_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = 60
_repr.maxlevel = 3
_repr.maxdict = 6


def size(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{max(count, 0) / MIB:.0f} MiB"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def listing(names: Iterable[Any]) -> str:
    return shorten(one_line(", ".join(map(repr, names))), 300)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def brief(value: Any) -> str:
    """Return one short line for any value, without printing a whole array or model."""
    try:
        shape = getattr(value, "shape", None)
        if isinstance(shape, tuple) and shape:
            return f"<{type(value).__name__} {'x'.join(str(n) for n in shape)}>"
        if shape == () and type(value).__module__ == "numpy":
            value = value.item()
        if isinstance(value, float):
            return f"{value:.6g}"
        return shorten(one_line(_repr.repr(value[:100] if type(value) is bytes else value)), 200)
    except Exception:  # showing a value must never be what ends a sweep
        return f"<{type(value).__name__}>"


def keywords(params: Any, width: int = 200) -> str:
    if not isinstance(params, Mapping):
        return shorten(brief(params), width)
    first = itertools.islice(params.items(), width // 4 + 1)  # more cannot fit
    return shorten(one_line(", ".join(f"{key}={brief(value)}" for key, value in first)), width)


def one_line(text: str) -> str:
    return _BREAKS.sub(" ", printable(text))


def printable(text: str) -> str:
    """Keep what a terminal would end up showing: each line's last redraw, and no escape codes."""
    if not _CONTROLS.search(text):
        return text
    text = _ESCAPES.sub("", text)
    if "\r" in text:
        text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return _CONTROLS.sub("", text)


def escaped(text: str) -> str:
    """Spell out what a terminal would obey, where leaving it out would name another file or another argument."""

    def spelt(match: re.Match[str]) -> str:
        errors = "surrogateescape" if "\udc80" <= match[0] <= "\udcff" else "surrogatepass"
        return "".join(f"\\x{byte:02x}" for byte in match[0].encode(errors=errors))

    return _CONTROLS.sub(spelt, text).replace("\n", "\\n")


def indent(text: str) -> str:
    return "\n".join("    " + line for line in text.rstrip().splitlines())


def suggestion(word: str, choices: Iterable[str]) -> str:
    from difflib import get_close_matches

    nearest = get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


class Once:
    """Keeps a notice or a warning from being given twice."""

    def __init__(self) -> None:
        self._topics: set[object] = set()

    def is_new(self, topic: object) -> bool:
        """Return True the first time that it is asked about a topic."""
        is_new = topic not in self._topics
        self._topics.add(topic)
        return is_new
