"""A remark beside a point, as a points file may have in a column that the command does not use."""

from __future__ import annotations

from typing import Any


class Note(str):
    """It is shown and recorded with the parameters, but reaches no trial, and decides no seed and no folder."""


def without_notes(point: Any) -> Any:
    if type(point) is not dict or Note not in map(type, point.values()):
        return point
    return {name: value for name, value in point.items() if type(value) is not Note}
