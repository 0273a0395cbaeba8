"""A sweep whose next points follow from the results so far."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from isolate._api.sweep.roles import SEARCH
from isolate._api.sweep.sweep import Sweep
from isolate._results import latest
from isolate._results.live.interrupt import KEPT, PlainInterrupt
from isolate._results.results import Results, Trial

from .feed import Feed, Gathered, numbered
from .grid import CallBinder
from .options import Options


class Sampler(Protocol):
    def open(self, earlier: list[Any]) -> None:
        """Begin, with these points as the first trials. No other sweep has the folder now."""

    def ask(self, index: int) -> Any: ...

    def tell(self, trial: Trial) -> None: ...


def search(
    fn: Callable[..., Any], sampler: Sampler, earlier: list[Any], total: int, options: Options
) -> Results:
    """Do as `map` over the `earlier` points, which may have results, and then over new ones up to `total`."""
    latest.results = Results
    points, binder = earlier[:total], CallBinder(fn, options.fixed, options.unpack)

    def asked() -> Iterator[Any]:
        for index in range(total):
            if index == len(points):
                points.append(sampler.ask(index))
            yield points[index]

    def told(trials: Iterator[Trial]) -> Iterator[Trial]:
        for trial in trials:
            sampler.tell(trial)
            yield trial

    with PlainInterrupt(KEPT), contextlib.ExitStack() as owner:
        gathered = Gathered(points, options.goal)
        owner.push(gathered.publish)
        sweep = gathered.sweep = Sweep(owner, options, fn, total=total, role=SEARCH)
        sampler.open(list(points))
        sweep.expect(numbered(list(points)))
        gathered.gather(sweep, told(Feed(sweep, asked(), (), binder).trials(is_adaptive=True)))
    return gathered.conclude(sweep, fn)
