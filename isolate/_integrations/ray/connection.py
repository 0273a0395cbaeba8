"""The caller's side of one actor: a thread that takes commands to it and brings events back.

The thread fetches no more events until the supervisor has dealt with the last ones. That bounds
the output in flight, and lets the commands that those events led to go with the next call.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from isolate._api.options import Options
from isolate._errors import IsolateError
from isolate._workers.protocol import Event, NodeLost
from isolate._workers.wire import blob
from isolate._workers.wire.blob import Descriptor
from isolate._workers.wire.messages import Job

from .actor import Actor, Shipment, installed_version

_CHUNK = 16 << 20  # passes through the smallest object store
_SILENCE_LIMIT = 300.0  # for an actor that hangs on a node that Ray thinks well; a large value takes time too
_SLICE = 10.0  # that limit is counted in slices, so that suspending the caller uses up only one


class Grant(NamedTuple):
    """What an actor holds of one Ray node."""

    node_id: str
    name: str
    cpus: int
    gpus: int


class Connection:
    def __init__(
        self, grant: Grant, job: Job, options: Options, deliver: Callable[[Connection, list[Event]], None]
    ) -> None:
        self.grant = grant
        self.placed = False  # Ray has started the actor
        self.opened = False
        self.too_narrow = False  # it takes no new trial, and is replaced once idle
        self.problem = ""  # why it ended
        self.unfit = False  # another try would end the same way
        self._deliver = deliver
        self._actor: Any = None
        self._commands: list[tuple[str, tuple[Any, ...]]] = []
        self._state = threading.Condition()
        self._parked = self._polling = self._closed = False
        self._numbers = itertools.count()
        self._sent: weakref.WeakKeyDictionary[Descriptor, int] = weakref.WeakKeyDictionary()
        self._dropped: deque[int] = deque()
        self.thread = threading.Thread(
            target=self._run, args=(job, options), name=f"isolate-{grant.name}", daemon=True
        )
        self.thread.start()

    def post(self, method: str, *arguments: Any) -> None:
        """Queue a call on the node, to go after the next `flush` at the latest."""
        with self._state:
            self._commands.append((method, arguments))

    def flush(self, resume: bool) -> None:
        """Send what is queued. `resume` says that the events delivered last have been dealt with."""
        with self._state:
            if resume:
                self._parked = False
                self._state.notify()
            if interrupt := self._polling and bool(self._commands):
                self._polling = False
        if interrupt:
            with contextlib.suppress(Exception):  # the thread meets the same failure, and reports it
                self._call("wake")

    def ask_to_close(self) -> Any:
        """Start an orderly end, which `kill` completes. Returns the Ray reference to wait on, if any."""
        with self._state:
            self._closed = True
            self._state.notify()
        with contextlib.suppress(Exception):
            return self._call("close") if self.opened and not self.problem else None
        return None

    def kill(self, reason: str) -> None:
        """Give the resources back to Ray. Processes that the actor started end by themselves."""
        with self._state:
            # Reported from here, since the thread may be inside a call that never returns.
            if self.opened and not self.problem:
                self._deliver(self, [NodeLost(self.grant.name, reason)])
            self.problem = self.problem or reason
            self._closed = True
            self._state.notify()
        with contextlib.suppress(Exception):
            if self._actor is not None:
                connected_ray().kill(self._actor)

    def _run(self, job: Job, options: Options) -> None:
        try:
            events = self._open(job, options)
            while self._hand_over(events):
                events = self._exchange()
        except Exception as error:
            self.unfit = not self.opened and _is_lasting(error)
            if not (self._closed and self.opened):  # an orderly end is left to take its time
                self.kill(_describe(error))

    def _hand_over(self, events: list[Event]) -> bool:
        """Deliver the events and wait until they are dealt with. Return whether to go on."""
        with self._state:
            if events and not self._closed:
                self.opened = self._parked = True
                self._deliver(self, events)
            self._state.wait_for(lambda: not self._parked or self._closed)
            return not self._closed

    def _open(self, job: Job, options: Options) -> list[Event]:
        ray, grant = connected_ray(), self.grant
        place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(grant.node_id, soft=False)
        resources = {"num_cpus": grant.cpus, "num_gpus": grant.gpus, "scheduling_strategy": place}
        self._actor = ray.remote(Actor).options(**resources, max_concurrency=3).remote()
        theirs = self._get(self._call("version"), timeout=None)
        self.placed = True
        if theirs != installed_version():
            raise _Unfit(f"it has isolate {theirs}, and this process has {installed_version()}")
        devices = options.devices if grant.gpus else "cpu"
        arguments = (devices, options.per_device == "auto", grant.name, max(1, grant.cpus))
        return list(self._get(self._call("open", self._ship(job), *arguments)).open())

    def _exchange(self) -> list[Event]:
        with self._state:
            commands, self._commands = self._commands, []
            # From here a new command wakes the actor, which remembers that if this call has yet to arrive.
            self._polling = True
        forget = [self._dropped.popleft() for _ in range(len(self._dropped))]
        delivery = self._get(self._call("exchange", self._ship(commands), forget))
        self._polling = False
        return list(delivery.open())

    def _ship(self, message: object) -> Shipment:
        data, files = blob.encode(message)
        for file in files:
            if file not in self._sent:
                number = self._sent[file] = next(self._numbers)
                weakref.finalize(file, self._dropped.append, number)
                for offset in range(0, os.fstat(file.fd).st_size, _CHUNK):
                    self._get(self._call("store", number, offset, os.pread(file.fd, _CHUNK, offset)))
        return Shipment(data, [self._sent[file] for file in files])

    def _call(self, method: str, *arguments: Any) -> Any:
        connected_ray()
        return getattr(self._actor, method).remote(*arguments)

    def _get(self, reference: Any, timeout: float | None = _SILENCE_LIMIT) -> Any:
        if self._closed:  # possibly before there was an actor to kill
            raise IsolateError("the sweep has ended")
        ray, waited = connected_ray(), 0.0
        while True:
            try:
                return ray.get(reference, timeout=timeout and _SLICE)
            except ray.exceptions.GetTimeoutError:
                waited += _SLICE
                if timeout and waited >= timeout:
                    raise


class _Unfit(Exception):
    pass


def connected_ray() -> Any:
    """Return Ray, if it is still connected. Used after `ray.shutdown()`, it would start a new cluster."""
    import ray

    if not ray.is_initialized():
        raise IsolateError("Ray was shut down")
    return ray


def _is_lasting(error: Exception) -> bool:
    from ray.exceptions import RayTaskError

    return isinstance(error, (_Unfit, RayTaskError)) or bool(getattr(error, "actor_init_failed", False))


def _describe(error: Exception) -> str:
    from ray import exceptions

    if isinstance(cause := getattr(error, "cause", None), IsolateError):
        return str(cause).rstrip(".")
    last_line = str(error).strip().rpartition("\n")[2].strip()
    if "failed to import" in str(error):
        return f"isolate cannot be imported there: {last_line}. Install device-isolate on every node"
    if isinstance(error, exceptions.GetTimeoutError):
        return f"it has not answered for {_SILENCE_LIMIT:g} s"
    if isinstance(error, exceptions.RayActorError) and not _is_lasting(error):
        return "Ray reports its actor dead or out of reach"
    return last_line or type(error).__name__
