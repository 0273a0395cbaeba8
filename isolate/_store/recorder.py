"""The thread that writes a sweep's stores and logs. Timeouts depend on the supervisor's, so that only posts here.

Jobs run in the order in which they were posted. The caller waits for a trial's to be saved before it reports
the trial. The thread ends once both the supervisor and the caller have left: after a second Ctrl-C the caller
leaves first, while trials are still being stopped.
"""

from __future__ import annotations

import functools
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from isolate._engine.events import Printed, Recordable
from isolate._text import MIB, Once, count
from isolate._workers.protocol import Notice

from .ledger import Ledger
from .logs import Logs

_PAUSE = 0.02  # between saves that nobody waits for
_MOST_OUTPUT = 256 * MIB  # that waits for the disk
_PATIENCE = 10.0


class _Flush(NamedTuple):
    done: threading.Lock  # bare, since Ctrl-C inside an Event's methods can leave it locked for good


class Recorder:
    def __init__(self, ledgers: Sequence[Ledger], logs: Logs | None, notice: Callable[[str], None]) -> None:
        """`notice` is only called on a thread that waits."""
        self.notices: deque[Notice] = deque()
        self._ledgers, self._logs, self._notice = ledgers, logs, notice
        self._jobs: queue.SimpleQueue[Callable[[], str | None] | _Flush] = queue.SimpleQueue()
        self._users = {"supervisor", "caller"}
        self._finished = self.is_released = self._is_over = False
        self._running = threading.Lock()
        self._running.acquire()
        self._posted = self._written = 0  # bytes of output; each is changed by one thread only
        self._warnings = Once()
        self._thread = threading.Thread(target=self._run, name="isolate-recorder", daemon=True)
        self._thread.start()

    # For the supervisor

    def record(self, event: Recordable) -> None:
        if isinstance(event, Printed):
            if self._posted - self._written > _MOST_OUTPUT:
                return self._warn("Trials print faster than the disk takes it, so their logs have gaps.")
            self._posted += len(event.data)
        self._jobs.put(functools.partial(self._hear, event))

    def close(self) -> None:
        self._jobs.put(lambda: self._users.discard("supervisor"))

    # For the caller

    def post(self, job: Callable[[], str | None]) -> None:
        """The job may return a warning."""
        self._jobs.put(job)

    def flush(self) -> None:
        """Wait until all that was posted is saved, or has failed to be."""
        flush = _Flush(threading.Lock())
        flush.done.acquire()
        self._jobs.put(flush)
        self._wait(flush.done)

    def release(self, finished: bool) -> None:
        """The caller has no more to add."""
        self._finished, self.is_released = finished, True
        self._jobs.put(lambda: self._users.discard("caller"))

    def join(self, timeout: float = math.inf) -> None:
        """Wait until the stores are closed, once both have left."""
        self._wait(self._running, timeout)

    def _wait(self, lock: threading.Lock, timeout: float = math.inf) -> None:
        if threading.current_thread() is self._thread:  # a finalizer can run anywhere
            return
        began, is_said = time.monotonic(), False
        while not self._is_over and not lock.acquire(timeout=0.1):
            if (waited := time.monotonic() - began) > timeout:
                return
            if not is_said and waited > _PATIENCE:
                is_said = True
                self._notice("Waiting for the disk to take the sweep's record. Timeouts still hold.")

    # On its own thread

    def _run(self) -> None:
        save_at = 0.0
        while self._users:
            try:
                job = self._jobs.get(timeout=_PAUSE if save_at else 1.0)
            except queue.Empty:
                job = None
            if callable(job):
                self._guarded(job)
                save_at = save_at or time.monotonic() + _PAUSE
            if not callable(job) or time.monotonic() > save_at:
                save_at = 0.0
                for ledger in self._ledgers:
                    self._guarded(ledger.save)
            if isinstance(job, _Flush):
                job.done.release()
        self._guarded(self._close_all)
        self._is_over = True
        self._running.release()

    def _hear(self, event: Recordable) -> None:
        if isinstance(event, Printed):
            self._written += len(event.data)
        for ledger in self._ledgers:
            self._guarded(functools.partial(ledger.record, event))
        if self._logs:
            self._guarded(functools.partial(self._logs.record, event))

    def _close_all(self) -> None:
        if self._logs:
            self._logs.close()
        for ledger in self._ledgers:
            if unsaved := ledger.close("finished" if self._finished else "interrupted"):
                text = f"The latest state of {count(unsaved, 'trial')} is missing from the record."
                self.notices.append(Notice(text))

    def _guarded(self, job: Callable[[], str | None]) -> None:
        try:
            if warning := job():
                self._warn(warning)
        except Exception as error:  # no record may end a sweep
            self._warn(f"The sweep goes on, but its record may be incomplete: {error!r}.", topic=Exception)

    def _warn(self, text: str, topic: object = None) -> None:
        if self._warnings.is_new(topic or text):
            self.notices.append(Notice(text, warning=True))
