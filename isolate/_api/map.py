"""`map` and `imap`: one trial for each point of a grid."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Generator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from isolate._api.sweep.sweep import Sweep
from isolate._errors import TrialCancelled
from isolate._results import latest
from isolate._results.live.interrupt import KEPT, PlainInterrupt
from isolate._results.live.sweep_error import sweep_error
from isolate._results.results import Results, Trial

from . import spellings
from .feed import Feed, Gathered, numbered, own_part
from .grid import CallBinder, expand, read_whole
from .options import MapOptions, parse, takes

if TYPE_CHECKING:
    from typing_extensions import Unpack

_T = TypeVar("_T")
_MOST_LISTED = 100_000  # points that imap reads ahead for the record, if the grid is there to be read


@takes(MapOptions)
def map(fn: Callable[..., _T], param_grid: Any, **options: Unpack[MapOptions]) -> Results[_T]:
    """Run `fn` once for each point of the grid, each in its own process on its own device.

        results = isolate.map(train, {"lr": [1e-3, 1e-2], "hidden": [64, 256]})
        results.best("max").params

    A dict of lists gives every combination, as keywords; any other iterable gives a point for each item.
    Returns `Results`: the values in grid order, with `.trials` for the rest. If trials fail, the others
    finish and `SweepError` is raised; `isolate.debug` runs a failed one again in this process.
    """
    __tracebackhide__ = True
    settings = parse("map", options)
    binder, grid = CallBinder(fn, settings.fixed, settings.unpack), expand(param_grid)
    if isinstance(param_grid, (itertools.count, itertools.cycle)):
        raise TypeError("map() reads the whole grid first, and this one is endless: use imap()")
    latest.results = Results  # from here on, an earlier call's would be taken for this one's
    points = read_whole(grid)
    hint = spellings.review(fn, param_grid)
    by_keyword = [binder.takes_keywords(point) for point in points]
    constants = grid.constants if all(by_keyword) else {}
    Sweep.check(settings, (own_part(point, constants) for point in points) if constants else points)
    with PlainInterrupt(KEPT), contextlib.ExitStack() as owner:
        gathered = Gathered(points, settings.goal)
        owner.push(gathered.publish)  # runs last, and even if a second Ctrl-C cuts the stop short
        sweep = gathered.sweep = Sweep(owner, settings, fn, constants=constants, total=len(points))
        sizes = [sweep.sizes_of(*item) for item in enumerate(points)] if settings.by_point else []
        sweep.expect(numbered(points))
        gathered.gather(sweep, Feed(sweep, points, constants, binder, sizes).trials())
    return gathered.conclude(sweep, fn, hint)


@takes(MapOptions)
def imap(
    fn: Callable[..., _T], param_grid: Any, **options: Unpack[MapOptions]
) -> Generator[Trial[_T], None, None]:
    """Yield each `Trial` as it ends, failed ones too. The grid is read lazily, so it may be endless.

    Closing the iterator stops its trials.
    """
    settings = parse("imap", options)
    binder, grid = CallBinder(fn, settings.fixed, settings.unpack), expand(param_grid)
    points = iter(grid.points)
    at_hand = isinstance(param_grid, (Mapping, list, tuple, range)) and (grid.total or 0) <= _MOST_LISTED
    listed = bool(settings.directory or settings.resume) and at_hand
    first = list(itertools.islice(points, grid.total if listed else 1))
    constants = grid.constants if not first or binder.takes_keywords(first[0]) else {}
    hint = spellings.review(fn, param_grid)
    owner = contextlib.ExitStack()

    def run() -> Generator[Any, None, None]:
        failed: deque[Trial] = deque(maxlen=100)
        with PlainInterrupt(), owner:
            sweep = Sweep(owner, settings, fn, constants=constants, total=grid.total)
            sweep.expect(numbered(first) if listed else None)
            yield None
            for trial in Feed(sweep, itertools.chain(first, points), constants, binder).trials():
                if trial.error and not isinstance(trial.error, TrialCancelled):
                    failed.append(trial)
                    if settings.on_error == "stop":
                        raise sweep_error(Results(failed), fn, sweep.aborted, hint, is_last=False)
                yield trial
            sweep.finish()
        if sweep.aborted:
            raise sweep_error(Results(failed), fn, sweep.aborted, hint, is_last=False)

    stream = run()
    # On Python 3.10 an interrupt from a tracing hook can end a generator without unwinding it.
    weakref.finalize(stream, owner.close).atexit = False
    try:
        next(stream)  # into its `with` block, so that dropping it unread also ends the sweep
        return stream
    except BaseException:
        owner.close()
        raise


def last_results() -> Results | None:
    """Return what the latest `map` or `optimize` had, even if it raised or was interrupted."""
    return latest.results() if latest.results else None
