"""`map` and `imap`: one trial for each point of a grid."""

from __future__ import annotations

import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from .._errors import SerializationError, TrialCancelled, TrialFailed, warn
from .._options import Options, parse
from .._results.results import Results, SweepError, Trial
from .._shipping import pickling
from .._shipping.parcel import check
from .._sweep.job import JobBuilder
from .._sweep.keys import digest, trial_seed
from .._sweep.sweep import Sweep
from .._text import count, keywords
from .grid import CallBinder, Grid, expand

_AHEAD = 1000  # small points that `map` hands over early, so that fast trials never wait for this thread
_latest: Results | None = None


def map(fn: Callable[..., Any], param_grid: Any, **options: Any) -> Results:
    """Run `fn` once for each point of the grid, each in its own process on its own device.

    Returns the values in grid order. docs/options.md lists the options.
    """
    global _latest
    settings = parse("map", options)
    binder, grid = CallBinder(fn, settings.fixed, settings.unpack), expand(param_grid)
    if isinstance(param_grid, (itertools.count, itertools.cycle)):
        raise TypeError("map() reads the whole grid first, and this one is endless: use imap()")
    points = list(grid.points)
    by_keyword = [binder.takes_keywords(point) for point in points]
    grid = Grid(points, len(points), grid.constants if all(by_keyword) else {})
    small = _check_points(grid, settings)
    run = _Run(fn, grid, binder, settings, ahead=_AHEAD if small else 0)
    trials: dict[int, Trial] = {}
    try:
        with run.sweep:
            try:
                for trial in run.trials():
                    trials[trial.index] = trial
                    if not trial.ok and settings.on_error == "stop":
                        break
                else:
                    run.sweep.finish()
            finally:
                trials.update((trial.index, trial) for trial in run.sweep.stop())
    finally:
        _latest = results = Results(
            trials.get(i) or _never_started(i, point) for i, point in enumerate(points)
        )
    if not all(trial.ok for trial in results.trials):
        error = sweep_error(run.sweep, results)
        if settings.on_error != "keep":
            raise error
        if run.sweep.aborted:
            run.sweep.display.notice(str(error))
    return results


def imap(fn: Callable[..., Any], param_grid: Any, **options: Any) -> Generator[Trial, None, None]:
    """Yield each `Trial` as it ends, failed ones too. The grid is read lazily, so it may be endless.

    Closing the iterator stops its trials.
    """
    settings = parse("imap", options)
    binder, grid = CallBinder(fn, settings.fixed, settings.unpack), expand(param_grid)
    points = iter(grid.points)
    first = list(itertools.islice(points, 1))
    constants = grid.constants if all(binder.takes_keywords(point) for point in first) else {}
    run = _Run(fn, Grid(itertools.chain(first, points), grid.total, constants), binder, settings, ahead=0)
    stream = _stream(run)
    next(stream)  # into its `with` block, so that dropping it unread also ends the sweep
    return stream


def last_results() -> Results | None:
    """Return what the latest `map` had, even if it raised or was interrupted."""
    return _latest


def _stream(run: _Run) -> Generator[Any, None, None]:
    failed: deque[Trial] = deque(maxlen=100)
    with run.sweep:
        yield None
        for trial in run.trials():
            if trial.error and not isinstance(trial.error, TrialCancelled):
                failed.append(trial)
                if run.sweep.options.on_error == "stop":
                    raise sweep_error(run.sweep, Results(failed))
            yield trial
        run.sweep.finish()
    if run.sweep.aborted:
        raise sweep_error(run.sweep, Results(failed))


