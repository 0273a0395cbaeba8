"""`Pool`: the engine as a `concurrent.futures.Executor`."""

from __future__ import annotations

import atexit
import contextlib
import copy
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from types import TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from isolate._api.sweep import termination
from isolate._api.sweep.interrupts import interrupt_deferred
from isolate._api.sweep.roles import POOL
from isolate._api.sweep.sweep import Call, Sweep, Vacancy
from isolate._errors import SerializationError, StateError, TrialCancelled, TrialError
from isolate._results.live.interrupt import PlainInterrupt
from isolate._results.results import Trial
from isolate._store.inputs.points import point_of
from isolate._system import waits

from .options import ONLY_FOR_GRIDS, Options, PoolOptions, Request, SizeOptions, parse, takes

if TYPE_CHECKING:
    from typing_extensions import Unpack

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Pool(Executor):
    """Runs each submitted call in an isolated process, on a device slot.

    A future raises what the function raised. A crash, a timeout, or an exception that cannot be
    rebuilt in this process is a `TrialError`.
    """

    @takes(PoolOptions)
    def __init__(self, **options: Unpack[PoolOptions]) -> None:
        """A call's point is its keywords, or its argument if it has just one."""
        if "max_workers" in options:
            raise TypeError("Pool() has no option 'max_workers'. Did you mean 'n_jobs'?")
        self._origin: Pool | None = None
        settings = self._settings = parse("Pool", options, without=ONLY_FOR_GRIDS)
        with contextlib.ExitStack() as owner:
            sweep = Sweep(owner, settings, None, role=POOL)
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

    @takes(SizeOptions)
    def options(self, **options: Unpack[SizeOptions]) -> Pool:
        """Return a view of this pool whose calls ask for other sizes. Shutting it down shuts the pool down."""
        view = copy.copy(self)
        view._settings = self._settings.with_sizes("Pool.options", options)
        view._origin = self._origin or self  # a pool that nobody holds shuts down
        return view

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        """Schedule `fn(*args, **kwargs)`. The function and its arguments are sent as they are now."""
        if not callable(fn):
            raise TypeError(f"the first argument must be the function to run; got {type(fn).__name__}")
        return self._dispatcher.submit(fn, args, kwargs, self._settings)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._dispatcher.close(cancel=cancel_futures)
        if wait:
            with PlainInterrupt():
                self._dispatcher.join()
            self._dispatcher.raise_unheard()

    def terminate(self) -> None:
        """Shut down now: waiting calls are cancelled, and running ones end with `TrialCancelled`."""
        self._dispatcher.close(cancel=True, stop=True)
        with PlainInterrupt():
            self._dispatcher.join()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with PlainInterrupt():
            if isinstance(error, KeyboardInterrupt):
                self.terminate()
            elif error is None:
                self.shutdown()
            else:
                with contextlib.suppress(StateError):  # it would take that error's place
                    self.shutdown()


