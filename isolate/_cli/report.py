"""A sweep's trials as lines of text, for `isolate run`, `isolate results` and `isolate status`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

from isolate._goal import Goal
from isolate._results.abridging import told_apart
from isolate._results.columns import shared_by, user_columns
from isolate._results.parameters import columns_of as columns_of_points
from isolate._results.parameters import spread, varying
from isolate._results.ranking import shown_ranking, shown_score
from isolate._results.table_row import TableRow
from isolate._results.wording import best_of, cell_text, few_digits
from isolate._store.logs import LOG
from isolate._store.snapshot import listed
from isolate._text import brief, count, escaped, keywords, shorten

from .text_table import Column, room_on_screen

_MOST_CAUSES = 8
_WIDEST = 100
_OURS = ("trial", "time", "GPU", "attempts", "folder", "result")


def columns_of(rows: Sequence[TableRow], every_row: Sequence[TableRow], goal: Goal | None) -> list[Column]:
    """Return the columns for some of a sweep's rows."""
    params, outcomes, _ = user_columns(rows, shared_by(row.params for row in every_row), _OURS)
    columns = [Column("trial", [str(row.index) for row in rows], need=4)]
    varies = varying(columns_of_points(row.params for row in every_row))
    is_tight = room_on_screen() < _WIDEST
    for name, cells in params.items():
        need = 2 if name.removeprefix("param_") in varies or name in varies else 0
        columns.append(text_column(name, few_digits(cells) if is_tight else cells, need))
    if goal:
        scores = [shown_score(row, goal.name) for row in rows]
        columns.append(Column(goal.name, ["" if score is None else brief(score) for score in scores], need=4))
        outcomes.pop(goal.name, None)
    columns += [text_column(name, cells, need=0 if goal else 3) for name, cells in outcomes.items()]
    results = [_result(row) for row in rows]
    return [
        *columns,
        Column("time", [row.time_cell for row in rows], need=0),
        Column("GPU", [row.gpu_cell for row in rows], need=0),
        Column("attempts", [row.attempts_cell for row in rows], need=0),
        Column("folder", [_relative(row.directory) for row in rows], need=0),
        text_column("result", results, need=0 if set(results) == {"ok"} else 3),
    ]


def text_column(name: str, cells: list[Any], need: int = 2) -> Column:
    return Column(name, told_apart(list(map(cell_text, cells)), _WIDEST), need)


def _relative(folder: str | None) -> str:
    here = os.getcwd() + os.sep
    return escaped((folder or "").removeprefix(here))


def _result(row: TableRow) -> str:
    if row.error:
        return row.error.summary
    return ", ".join(row.marks if row.pruned else ["ok", *row.marks])


def settings_lines(rows: Sequence[TableRow]) -> Iterator[str]:
    if shared := shared_by(row.params for row in rows):
        same = {name: value for name, value in rows[0].params.items() if name in shared}
        yield f"The same in each: {keywords(same, 2000)}"


def best_lines(rows: Sequence[TableRow], goal: Goal | None) -> Iterator[str]:
    if goal and (ranking := shown_ranking(rows, goal)):
        best = ranking[0]
        yield (
            f"Best: {best_of(best.index, goal, shown_score(best, goal.name))}" + ", outdated" * best.outdated
        )
        yield from [f"    with {_spelt(best.params)}"] if best.params else []
        yield from [f"    in {_relative(best.directory)}"] if best.directory else []


def _spelt(point: Any) -> str:
    """With every digit, so that it can be typed again."""
    items = spread("param", point).items()
    return ", ".join(
        f"{name}={value if isinstance(value, float) else shorten(cell_text(value), 200)}"
        for name, value in items
    )


def failure_lines(rows: Sequence[TableRow]) -> Iterator[str]:
    """List the causes. Those that differ only in their text must not crowd out one with a place of its own."""
    causes: dict[tuple[str, str], list[TableRow]] = {}
    for row in rows:
        if row.error and row.state == "failed":
            causes.setdefault((row.error.summary, row.error.place), []).append(row)
    first_by_place = {place: (summary, place) for summary, place in reversed(causes)}
    shown = list(dict.fromkeys([*reversed(first_by_place.values()), *causes]))[:_MOST_CAUSES]
    for summary, place in filter(shown.__contains__, causes):
        failed = causes[summary, place]
        yield ""
        yield f"{'Trials' if failed[1:] else 'Trial'} {listed([row.index for row in failed])} {summary}"
        if place:
            yield f"    at {place}"
        if directory := failed[0].directory:
            yield f"    see {escaped(os.path.join(directory, LOG))}"
    if len(causes) > _MOST_CAUSES:
        yield ""
        yield f"and {count(len(causes) - _MOST_CAUSES, 'other cause')}; `isolate results` lists all"
