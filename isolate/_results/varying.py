"""Telling the parameters that vary from the settings that all trials share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from isolate._text import keywords

_SHORT = 40  # characters of parameters that fit anywhere, in their own order


class Varying:
    """Learns from the points that it is shown."""

    def __init__(self) -> None:
        self._first: dict[Any, Any] = {}
        self._names: set[Any] = set()

    def note(self, points: Iterable[Any]) -> None:
        for point in points:
            for name, value in point.items() if isinstance(point, Mapping) else ():
                if name not in self._names and not is_same(self._first.setdefault(name, value), value):
                    self._names.add(name)

    def first(self, point: Any) -> Any:
        """Return the point with what varies in front, since its text will be cut short."""
        if not isinstance(point, Mapping) or len(keywords(point)) <= _SHORT:
            return point
        return dict(sorted(point.items(), key=lambda item: item[0] not in self._names))


def is_same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    try:
        return getattr(one, "shape", ()) == () and bool(one == other)
    except Exception:  # such as a list of arrays; showing a value must never be what ends a sweep
        return False
