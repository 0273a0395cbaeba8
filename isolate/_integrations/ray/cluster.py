"""The nodes of a Ray cluster behind one face. Ray does membership, transport and placement."""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import threading
import time
from typing import Any

from isolate._api.options import Options
from isolate._errors import IsolateError, require
from isolate._system import origins
from isolate._system.stopwatch import Stopwatch
from isolate._workers import variables
from isolate._workers.protocol import Event, Exited, NodeLost, Placement, Refused, Survey
from isolate._workers.wire.messages import Job

from .connection import Connection, connected_ray
from .membership import Membership

_OPENING_LIMIT = 45.0
_STRAGGLERS = 3.0  # how long the first node to answer waits for the others
_CLOSING_LIMIT = 3.0
_connecting = threading.Lock()


class RayCluster:
    """See `Node`."""

    def __init__(self, job: Job, options: Options) -> None:
        _connect()
        path = [folder for folder in job.script.path if not origins.is_installed_path(folder)]
        job = job._replace(script=job.script._replace(path=path), environment=variables.portable(job))
        self._arrivals: queue.SimpleQueue[tuple[Connection | None, list[Event]]] = queue.SimpleQueue()
        self._membership = Membership(
            options,
            connect=lambda grant: Connection(grant, job, options, lambda *batch: self._arrivals.put(batch)),
            tell=lambda notice: self._arrivals.put((None, [notice])),
        )
        self._connections: dict[str, Connection] = {}  # by name: those that the supervisor knows of
        self._heard: set[Connection] = set()  # since the last poll
        self._slots: dict[int, tuple[Connection, int]] = {}  # with the ranks that have yet to exit
        self._owners: dict[str, str] = {}  # the first node to show each UUID
        self._waiting = self._closed = False
        self._pid = os.getpid()
        atexit.register(self.close)  # later than Ray's own hook, so it runs while Ray is still there

    @property
    def patience(self) -> float:
        return self._membership.patience

    def open(self) -> list[Event]:
        """Wait for the nodes that are free now. Busy ones come later, as if they had just joined."""
        membership = self._membership
        membership.start()
        events: list[Event] = []
        stopwatch = Stopwatch()
        deadline = stopwatch.read() + _OPENING_LIMIT
        while stopwatch.read() < deadline and membership.held() - set(self._connections.values()):
            events += self.poll(0.05)
            if self._connections:
                deadline = min(deadline, stopwatch.read() + _STRAGGLERS)
        membership.check()
        return events + self.poll(0)

    def expect(self, width: int) -> None:
        self._membership.expect(width)

    def start(self, placement: Placement) -> None:
        connection = self._connections[placement.node]
        self._slots[placement.slot] = connection, placement.ranks or 1
        connection.post(
            "start", placement._replace(gpus=tuple(uuid.partition("@")[0] for uuid in placement.gpus))
        )

    def send(self, slot: int, rank: int, message: Any) -> None:
        self._post("send", slot, rank, message)

    def expect_successor(self, slot: int) -> None:
        self._post("expect_successor", slot)

    def inspect(self, slot: int) -> None:
        self._post("inspect", slot)

    def kill(self, slot: int) -> None:
        self._post("kill", slot)

    def _post(self, method: str, slot: int, *arguments: Any) -> None:
        if slot in self._slots:
            self._slots[slot][0].post(method, slot, *arguments)

    def set_waiting(self, waiting: bool) -> None:
        self._waiting = waiting
        for connection in self._connections.values():
            connection.post("set_waiting", waiting)

    def poll(self, timeout: float) -> list[Event]:
        for connection in self._connections.values():
            connection.flush(resume=connection in self._heard)
            if connection.too_narrow and not any(held is connection for held, _ in self._slots.values()):
                self._membership.let_go(connection)
        self._heard.clear()
        events: list[Event] = []
        with contextlib.suppress(queue.Empty):
            while True:
                source, batch = self._arrivals.get(timeout=timeout)
                events += [self._note(source, event) for event in batch] if source else batch
                timeout = 0
        return events

    def _note(self, connection: Connection, event: Event) -> Event:
        self._heard.add(connection)
        if type(event) is Survey:
            if event.node not in self._connections:
                self._connections[event.node] = connection
                connection.post("set_waiting", self._waiting)
            if connection.too_narrow:
                event = event._replace(gpus=tuple(gpu._replace(wanted=True) for gpu in event.gpus))
            return self._tell_apart(event._replace(has_peers=True, may_widen=True))
        if type(event) is NodeLost:
            self._connections.pop(event.node, None)
            self._slots = {slot: held for slot, held in self._slots.items() if held[0] is not connection}
            event = event._replace(reason="") if connection.too_narrow else event
        elif type(event) is Refused:
            del self._slots[event.slot]
        elif type(event) is Exited and (left := self._slots.pop(event.slot)[1] - 1):
            self._slots[event.slot] = connection, left
        return event

    def _tell_apart(self, survey: Survey) -> Survey:
        """Mark a UUID that another node has too, since the scheduler knows GPUs by UUID alone.

        If it really is one GPU, of two Ray nodes on one machine, that machine's bookings keep them apart.
        """
        gpus = tuple(
            gpu
            if self._owners.setdefault(gpu.uuid, survey.node) == survey.node
            else gpu._replace(uuid=f"{gpu.uuid}@{survey.node}")
            for gpu in survey.gpus
        )
        return survey._replace(gpus=gpus)

    def wake(self) -> None:
        self._arrivals.put((None, []))

    def close(self) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        atexit.unregister(self.close)
        self._membership.stop()
        connections = self._membership.held()
        try:
            # Their processes must be gone before Ray gives the GPUs to someone else.
            if closing := [
                reference
                for connection in connections
                if (reference := connection.ask_to_close()) is not None
            ]:
                with contextlib.suppress(IsolateError):
                    connected_ray().wait(closing, num_returns=len(closing), timeout=_CLOSING_LIMIT)
        finally:
            for connection in connections:
                connection.kill("the sweep has ended")
        deadline = time.monotonic() + 1
        for connection in connections:
            connection.thread.join(max(0.0, deadline - time.monotonic()))


def _connect() -> None:
    """Join a cluster that exists. Starting one would hide a wrong address behind a sweep on one machine."""
    ray = require("ray", "cluster='ray'")
    with _connecting:
        address = os.environ.get("RAY_ADDRESS") or "auto"
        if ray.util.client.ray.is_connected() if ray.is_initialized() else address.startswith("ray://"):
            raise IsolateError(
                "cluster='ray' does not work through Ray Client (ray://). Run the script on a node of the "
                "cluster, for instance with `ray job submit`."
            )
        if not ray.is_initialized():
            try:
                ray.init(address=address, logging_level="WARNING")
            except ConnectionError as error:
                where = "on this machine" if address == "auto" else f"at RAY_ADDRESS={address}"
                raise IsolateError(
                    f"cluster='ray' found no Ray cluster {where}. Start one with `ray start --head`, set "
                    "RAY_ADDRESS, or call ray.init() first. Without cluster=, trials run on this machine."
                ) from error
