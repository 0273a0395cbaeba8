"""Columns of text, side by side."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from isolate._text import one_line, shorten

_GAP = "  "
_NARROWEST = 12  # that a column is cut to


class Column(NamedTuple):
    name: str
    cells: list[str]


def table_lines(columns: Iterable[Column], room: int = sys.maxsize) -> Iterator[str]:
    """Leave out the empty columns, and cut the widest until a line fits in `room` characters."""
    filled = [[one_line(column.name), *column.cells] for column in columns if any(column.cells)]
    widths = [max(map(len, cells)) for cells in filled]
    while sum(widths) + len(_GAP) * (len(widths) - 1) > room and max(widths) > _NARROWEST:
        widths[widths.index(max(widths))] -= 1
    for line in zip(*filled, strict=True):
        cells = (shorten(cell, width).ljust(width) for cell, width in zip(line, widths, strict=True))
        yield _GAP.join(cells).rstrip()
