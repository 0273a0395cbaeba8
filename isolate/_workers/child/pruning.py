"""In a worker: asking the caller whether a report of the goal ends the trial, and ending it.

- A pruned trial ends by an exception out of `report`, so its `finally` blocks run.
- It stays pruned even if it catches that: a value from training that was cut short must not count as a result.
- If it has not ended in time, its process does. A thread may have reported, or a `finally` may wait for other ranks.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from isolate._goal import GoalReport
from isolate._workers.wire.messages import Pruned, Pruning


class Referee:
    """Serves one attempt."""

    def __init__(self, pruning: Pruning, ask: Callable[[GoalReport], Any], leave: Callable[[], None]) -> None:
        self.is_pruned = False
        self._goal, self._ask, self._leave = pruning.goal, ask, leave
        self._reports = 0
        self._ending = threading.Lock()  # taken by whichever ends the attempt: the function or the timer
        self._timer = threading.Timer(pruning.grace, self._time_is_up)
        self._timer.daemon = True

    def hear(self, metrics: Mapping[str, Any]) -> None:
        """Raises Pruned."""
        if metrics.get(self._goal) is None:
            return
        self._reports += 1
        if not self.is_pruned and self._ask(GoalReport.of(metrics, self._goal, self._reports)):
            self.is_pruned = True
            self._timer.start()
        if self.is_pruned and not isinstance(sys.exc_info()[1], Pruned):  # a `finally` block may report
            raise Pruned

    def _time_is_up(self) -> None:
        if self._ending.acquire(blocking=False):
            self._leave()

    def close(self) -> None:
        self._timer.cancel()
        self._ending.acquire()
