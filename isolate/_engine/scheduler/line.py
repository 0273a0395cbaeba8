"""The trials that wait, and the order in which they get their chance."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable

from isolate._api.options import Request

from .slots import QueuedTrial, Start


class Line:
    """Retries come first, and then the oldest."""

    def __init__(self) -> None:
        self.fresh: OrderedDict[int, QueuedTrial] = OrderedDict()
        self.again: OrderedDict[int, QueuedTrial] = OrderedDict()
        self._requests: Counter[Request] = Counter()  # of the fresh

    def __bool__(self) -> bool:
        return bool(self.again or self.fresh)

    def first(self) -> QueuedTrial:
        return next(iter((self.again or self.fresh).values()))

    def requests(self) -> frozenset[Request]:
        return frozenset(self._requests).union(queued.request for queued in self.again.values())

    def add(self, queued: QueuedTrial, is_retry: bool, first: bool = False) -> None:
        part = self.again if is_retry else self.fresh
        part[queued.trial] = queued
        part.move_to_end(queued.trial, last=not first)
        if not is_retry:
            self._requests[queued.request] += 1

    def remove(self, trial: int) -> QueuedTrial | None:
        if queued := self.fresh.pop(trial, None):
            self._requests -= Counter([queued.request])
        return queued or self.again.pop(trial, None)

    def advance(
        self,
        place: Callable[[QueuedTrial, set[str]], Start | None],
        reserve: Callable[[QueuedTrial, set[str]], set[str]],
    ) -> list[Start]:
        """Start what fits. Room is kept for a trial that does not, or smaller ones would starve it."""
        reserved: set[str] = set()
        started = []
        for queued in self.again.values():
            if start := place(queued, reserved):
                started.append(start)
            else:
                reserved |= reserve(queued, reserved)
        passed_over: set[Request] = set()
        kept: set[str] = set()  # for the oldest only, so that the rest of the machine stays in use
        for queued in self.fresh.values():
            if queued.request in passed_over:
                continue
            if start := place(queued, reserved | kept):
                started.append(start)
                continue
            passed_over.add(queued.request)
            if len(passed_over) == len(self._requests):
                break
            kept = kept or reserve(queued, reserved)
        for start in started:
            self.remove(start.trial)
        return started