class _Dispatcher:
    """The thread behind a Pool. A call stays here until a slot is free, so that it can be cancelled."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self._pid = os.getpid()
        self._lock = threading.RLock()  # reentrant, because a finalizer can run at any allocation
        self._waiting: dict[Request, deque[tuple[Call, Future[Any]]]] = {}  # none of them is empty
        self._running: dict[int, Future[Any]] = {}
        self._last_failure: TrialError | None = None
        self._difference: StateError | None = None  # the first
        self._closing = self._stopping = False
        self._ended = waits.Event()
        self._thread = threading.Thread(target=self._run, name="isolate-pool", daemon=True)
        self._thread.start()
        _dispatchers.add(self)

    def submit(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], sized: Options
    ) -> Future[Any]:
        self._check_open()
        future: Future[Any] = waits.Future()
        try:
            call = self.sweep.prepare(fn, point_of(args, kwargs), args, kwargs, sized)
        except SerializationError as error:
            future.set_exception(error)
            return future
        except StateError as error:
            self._differs(future, error.with_traceback(None))
            return future
        with self._lock:
            self._check_open()
            self._waiting.setdefault(call.task.request, deque()).append((call, future))
        self.sweep.wake()
        return future

    def _differs(self, future: Future[Any], error: StateError) -> None:
        self._difference = self._difference or error
        future.set_exception(error)

    def raise_unheard(self) -> None:
        """A program that collects through a shared list never asks its futures, and would go on without a word."""
        error, self._difference = self._difference, None
        if error and error.__traceback__ is None:
            raise error

    def _check_open(self) -> None:
        if self._closing:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if os.getpid() != self._pid:
            raise RuntimeError("a Pool works only in the process that made it")

    def close(self, cancel: bool = False, stop: bool = False) -> None:
        with self._lock:
            self._closing = True
            waiting = self._unstarted() if cancel else []
        for future in waiting:
            future.cancel()
        if cancel:
            self.sweep.drop_waiting()
        if stop:
            self._stopping = True
            self.sweep.interrupt()  # at once, even if a callback keeps our thread busy
        self.sweep.wake()

    def _unstarted(self) -> list[Future[Any]]:
        return [future for line in self._waiting.copy().values() for _, future in line.copy()]

    def join(self) -> None:
        if threading.current_thread() is self._thread or os.getpid() != self._pid:  # from a callback
            return
        try:
            self._ended.wait()
            self._thread.join()
            termination.release(self.sweep)  # our own thread cannot take the handler away
        except KeyboardInterrupt:
            if self._stopping:  # a second one
                self.sweep.hurry()
            self.close(cancel=True, stop=True)
            self._ended.wait(1.5 + (self.sweep.options.stop_timeout or 0))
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
        unstarted = [future for future in self._unstarted() if future.set_running_or_notify_cancel()]
        for future in [*self._running.values(), *unstarted]:
            future.set_exception(problem)
        self._ended.set()

    def _serve(self) -> None:
        sweep, vacancy = self.sweep, None
        while not (
            self._stopping or sweep.closed or (self._closing and not self._waiting and not self._running)
        ):
            for event in sweep.poll():
                if isinstance(event, Trial):
                    self._settle(event)
                elif isinstance(event, Vacancy):
                    vacancy = event
                del event  # it holds a call's arguments and its value
            vacancy = self._start_ready(vacancy)

    def _start_ready(self, vacancy: Vacancy | None) -> Vacancy | None:
        """Returns the vacancy if it is still open. Apart from `_serve`, whose variables would keep a call alive."""
        while ready := self._take(vacancy):
            call, future = ready
            if future.set_running_or_notify_cancel():
                self._running[call.number] = future
                self.sweep.start(call)
                vacancy = None
            else:
                self.sweep.withdraw(call)
        return vacancy

    def _take(self, vacancy: Vacancy | None) -> tuple[Call, Future[Any]] | None:
        """Remove the oldest call that need not wait any longer."""
        with self._lock:
            ready = [
                (line[0][0].number, request)
                for request, line in self._waiting.items()
                if (vacancy and request not in vacancy.taken) or self.sweep.aborted or line[0][1].cancelled()
            ]
            if not ready:
                return None
            line = self._waiting[request := min(ready)[1]]
            if len(line) == 1:
                del self._waiting[request]
            return line.popleft()

    def _settle(self, trial: Trial) -> None:
        future, error = self._running.pop(trial.index), trial.error
        if difference := self.sweep.differences.pop(trial.index, None):
            self._differs(future, difference)
            return
        if error is None:
            future.set_result(trial.value)
            return
        if not isinstance(error, TrialCancelled):
            self._last_failure = error
        elif self.sweep.aborted:
            error.__cause__ = self._last_failure
        vars(future)["trial_error"] = error  # for `debug`
        # SystemExit from a trial must not end the caller.
        own = error.raised_by_function and isinstance(error.__cause__, Exception)
        future.set_exception(error.__cause__ if own else error)


_dispatchers: weakref.WeakSet[_Dispatcher] = weakref.WeakSet()


@atexit.register
def _finish_all() -> None:
    """As with any Executor, the program waits for its futures; but not after Ctrl-C."""
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for dispatcher in list(_dispatchers):
        dispatcher.close(cancel=interrupted, stop=interrupted)
        dispatcher.join()