class _Run:
    """Feeds a grid to a sweep, a little ahead of its slots."""

    def __init__(
        self, fn: Callable[..., Any], grid: Grid, binder: CallBinder, options: Options, ahead: int
    ) -> None:
        self.sweep = Sweep(options, fn, constants=grid.constants, total=grid.total)
        self._points = enumerate(grid.points)
        self._constants = grid.constants
        self._binder = binder
        self._ahead = ahead
        self._repeats: Counter[str] = Counter()
        self._unread = True
        self._grid_error: Exception | None = None

    def trials(self) -> Iterator[Trial]:
        sweep = self.sweep
        while True:
            window = max(self._ahead, 2 * sweep.supervisor.status.capacity)
            while self._unread and sweep.outstanding < window and not sweep.aborted:
                if (item := self._next_point()) is None:
                    self._unread = False
                elif known := self._submit(*item):
                    sweep.display.finished(known)
                    yield known
                if not self._ahead:
                    sweep.flush()  # the grid may take its time over the next point
            if not sweep.outstanding:
                if self._grid_error:
                    raise self._grid_error
                return
            seen = 0
            for event in sweep.poll():
                if type(event) is Trial:
                    seen += 1
                    yield event
            if self._ahead and seen and event.duration < 0.002:  # type: ignore[union-attr]
                time.sleep(0.01)  # waking for each of many quick trials would cost more than they do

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
        sweep, seed = self.sweep, None
        if sweep.resume_file or sweep.options.seed is not None:
            key = digest(point)
            repeat = self._repeats[key]
            self._repeats[key] += 1
            if sweep.options.seed is not None:
                seed = trial_seed(sweep.options.seed, key, repeat)
            if sweep.resume_file:
                if stored := sweep.resume_file.find(index, key, repeat):
                    if (trial := sweep.trial(stored, point)).error is None:
                        return trial
                    warn(
                        f"A recorded result cannot be loaded, so its trial runs again: {trial.error.__cause__!r}"
                    )
                sweep.resume_file.expect(index, key, repeat, keywords(point, 2000))
        try:
            if self._binder.takes_keywords(point):
                task = sweep.task(index, (), _varying(point, self._constants), seed)
            else:
                task = sweep.task(index, (point,), {}, seed)
        except SerializationError as problem:  # only in imap, which cannot look at its points beforehand
            error = TrialFailed(f"Trial {index} could not be sent: {problem}", index, point)
            error.__cause__ = problem
            return Trial(index, point, error=error)
        sweep.submit(task, point)
        return None


def _varying(point: Any, constants: Iterable[str]) -> dict[str, Any]:
    return {name: value for name, value in point.items() if name not in constants}


def _check_points(grid: Grid, options: Options) -> bool:
    """Raise SerializationError for a point that cannot be sent. Return whether all are small."""
    backends, small = JobBuilder(options).backends, True
    for index, point in enumerate(grid.points):
        point = _varying(point, grid.constants) if grid.constants else point
        if not pickling.is_plain(point):
            small &= check({f"point {index}": point}, backends) < pickling.LARGE
    return small


def _never_started(index: int, point: Any) -> Trial:
    return Trial(
        index,
        point,
        error=TrialCancelled(f"Trial {index} was never started", index, point, "was never started"),
    )


def sweep_error(sweep: Sweep, results: Results) -> SweepError:
    errors = [trial.error for trial in results.trials if trial.error]
    failures = [error for error in errors if not isinstance(error, TrialCancelled)]
    if sweep.aborted:
        lines = [f"The sweep was given up, because {sweep.aborted.reason}."]
        failures = [error for error in failures if error.index == sweep.aborted.trial] or failures[-1:]
    else:
        lines = [f"{len(failures)} of {count(len(results), 'trial')} failed."]
    if len(errors) < len(results):
        lines[0] += " The finished results are in this error's .results, and in isolate.last_results()."
    lines += [f"\n{error}" for error in failures[:1]]
    causes: dict[str, list[int]] = {}
    for failure in failures[1:]:
        causes.setdefault(failure.summary, []).append(failure.index)
    lines += ["\nOther failures:"] if causes else []
    for summary, indices in itertools.islice(causes.items(), 10):
        listed = ", ".join(str(index) for index in indices[:8]) + (", ..." if indices[8:] else "")
        lines.append(f"  {'Trials' if indices[1:] else 'Trial'} {listed}: {summary}")
    lines += [f"  and {count(len(causes) - 10, 'other cause')}"] if len(causes) > 10 else []
    error = SweepError("\n".join(lines))
    error.results = results
    return error
