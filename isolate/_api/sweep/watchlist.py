"""Which values each trial of a sweep is to watch for changes that would be lost."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from isolate._api.options import Options
from isolate._state.remarks import Remarks
from isolate._state.text import code, program
from isolate._state.text.calls import called_from
from isolate._state.writes.lost_writes import WatchedValues, Watcher
from isolate._workers.wire.changes import Target

_EARLY = 4  # trials of a function that look at all of a large value
_MOST_CALLS = 16  # that a Pool watches of one function from one line, since each reads the program anew


class Watching(NamedTuple):
    values: WatchedValues | None = None  # stays in the caller
    targets: tuple[Target, ...] = ()  # goes to the worker


class Watchlist:
    def __init__(self, options: Options, remarks: Remarks) -> None:
        self._options, self._remarks = options, remarks
        self._watcher: Watcher | None = None
        self._fixed: Mapping[str, Any] = {}
        self._calls: Counter[Any] = Counter()

    def begin(
        self, fn: Any, called: Sequence[FunctionType], fixed: Mapping[str, Any], is_direct: bool
    ) -> None:
        """For a sweep of one function. Raises StateError for what its text makes plain."""
        self._watcher, self._fixed, self._is_direct = (
            self._watcher_for(fn, called, is_direct),
            fixed,
            is_direct,
        )
        self._refuse_plain(self._watcher, self._watcher.for_call((), {}, fixed))

    def of_point(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Watching:
        if self._watcher is None:
            return Watching()
        watched = self._watcher.for_call(args if self._is_direct else (), kwargs, self._fixed)
        self._calls[None] += 1
        return Watching(watched, watched.targets(is_early=self._calls[None] <= _EARLY))

    def of_call(
        self, fn: Any, called: Sequence[FunctionType], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Watching:
        """For a call that brings its own function. Raises StateError as `begin` does."""
        if is_batch := type(fn).__name__ == "BatchedCalls":  # how joblib submits a call
            fn, args, kwargs = fn.items[0]
        entry, frames = code.underlying(fn), program.frames()
        site = entry and entry.__code__, frames and (frames[0].f_code, frames[0].f_lineno)
        if not frames or self._calls[site] >= _MOST_CALLS:
            return Watching()
        self._calls[site] += 1
        watcher = self._watcher_for(fn, called, is_direct=True)
        watched = watcher.for_call(args, kwargs, self._options.fixed)
        self._refuse_plain(watcher, watched)
        targets = watched.targets(is_early=self._calls[site] <= _EARLY)
        return Watching(watched, tuple(target._replace(is_in_batch=is_batch) for target in targets))

    def _watcher_for(self, fn: Any, called: Sequence[FunctionType], is_direct: bool) -> Watcher:
        functions = [
            each for each in called if each not in self._of_initializer or each is code.underlying(fn)
        ]
        return Watcher(fn, functions, is_direct)

    @functools.cached_property
    def _of_initializer(self) -> set[FunctionType]:
        return set(called_from([self._options.initializer]))

    def _refuse_plain(self, watcher: Watcher, watched: WatchedValues) -> None:
        self._remarks.make(watched.remarks(watcher.plain_changes(watched)))
