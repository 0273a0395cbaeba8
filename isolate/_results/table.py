"""Trials as a notebook's table."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

from isolate._goal import Goal
from isolate._text import keywords, one_line, printable, shorten, size

from .abridging import abridged, told_apart
from .columns import Columns, shared_by, user_columns
from .ranking import shown_ranking, shown_score
from .table_row import TableRow, row_of
from .wording import best_of, cell_text, left_out

if TYPE_CHECKING:
    from .results import Trial

NO_MATH = "tex2jax_ignore mathjax_ignore"  # or Jupyter typesets whatever lies between two dollar signs
_MOST_COLUMNS = 20
_WIDEST = 40
_RED = "color:#e5534b"  # readable on white and on black
_TextColumns = list[tuple[str, list[str]]]


def html(trials: Sequence[Trial], caption: str, goal: Goal | None) -> str:
    every_row = [row_of(trial) for trial in trials]
    rows = abridged(every_row, goal)
    best = next(iter(shown_ranking(rows, goal)), None)
    facts = {
        "state": [", ".join(["best"] * (row is best) + row.marks) for row in rows],
        "time": [row.time_cell for row in rows],
        "GPU": [row.gpu_cell for row in rows],
        "memory": [size(row.peak_memory) if row.peak_memory else "" for row in rows],
        "attempts": [row.attempts_cell for row in rows],
    }
    if len({row.node for row in every_row if row.node}) > 1:
        facts["node"] = [row.node or "" for row in rows]
    facts = {name: cells for name, cells in facts.items() if any(cells)}
    shared = shared_by(row.params for row in every_row)
    params, outcomes, settings = user_columns(rows, shared, taken=[*facts, "error"])
    if goal and goal.name in outcomes:
        outcomes = {goal.name: outcomes[goal.name]} | outcomes
    columns = _fitted(params, _MOST_COLUMNS - min(len(outcomes), _MOST_COLUMNS // 2))
    columns += _fitted(outcomes, max(_MOST_COLUMNS - len(params), _MOST_COLUMNS // 2))
    sentences = [caption]
    if goal and best:
        sentences.append(f"Best: {best_of(best.index, goal, shown_score(best, goal.name))}")
    if len(rows) < len(every_row):
        sentences.append(f"Not shown: {left_out(every_row, rows)}; to_pandas() has all")
    if settings:
        same = keywords({name: cells[0] for name, cells in settings.items()}, 2000)
        sentences.append(f"The same in each: {same}")
    gaps = set() if goal else _after_gaps(every_row, rows)
    table = _html_table(rows, [*columns, *facts.items()], best, gaps)
    return f'<div class="{NO_MATH}">{table}<p>{escape(". ".join(sentences))}</p></div>'


def _after_gaps(every_row: list[TableRow], rows: list[TableRow]) -> set[TableRow]:
    shown = set(rows)
    return {row for before, row in itertools.pairwise(every_row) if row in shown and before not in shown}


def _html_table(
    rows: list[TableRow], columns: _TextColumns, best: TableRow | None, gaps: set[TableRow]
) -> str:
    """A row of dots comes before each of `gaps`."""
    has_errors = any(row.error for row in rows)
    names = told_apart([one_line(name) for name in ("trial", *(name for name, _ in columns))], 40)
    head = [f"<th>{escape(name)}</th>" for name in names]
    if has_errors:
        head.append('<th style="text-align:left">error</th>')
    lines = []
    for at, row in enumerate(rows):
        if row in gaps:
            lines.append(f"<tr>{'<td>...</td>' * len(head)}</tr>")
        cells = "".join(f'<td style="white-space:nowrap">{escape(column[at])}</td>' for _, column in columns)
        if has_errors:
            cells += _error_cell(row)
        look = ' style="font-weight:bold"' * (row is best) + ' style="font-style:italic"' * row.pruned
        lines.append(f"<tr{look}><th>{row.index}</th>{cells}</tr>")
    body = "".join(lines)
    return f'<table class="dataframe"><thead><tr>{"".join(head)}</tr></thead><tbody>{body}</tbody></table>'


def _fitted(columns: Columns, most: int) -> _TextColumns:
    named = list(columns.items())
    rest = [("...", ["..."] * len(cells)) for _, cells in named[most : most + 1]]
    return [(name, told_apart(list(map(cell_text, cells)), _WIDEST)) for name, cells in named[:most]] + rest


def _error_cell(row: TableRow) -> str:
    """One line and the place, which open to the whole text. Only the line is red: the rest follows the theme."""
    style = "text-align:left;min-width:16em"
    if (error := row.error) is None:
        return "<td></td>"
    line = escape(shown := shorten(one_line(error.summary), 120))
    if row.state == "cancelled":
        return f'<td style="{style}">{line}</td>'
    if error.text == shown:
        return f'<td style="{style};{_RED}">{line}</td>'
    place = f"<br>{escape(error.place)}" if error.place else ""
    summary = f'<summary style="cursor:pointer"><span style="{_RED}">{line}</span>{place}</summary>'
    whole = f'<pre style="white-space:pre-wrap;margin:0.5em 0">{escape(printable(error.text))}</pre>'
    return f'<td style="{style}"><details>{summary}{whole}</details></td>'
