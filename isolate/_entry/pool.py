"""`Pool`: the engine as a `concurrent.futures.Executor`."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from .._errors import SerializationError, TrialCancelled, TrialError
from .._options import parse
from .._results.results import Trial
from .._sweep.interrupts import interrupt_deferred
from .._sweep.sweep import Call, Sweep, Vacancy

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Pool(Executor):
    """Runs each submitted call in an isolated process, on a device slot. docs/options.md lists the options.

    A future raises what the function raised. A crash, a timeout, or an exception that cannot be
    rebuilt in this process is a `TrialError`.
    """

    def __init__(self, **options: Any) -> None:
        if "max_workers" in options:
            raise TypeError("Pool() has no option 'max_workers'. Did you mean 'n_jobs'?")
        settings = parse("Pool", options, without=("unpack", "on_error", "resume"))
        with contextlib.ExitStack() as owner:
            # Failures are the futures' to raise.
            sweep = Sweep(owner, settings, None, on_demand=True, show_failures=False, live=False)
            with interrupt_deferred():
                self._dispatcher = _Dispatcher(sweep)
                owner.pop_all()
                weakref.finalize(self, self._dispatcher.close).atexit = False
                owner.callback(self.terminate)  # for a Ctrl-C that was held back
            owner.pop_all()

    @property
    def slots(self) -> int:
        """How many calls can run at once."""
        return self._dispatcher.sweep.capacity

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        """Schedule `fn(*args, **kwargs)`. The function and its arguments are sent as they are now."""
        if not callable(fn):
            raise TypeError(f"the first argument must be the function to run; got {type(fn).__name__}")
        return self._dispatcher.submit(fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._dispatcher.close(cancel=cancel_futures)
        if wait:
            self._dispatcher.join()

    def terminate(self) -> None:
        """Shut down now: waiting calls are cancelled, and running ones end with `TrialCancelled`."""
        self._dispatcher.close(cancel=True, stop=True)
        self._dispatcher.join()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.terminate()
        else:
            self.shutdown()


class _Dispatcher:
    """The thread behind a Pool. A call stays here until a slot is free, so that it can be cancelled."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self._pid = os.getpid()
        self._lock = threading.RLock()  # reentrant, because a finalizer can run at any allocation
        self._waiting: deque[tuple[Call, Future[Any]]] = deque()
        self._running: dict[int, Future[Any]] = {}
        self._last_failure: TrialError | None = None
        self._closing = self._stopping = False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="isolate-pool", daemon=True)
        self._thread.start()
        _dispatchers.add(self)

    def submit(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]:
        self._check_open()
        future: Future[Any] = Future()
        try:
            call = self.sweep.prepare(fn, _shown(args, kwargs), args, kwargs)
        except SerializationError as error:
            future.set_exception(error)
            return future
        with self._lock:
            self._check_open()
            self._waiting.append((call, future))
        self.sweep.wake()
        return future

    def _check_open(self) -> None:
        if self._closing:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if os.getpid() != self._pid:
            raise RuntimeError("a Pool works only in the process that made it")

    def close(self, cancel: bool = False, stop: bool = False) -> None:
        with self._lock:
            self._closing = True
            waiting = list(self._waiting.copy()) if cancel else []
        for _, future in waiting:
            future.cancel()
        if stop:
            self._stopping = True
            self.sweep.interrupt()  # at once, even if a callback keeps our thread busy
        self.sweep.wake()

    def join(self) -> None:
        if threading.current_thread() is self._thread or os.getpid() != self._pid:  # from a callback
            return
        try:
            self._ended.wait()
            self._thread.join()
        except KeyboardInterrupt:
            self.close(cancel=True, stop=True)
            self._ended.wait(1.5)
            raise

    def _run(self) -> None:
        problem: BaseException = TrialCancelled("The pool was shut down")
        try:
            try:
                self._serve()
                if not self._stopping:
                    self.sweep.finish()
            finally:
                for trial in self.sweep.stop():
                    if trial.index in self._running:
                        self._settle(trial)
        except BaseException as error:  # no future may be left waiting for ever
            problem = error
        with self._lock:
            self._closing = True
        unstarted = [future for _, future in self._waiting if future.set_running_or_notify_cancel()]
        for future in [*self._running.values(), *unstarted]:
            future.set_exception(problem)
        self._ended.set()

    def _serve(self) -> None:
        sweep, vacant = self.sweep, False
        while not (
            self._stopping or sweep.closed or (self._closing and not self._waiting and not self._running)
        ):
            for event in sweep.poll():
                if isinstance(event, Trial):
                    self._settle(event)
                vacant |= isinstance(event, Vacancy)
            while self._waiting and (vacant or sweep.aborted or self._waiting[0][1].cancelled()):
                call, future = self._waiting.popleft()
                if future.set_running_or_notify_cancel():
                    self._running[call.number] = future
                    sweep.start(call)
                    vacant = False

    def _settle(self, trial: Trial) -> None:
        future, error = self._running.pop(trial.index), trial.error
        if error is None:
            future.set_result(trial.value)
            return
        if not isinstance(error, TrialCancelled):
            self._last_failure = error
        elif self.sweep.aborted:
            error.__cause__ = self._last_failure
        # SystemExit from a trial must not end the caller.
        own = error.raised_by_function and isinstance(error.__cause__, Exception)
        future.set_exception(error.__cause__ if own else error)


def _shown(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return a call as the point that `map` would have made it from."""
    if args and not kwargs:
        return args[0] if len(args) == 1 else args
    return {**{f"#{position}": value for position, value in enumerate(args)}, **kwargs}


_dispatchers: weakref.WeakSet[_Dispatcher] = weakref.WeakSet()


@atexit.register
def _finish_all() -> None:
    """As with any Executor, the program waits for its futures; but not after Ctrl-C."""
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for dispatcher in list(_dispatchers):
        dispatcher.close(cancel=interrupted, stop=interrupted)
        dispatcher.join()
