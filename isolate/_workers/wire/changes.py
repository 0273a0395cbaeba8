"""Which of its values a trial is to watch, and what it saw change."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

ChangeKind = Literal[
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


class Target(NamedTuple):
    """Where a trial finds a value: in a global, in a closure's cell, as the function itself, or as an argument."""

    holder: Literal["module", "cell", "function", "args", "kwargs"]
    name: str = ""  # of the global, the cell's variable or the keyword
    module: str = ""  # of the global
    cell: int = 0  # its id in the caller
    position: int = 0  # in `args`
    is_wrapped: bool = False  # trials call an entry point's wrapper, which holds the function
    is_thorough: bool = False  # or else only a little of the value is looked at
    is_in_batch: bool = False  # the call is the first of those that joblib has wrapped


class Change(NamedTuple):
    target: int  # its position among the trial's
    path: tuple[Any, ...]  # attributes and keys, from the target to what has changed
    how: ChangeKind
