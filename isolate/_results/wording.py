"""The cells and the phrases that tables, plots and the live view have in common."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

from isolate._goal import Goal
from isolate._text import brief, one_line

from .abridging import told_apart
from .parameters import MISSING, columns_of, varying
from .table_row import OUTDATED, TableRow, totals

_LONGEST = 1000  # characters that are read, at each end of a text
_NARROWEST = 16


def cell_text(value: Any) -> str:
    """Return a value as one line, which its column cuts short."""
    if value is MISSING:
        return ""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        return brief(value)
    if len(value) > 2 * _LONGEST:
        value = f"{value[:_LONGEST]}...{value[-_LONGEST:]}"
    return one_line(value)


def few_digits(cells: list[Any]) -> list[Any]:
    """Round sampled parameters where room is short, unless they differ only in their later digits."""
    short = {cell: float(f"{cell:.3g}") for cell in cells if isinstance(cell, float) and math.isfinite(cell)}
    if len(set(short.values())) < 0.75 * len(short):
        return cells
    return [short.get(cell, cell) if isinstance(cell, float) else cell for cell in cells]


def labels_of(points: Sequence[Any], width: int) -> list[str]:
    """Return `name=value, ...` for each, of the parameters that vary, in about `width` characters."""
    columns = columns_of(points)
    columns = varying(columns) or columns
    room = max(width // max(len(columns), 1), _NARROWEST)
    texts = {
        name: told_apart(list(map(cell_text, few_digits(cells))), room) for name, cells in columns.items()
    }
    labels = []
    for at, point in enumerate(points):
        present = [name for name in columns if columns[name][at] is not MISSING]
        is_bare = present == ["param"] and not isinstance(point, dict)
        labels.append(
            ", ".join(
                texts[name][at] if is_bare else f"{one_line(name)}={texts[name][at]}" for name in present
            )
        )
    return told_apart(labels, width + _NARROWEST)


def best_of(index: int, goal: Goal, score: float | None) -> str:
    return f"trial {index}, {one_line(goal.name)}={brief(score)}"


def left_out(every_row: Sequence[TableRow], shown: Sequence[TableRow]) -> str:
    kept = set(shown)
    counts = totals(row for row in every_row if row not in kept)
    return ", ".join(f"{number} {name}" for name, number in counts.items() if name != OUTDATED)
