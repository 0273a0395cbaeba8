"""Scoring trials by a key, and putting the best first. `Results`, the tables and the plots all rank with this.

- A key is looked up in the value, then among the latest metrics. "value" stands for the value itself.
- Only a trial that succeeded and was not pruned has a place. So has none whose score is NaN, None or missing.
- A score that is not a number is an error: lists would be compared by their first items.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from isolate._goal import VALUE, Goal, Mode, as_number, reported_number
from isolate._text import brief, count, listing, suggestion

Key = str | int | Callable[[Any], Any] | None


class Scored(Protocol):
    """A `Trial` or a `TableRow`."""

    @property
    def index(self) -> int: ...
    @property
    def value(self) -> Any: ...
    @property
    def metrics(self) -> Mapping[str, Any]: ...
    @property
    def ok(self) -> bool: ...
    @property
    def pruned(self) -> bool: ...


_Row = TypeVar("_Row", bound=Scored)


def is_complete(row: Scored) -> bool:
    return row.ok and not row.pruned


def score_of(row: Scored, key: Key) -> Any:
    """Return None if it has none. Raises TypeError if what it has is not a number."""
    if callable(key):
        return None if row.value is None else _comparable(row, key(row.value))
    name = VALUE if key is None else key
    returned = _item(row.value, name)
    if (number := as_number(returned)) is not None:
        return number
    reported = row.metrics.get(key) if isinstance(key, str) else None
    if (number := reported_number(reported)) is not None:
        return number
    if key is None and isinstance(row.value, Mapping):
        raise TypeError(f"the values are dicts, so this needs key=, one of {listing(row.value)}")
    if key is None and row.value is not None:
        raise TypeError(
            f"trial {row.index} returned {brief(row.value)}, not a number, so this needs key=: "
            "a position in the value, or a function of it"
        )
    if returned is not None:
        advice = " Return its last or its best item." if hasattr(returned, "__len__") else ""
        advice = "" if isinstance(returned, (str, Mapping)) else advice
        raise TypeError(f"trial {row.index} has {key}={brief(returned)}, which is not a number.{advice}")
    if reported is not None:
        raise TypeError(f"trial {row.index} reported {key}={brief(reported)}, which is not a number.")
    return None


def _item(value: Any, key: str | int) -> Any:
    if isinstance(value, Mapping):
        return value.get(key)
    if isinstance(key, str) and key in _fields(value):
        return getattr(value, key)
    if key == VALUE:
        return value
    if not isinstance(value, str) and (isinstance(key, int) or _may_have_names(value)):
        with contextlib.suppress(TypeError, LookupError, ValueError):
            return value[key]
    return None


def _may_have_names(value: Any) -> bool:
    """A tensor has none, and warns if it is asked for one."""
    return not hasattr(value, "__dlpack__") or bool(getattr(value.dtype, "names", None))


def _fields(value: Any) -> Sequence[str]:
    """Of a named tuple or a dataclass."""
    return list(getattr(type(value), "_fields", None) or getattr(type(value), "__dataclass_fields__", ()))


def _comparable(row: Scored, score: Any) -> Any:
    """A function may also give a tuple, to break ties."""
    if (number := as_number(score)) is not None:
        return number
    if hasattr(score, "__len__") and not isinstance(score, tuple):
        raise TypeError(f"key= gives {brief(score)} for trial {row.index}, which is not a number.")
    return score


def shown_score(row: Scored, key: Key) -> float | None:
    """For what only shows trials, and must never fail."""
    try:
        return as_number(score_of(row, key))
    except Exception:
        return None


def ranked(rows: Sequence[_Row], mode: Mode, key: Key) -> list[_Row]:
    """Return those that have a place, best first. Raises an error that says why, if none has."""
    scored = _best_first(((score_of(row, key), row) for row in rows if is_complete(row)), mode)
    if not scored:
        raise why_none_has(rows, key)
    return scored


def shown_ranking(rows: Iterable[_Row], goal: Goal | None) -> list[_Row]:
    """Do as `ranked`, for what only shows trials."""
    if goal is None:
        return []
    return _best_first(((shown_score(row, goal.name), row) for row in rows if is_complete(row)), goal.mode)


def pruned_ranking(rows: Iterable[_Row], goal: Goal) -> list[_Row]:
    """Return the pruned ones, by their last reports. Those that ended with NaN come last."""
    pruned = [row for row in rows if row.pruned]
    scored = _best_first(((shown_score(row, goal.name), row) for row in pruned), goal.mode)
    placed = set(map(id, scored))
    return scored + [row for row in pruned if id(row) not in placed]


def _best_first(scored: Iterable[tuple[Any, _Row]], mode: Mode) -> list[_Row]:
    numbers = [(score, row) for score, row in scored if score is not None and score == score]
    return [row for _, row in sorted(numbers, key=lambda pair: pair[0], reverse=mode == "max")]


def names_in(rows: Iterable[Scored]) -> list[str]:
    """Return what could be given as a key."""
    names: dict[Any, None] = {}
    for row in rows:
        if as_number(row.value) is not None:
            names[VALUE] = None
        names |= dict.fromkeys(row.value if isinstance(row.value, Mapping) else _fields(row.value))
        names |= dict.fromkeys(row.metrics)
    return [name for name in names if isinstance(name, str)]


def what_they_have(name: str, names: Sequence[str]) -> str:
    if not names:
        return (
            "Return it in a dict, or pass it to isolate.report(). For a command, see to its metric's pattern."
        )
    return f"There is only {listing(names)}.{suggestion(name, names)}"


def why_none_has(rows: Sequence[Scored], key: Key) -> Exception:
    complete, names = list(filter(is_complete, rows)), names_in(rows)
    if isinstance(key, str) and key not in names and complete:
        if names == [VALUE]:
            return TypeError(f"key={key!r} does not apply: the values are numbers, and no trial reported it")
        return KeyError(f"no trial has returned or reported {key!r}. {what_they_have(key, names)}")
    scores = [score_of(row, key) for row in complete]
    if isinstance(key, int) and any(row.value is not None for row in complete) and set(scores) == {None}:
        return TypeError(f"key={key!r} does not apply to values such as {brief(complete[0].value)}")
    reasons = {
        "did not succeed": sum(not row.ok for row in rows),
        "pruned": sum(row.pruned for row in rows),
        "NaN": sum(score is not None for score in scores),
    }
    why = ", ".join(f"{count(number, 'trial')} {reason}" for reason, number in reasons.items() if number)
    return ValueError(
        f"none of the {len(rows)} trials has ended with a number" + (f" ({why})" if why else "")
    )
