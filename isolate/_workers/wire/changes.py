"""Which of its values a trial is to watch, and what it saw change."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple


class Target(NamedTuple):
    holder: Literal["module", "cell", "function", "args", "kwargs"]
    key: Any  # a module's name and a global's; a cell's id and its name; whether it is unwrapped; a position; a keyword
    is_thorough: bool = False  # or else only a little of it is looked at
    is_in_batch: bool = False  # the call is the first of those that joblib has wrapped


class Change(NamedTuple):
    target: int
    path: tuple[Any, ...]  # attributes and keys, from the target to what has changed
    how: Literal[
        "set",
        "made",  # an object, in place of None
        "added",
        "added to an empty one",
        "filled",  # a list, a set, an array or a table's column
        "advanced",  # an iterator
        "drawn",  # from a random generator
        "drawn by a library",
        "trained",
    ]
