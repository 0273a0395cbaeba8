"""`map` and `imap`: one trial for each point of a grid."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from isolate._api.sweep.sizes import NoSizes, Sizes
from isolate._api.sweep.sweep import NO_EXTRAS, Extras, Sweep
from isolate._errors import DeviceError, SerializationError, StateError, TrialCancelled, TrialFailed
from isolate._results import latest
from isolate._results.live.interrupt import KEPT, PlainInterrupt
from isolate._results.live.sweep_error import sweep_error
from isolate._results.results import Results, Trial
from isolate._system.collector import collector_paused

from . import spellings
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
    points = read_whole(grid)
    hint = spellings.review(fn, param_grid)
    by_keyword = [binder.takes_keywords(point) for point in points]
    constants = grid.constants if all(by_keyword) else {}
    Sweep.check(settings, (_varying(point, constants) for point in points) if constants else points)
    with PlainInterrupt(KEPT), contextlib.ExitStack() as owner:
        gathered = _Gathered(points)
        owner.push(gathered.publish)  # runs last, and even if a second Ctrl-C cuts the stop short
        sweep = gathered.sweep = Sweep(owner, settings, fn, constants=constants, total=len(points))
        sizes = [sweep.sizes_of(*item) for item in enumerate(points)] if settings.by_point else []
        sweep.expect(_numbered(points))
        for trial in _Feed(sweep, points, constants, binder, sizes).trials():
            gathered.trials[trial.index] = trial
            if not trial.ok and settings.on_error == "stop":
                break
        else:
            sweep.finish()
    results = gathered.results()
    if not all(trial.ok for trial in results.trials):
        error = sweep_error(results, fn, sweep.aborted, hint)
        if settings.on_error != "keep":
            raise error
        if sweep.aborted:
            sweep.notice(str(error))
    return results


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
            sweep.expect(_numbered(first) if listed else None)
            yield None
            for trial in _Feed(sweep, itertools.chain(first, points), constants, binder).trials():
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


class _Gathered:
    """The trials of one `map`."""

    def __init__(self, points: list[Any]) -> None:
        self.trials: dict[int, Trial] = {}
        self._points = points
        self.sweep: Sweep | None = None
        self._why = "was never started"
        self._results: Results | None = None

    def publish(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self.sweep:
            latest.results = self.results
            if self.sweep.closed:
                self._collect()  # and so let go of the sweep's data
            if isinstance(error, StateError):
                error.results = self.results()

    def _collect(self) -> None:
        if sweep := self.sweep:
            self.trials.update((trial.index, trial) for trial in sweep.stop())
            if sweep.aborted:
                self._why = f"was never started, because {sweep.aborted.reason}"
            self.sweep = None

    def results(self) -> Results:
        if self._results is None:
            self._collect()  # a second Ctrl-C may have left trials with the sweep
            with collector_paused():
                indices = range(len(self._points))
                self._results = Results(self.trials.get(i) or self._unstarted(i) for i in indices)
        return self._results

    def _unstarted(self, index: int) -> Trial:
        point = self._points[index]
        return Trial(
            index, point, error=TrialCancelled(f"Trial {index} {self._why}", index, point, self._why)
        )


class _Feed:
    """Feeds a grid to a sweep, a little ahead of its slots."""

    def __init__(
        self,
        sweep: Sweep,
        points: Iterable[Any],
        constants: Iterable[str],
        binder: CallBinder,
        sizes: Sequence[Sizes] = (),
    ) -> None:
        """`sizes` are the points', if they have been asked for already."""
        self._sizes = sizes
        self._sweep = sweep
        self._points = enumerate(points)
        self._constants = constants
        self._binder = binder
        self._grid_error: Exception | None = None

    def trials(self) -> Iterator[Trial]:
        sweep, unread = self._sweep, True
        while True:
            while unread and sweep.outstanding < sweep.window and not sweep.aborted:
                if (item := self._next_point()) is None:
                    unread = False
                elif known := self._submit(*item):
                    yield known
            if not sweep.outstanding:
                if self._grid_error:
                    raise self._grid_error
                return
            for event in sweep.poll():
                if type(event) is Trial:
                    yield event

    def _next_point(self) -> tuple[int, Any] | None:
        try:
            if item := next(self._points, None):
                self._binder.takes_keywords(item[1])
        except Exception as error:  # raised once the points before it have run
            self._grid_error = error
            return None
        return item

    def _submit(self, index: int, point: Any) -> Trial | None:
        """Submit the point, or return its trial if there is nothing to run."""
        try:
            sizes = self._sizes[index] if self._sizes else self._sweep.sizes_of(index, point)
            if self._binder.takes_keywords(point):
                return self._sweep.submit(index, point, kwargs=_varying(point, self._constants), sizes=sizes)
            return self._sweep.submit(index, point, (point,), sizes=sizes)
        # Only in imap, which cannot look at its points beforehand.
        except (SerializationError, DeviceError, NoSizes) as problem:
            what = "be sent" if isinstance(problem, SerializationError) else "start"
            error = TrialFailed(f"Trial {index} could not {what}: {problem}", index, point)
            error.__cause__ = problem
            trial = Trial(index, point, error=error)
            self._sweep.refuse(trial)
            return trial


def _numbered(points: Iterable[Any]) -> Iterator[tuple[int, Any, Extras]]:
    return ((index, point, NO_EXTRAS) for index, point in enumerate(points))


def _varying(point: Any, constants: Iterable[str]) -> dict[str, Any]:
    return {name: value for name, value in point.items() if name not in constants}
