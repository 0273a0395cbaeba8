"""Trials' parameters, values and metrics as named columns, for a DataFrame and for a notebook's table."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from isolate._goal import VALUE

from .parameters import MISSING, spread
from .ranking import is_complete
from .table_row import TableRow
from .varying import is_same

Columns = dict[str, list[Any]]
_FEW = 2


class UserColumns(NamedTuple):
    """The columns whose names the user chose."""

    params: Columns
    outcomes: Columns  # values and metrics
    settings: Columns  # parameters that are the same in every trial


def shared_by(points: Iterable[Any]) -> set[Any]:
    """Return the parameters that are the same in every trial, unless they are too few to be in the way."""
    records = (spread("param", point) for point in points)
    first: Mapping[Any, Any] = next(records, {})
    names = set(first)
    for record in records:
        if len(names) <= _FEW:
            break
        names = {name for name in names if is_same(first[name], record.get(name, MISSING))}
    return names if len(names) > _FEW else set()


def user_columns(rows: Sequence[TableRow], shared: Collection[Any], taken: Iterable[str]) -> UserColumns:
    """`shared` names the settings. A name that is `taken` gets its kind as a prefix."""
    values = _by_key([spread(VALUE, row.value) if is_complete(row) else {} for row in rows])
    metrics = _by_key([row.metrics for row in rows])
    for key in values.keys() & metrics.keys():
        pairs = list(zip(values[key], metrics[key], strict=True))
        # A command's value is its metrics, and a function often returns what it reported last.
        if all(value is MISSING or metric is MISSING or _is_equal(value, metric) for value, metric in pairs):
            values[key] = [metric if value is MISSING else value for value, metric in pairs]
            del metrics[key]
    if not values:
        values[VALUE] = [MISSING] * len(rows)
    columns, taken = UserColumns(params={}, outcomes={}, settings={}), set(taken)

    def free_name(kind: str, key: Any) -> str:
        name = str(key)
        while name in taken or (name == VALUE and kind != "value"):
            name = f"{kind}_{name}"
        taken.add(name)
        return name

    for key, cells in _by_key([spread("param", row.params) for row in rows]).items():
        (columns.settings if key in shared else columns.params)[free_name("param", key)] = cells
    for kind, by_key in (("value", values), ("metric", metrics)):
        columns.outcomes.update((free_name(kind, key), cells) for key, cells in by_key.items())
    return columns


def _is_equal(value: Any, metric: Any) -> bool:
    """`report` has made a float of a number of NumPy's."""
    if isinstance(metric, float) and getattr(value, "shape", ()) == () and hasattr(value, "__float__"):
        return repr(float(value)) == repr(metric)
    return is_same(value, metric)


def _by_key(records: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    keys = dict.fromkeys(key for record in records for key in record)
    return {key: [record.get(key, MISSING) for record in records] for key in keys}
