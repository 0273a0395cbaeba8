"""Columns of text, side by side."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from isolate._results.abridging import told_apart
from isolate._text import one_line

_GAP = "  "
_NARROW = 56  # that a column is cut to before another is left out
_NARROWEST = 12  # which any number fits in


class Column(NamedTuple):
    name: str
    cells: list[str]
    need: int = 2  # where there is no room, those with the least are left out first, from the right


def room_on_screen() -> int:
    """A file or a pipe gets whole lines, unless COLUMNS says otherwise."""
    return (
        shutil.get_terminal_size().columns if sys.stdout.isatty() or "COLUMNS" in os.environ else sys.maxsize
    )


def table_lines(columns: Iterable[Column], room: int = sys.maxsize) -> Iterator[str]:
    """Leave out the empty columns, and fit the others into `room` characters."""
    shown = [column._replace(name=one_line(column.name)) for column in columns if any(column.cells)]
    left_out = []
    while shown:
        least = min(reversed(shown), key=lambda column: column.need)
        widths = _widths(shown, room, _NARROW if least.need == 0 else _NARROWEST)
        if _length(widths) <= room or len(shown) == 1:
            break
        shown = [column for column in shown if column is not least]
        left_out.append(least.name)
    texts = [
        [cell.ljust(width) for cell in (*told_apart([column.name], width), *told_apart(column.cells, width))]
        for column, width in zip(shown, widths if shown else (), strict=True)
    ]
    yield from (_GAP.join(line).rstrip() for line in zip(*texts, strict=True))
    if left_out:
        yield told_apart([f"(No room for: {', '.join(reversed(left_out))})"], max(room, _NARROWEST))[0]


def _widths(columns: list[Column], room: int, narrowest: int) -> list[int]:
    """Cut the widest until they fit."""
    widths = [max(map(len, (column.name, *column.cells))) for column in columns]
    while _length(widths) > room and max(widths) > narrowest:
        widths[widths.index(max(widths))] -= 1
    return widths


def _length(widths: list[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def show(lines: Iterable[str], before: str = "", after: str = "") -> None:
    """Print them as text, whatever they hold and whatever the terminal's encoding."""
    text = before + "\n".join(one_line(line).rstrip() for line in lines) + after
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "replace").decode(encoding), flush=True)
