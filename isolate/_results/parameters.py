"""The parameters of many trials as columns: which of them vary, and which trials share a setting."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
import statistics
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from isolate._goal import Mode, as_number
from isolate._notes import without_notes
from isolate._text import brief, listing, suggestion

from .ranking import Key, is_complete, score_of, why_none_has
from .table_row import OUTDATED, TableRow

MISSING = object()  # in the column of a parameter that a trial does not have
# Not "007", which is a name.
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)


def spread(name: str, value: Any) -> Mapping[Any, Any]:
    """A dict with names for keys is a record. Any other, such as counts by class, is one value."""
    is_record = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    return value if is_record else {name: value}


def columns_of(points: Iterable[Any]) -> dict[str, list[Any]]:
    records = [spread("param", point) for point in points]
    names = dict.fromkeys(itertools.chain.from_iterable(records))
    return {name: [record.get(name, MISSING) for record in records] for name in names}


def varying(columns: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    return {name: cells for name, cells in columns.items() if len(set(map(identity, cells))) > 1}


def identity(value: Any) -> Hashable:
    """Return what is equal for two values of one setting."""
    if isinstance(value, (list, tuple)):
        return tuple(map(identity, value))
    if isinstance(value, Mapping):
        return frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, bool) or (isinstance(value, float) and math.isnan(value)):
        return bool, repr(value)  # True is not 1, and NaN is NaN
    if hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) <= 1000:
        return identity(value.tolist())
    if isinstance(value, set):
        return frozenset(value)
    if type(value).__hash__ is None and hasattr(value, "__dict__") and not hasattr(value, "shape"):
        return type(value).__qualname__, identity(vars(value))  # a dataclass or a namespace
    with contextlib.suppress(TypeError):
        return hash(value), value
    return id(value)


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def with_numbers(cells: list[Any]) -> list[Any]:
    """A command's parameters are text. Return a column of them as numbers, if all are and none is lost by it."""
    texts = {cell for cell in cells if isinstance(cell, str)}
    if not texts or not all(map(is_number, texts)):
        return cells
    numbers = {text: int(text) if text.lstrip("+-").isdigit() else float(text) for text in texts}
    decimals = [number for text, number in numbers.items() if "." in text and "e" not in text.lower()]
    if len(set(decimals)) < len(decimals):  # versions 3.1 and 3.10
        return cells
    return [numbers[cell] if isinstance(cell, str) else cell for cell in cells]


class Mean(NamedTuple):
    setting: dict[str, Any]
    mean: float
    std: float
    trials: int  # that count; a pruned or failed one does not
    has_pruned: bool  # then only its lucky trials count


def means(rows: Sequence[TableRow], over: Sequence[str], key: Key, mode: Mode | None) -> list[Mean]:
    """Return one for each setting of the parameters that are not in `over`; with a `mode`, the best first."""
    columns = columns_of(without_notes(row.params) for row in rows)
    for name in over:
        if name not in columns:
            hint = suggestion(str(name), columns)
            raise KeyError(f"no trial has a parameter {name!r}. They have {listing(columns)}.{hint}")
    others = {name: cells for name, cells in columns.items() if name not in over}
    others = varying(others) or others
    if any(row.outdated for row in rows):  # a mean must not mix results from before and after a change
        others[f"isolate_{OUTDATED}" if OUTDATED in others else OUTDATED] = [row.outdated for row in rows]
    groups: dict[Hashable, list[int]] = {}
    for position in range(len(rows)):
        groups.setdefault(identity([cells[position] for cells in others.values()]), []).append(position)
    found = [
        _mean({name: cells[group[0]] for name, cells in others.items()}, [rows[at] for at in group], key)
        for group in groups.values()
    ]
    if not any(each.trials for each in found):
        raise why_none_has(rows, key)
    if mode:
        sign = 1 if mode == "min" else -1
        found.sort(key=lambda each: (math.isnan(each.mean), each.has_pruned, sign * each.mean))
    return found


def _mean(setting: dict[str, Any], rows: list[TableRow], key: Key) -> Mean:
    """One NaN makes the mean NaN. Without it, a setting that diverges on some seeds would look good."""
    scores = []
    for row in filter(is_complete, rows):
        if (score := score_of(row, key)) is not None:
            if (number := as_number(score)) is None:
                raise TypeError(f"key= gives {brief(score)} for trial {row.index}, which is not a number.")
            scores.append(number)
    mean = sum(scores) / len(scores) if scores else math.nan
    std = statistics.stdev(scores) if len(scores) > 1 and math.isfinite(mean) else math.nan
    return Mean(setting, mean, std, len(scores), any(row.pruned for row in rows))
