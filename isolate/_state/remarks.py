"""A known difference between a sweep and a loop: an error, unless it is intended as often as not."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from isolate._errors import StateError, warn
from isolate._text import Once

IN_INITIALIZER = "do it inside the function, or in one that you pass as initializer=."


class Remark(NamedTuple):
    names: tuple[str, ...]  # any of which `may_differ=` takes for it
    text: str
    is_error: bool = True

    def is_allowed(self, may_differ: Collection[str]) -> bool:
        return any(name in may_differ for name in self.names)

    def error(self) -> StateError:
        return StateError(
            f"{self.text} If that is intended, pass may_differ=[{self.names[0]!r}].", self.names[0]
        )


class Remarks:
    """Gives each warning once."""

    def __init__(self, may_differ: Collection[str]) -> None:
        self._may_differ = may_differ
        self._warnings = Once()

    def make(self, remarks: Iterable[Remark]) -> None:
        """Raises StateError."""
        for remark in remarks:
            if remark.is_allowed(self._may_differ):
                continue
            if remark.is_error:
                from isolate._results.results import Results  # a worker needs none

                error = remark.error()
                error.results = Results()
                raise error
            if self._warnings.is_new(remark.text):
                warn(remark.text)
