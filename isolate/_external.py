"""What the core knows of a function that runs another program. `isolate.command` makes such functions."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from ._api.options import Options
    from ._backend import Backend
    from ._engine.events import Outcome
    from ._results.results import Trial
    from ._state.remarks import Remark
    from ._workers.wire.messages import Guests


class External(abc.ABC):
    """It takes its point as keywords, and gets none of the caller's state."""

    @abc.abstractmethod
    def check(self, params: Mapping[str, Any]) -> None:
        """Refuse a point that it cannot take, and note what the point runs."""

    @abc.abstractmethod
    def forget_points(self) -> None:
        """A new sweep begins."""

    @abc.abstractmethod
    def as_input(self) -> tuple[Any, str]:
        """Return what it runs, and how a result is read from its output. A record keeps both."""

    @abc.abstractmethod
    def reread(self, outcome: Outcome, log: str, old: str, new: str) -> Outcome | None:
        """Return a recorded result as the `new` way of reading gives it; None if the log is not all there."""

    @abc.abstractmethod
    def new_plan(self, options: Options, frameworks: Sequence[Backend]) -> Plan:
        """Return a plan that serves all such functions of one sweep."""


class Plan(Protocol):
    """What the caller prepares for the programs of one sweep."""

    words: list[str]
    """The programs and scripts that the sweep's own function runs."""

    def review(self, functions: Sequence[Any], is_alone: bool) -> Iterable[Remark]:
        """At the call. If trials run nothing else, a program that is not there is an OSError."""

    def guests(self, functions: Sequence[Any]) -> Guests:
        """Return what a worker needs for a function that holds these."""

    def guests_of_point(self, function: Any, params: Mapping[str, Any]) -> tuple[Any, Guests]:
        """Return which program the point chooses, and what a worker needs to run only that."""

    def ended(self, trial: Trial) -> Iterable[str]:
        """Return warnings about a trial that has ended."""

    def source_of(self, path: str) -> bytes | None:
        """Return the text that scripts run for this file, if it was read with one of them."""
