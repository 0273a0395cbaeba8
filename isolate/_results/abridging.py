"""Which rows and which characters a table keeps, when it has no room for all."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from isolate._goal import VALUE, Goal

from .ranking import is_complete, pruned_ranking, shown_ranking
from .table_row import TableRow

MOST_ROWS = 30
_BEST = 10
_EXTREMES = 3  # at each end, where no goal says which is better
_MOST_FAILURES = 50
_FEW_CANCELLED = 3
_GAP = "..."


def best_first(rows: Sequence[TableRow], goal: Goal | None) -> list[TableRow]:
    """Return those with a place, then the others that succeeded, and the pruned, failed and cancelled ones."""
    order = [*shown_ranking(rows, goal), *filter(is_complete, rows)]
    order += pruned_ranking(rows, goal) if goal else [row for row in rows if row.pruned]
    order += [row for row in rows if row.state == "failed"]
    return list(dict.fromkeys([*order, *rows]))


def abridged(rows: Sequence[TableRow], goal: Goal | None) -> list[TableRow]:
    """Return a short table whole. Of a long one, return the best rows, the failures, and others as they fit."""
    if len(rows) <= MOST_ROWS:
        return list(rows)
    if goal:
        kept = shown_ranking(rows, goal)[:_BEST]
    else:
        by_value = shown_ranking(rows, Goal(VALUE, "min"))
        kept = by_value[:_EXTREMES] + by_value[-_EXTREMES:]
    kept += _failures(rows)
    order = best_first(rows, goal)
    succeeded = [row for row in order if row.ok]
    cancelled = [row for row in rows if row.state == "cancelled"]
    chosen = set(kept)
    for row in succeeded if goal else _from_both_ends(succeeded):
        if len(chosen) >= MOST_ROWS:
            break
        chosen.add(row)
    chosen.update(cancelled[:_FEW_CANCELLED])
    return [row for row in (order if goal else rows) if row in chosen]


def _failures(rows: Sequence[TableRow]) -> list[TableRow]:
    """One of each kind and place comes first, so that a common failure cannot hide a rare one."""
    failed = [(row, row.error) for row in rows if row.error and row.state == "failed"]
    by_place = {(error.kind, error.place): row for row, error in reversed(failed)}
    by_text = {error.summary: row for row, error in reversed(failed)}
    order = [*reversed(by_place.values()), *reversed(by_text.values()), *(row for row, _ in failed)]
    return list(dict.fromkeys(order))[:_MOST_FAILURES]


def _from_both_ends(rows: list[TableRow]) -> Iterable[TableRow]:
    return (row for pair in zip(rows, reversed(rows), strict=True) for row in pair)


def told_apart(texts: Sequence[str], width: int) -> list[str]:
    """Cut each to `width` characters, so that those which differ still do."""
    short = {text: _without_middle(text, width) for text in texts}
    alike: dict[str, list[str]] = {}
    for text, cut in short.items():
        alike.setdefault(cut, []).append(text)
    for group in alike.values():
        if len(group) > 1:
            short.update(zip(group, _where_they_differ(group, width), strict=True))
    return [short[text] for text in texts]


def _without_middle(text: str, width: int) -> str:
    if len(text) <= width:
        return text
    head = (width - len(_GAP)) // 3
    return text[:head] + _GAP + text[len(text) - (width - len(_GAP) - head) :]


def _where_they_differ(texts: list[str], width: int) -> list[str]:
    """Leave out the start and the end that they share, but for a little of each."""
    context = width // 6
    start = max(_shared_start(texts) - context, 0)
    end = max(_shared_start([text[start:][::-1] for text in texts]) - context, 0)
    before, after = _GAP * bool(start), _GAP * bool(end)
    room = max(width - len(before) - len(after), len(_GAP) + 1)
    return [before + _without_middle(text[start : len(text) - end], room) + after for text in texts]


def _shared_start(texts: list[str]) -> int:
    columns = zip(*texts, strict=False)
    return len(list(itertools.takewhile(lambda letters: len(set(letters)) == 1, columns)))
