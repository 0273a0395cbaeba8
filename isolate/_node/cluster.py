"""The nodes of a Ray cluster behind one face. Ray does membership, transport and placement."""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import threading
import time
from typing import Any

from .._parts import origins
from .._parts.errors import IsolateError, require
from .._parts.messages import Job
from .._parts.options import Options
from . import variables
from .interface import Event, Exited, NodeLost, Placement, Refused, Survey
from .link import Link, connected_ray
from .roster import Roster

_OPENING_LIMIT = 45.0
_STRAGGLERS = 3.0  # how long the first node to answer waits for the others
_CLOSING_LIMIT = 3.0
_connecting = threading.Lock()


class RayCluster:
    """See `Node`."""

    def __init__(self, job: Job, options: Options) -> None:
        _connect()
        path = [folder for folder in job.script.path if not origins.is_installed_path(folder)]
        job = job._replace(
            script=job.script._replace(path=path), environment=variables.portable(job.environment)
        )
        self._arrivals: queue.SimpleQueue[tuple[Link | None, list[Event]]] = queue.SimpleQueue()
        self._roster = Roster(
            options,
            connect=lambda claim: Link(claim, job, options, lambda *batch: self._arrivals.put(batch)),
            tell=lambda notice: self._arrivals.put((None, [notice])),
        )
        self._links: dict[str, Link] = {}  # by name: those that the supervisor knows of
        self._heard: set[Link] = set()  # since the last poll
        self._seats: dict[int, tuple[Link, int]] = {}  # with the ranks that have yet to exit
        self._owners: dict[str, str] = {}  # the first node to show each UUID
        self._waiting = self._closed = False
        self._pid = os.getpid()
        atexit.register(self.close)  # later than Ray's own hook, so it runs while Ray is still there

    @property
    def patience(self) -> float:
        return self._roster.patience

    def open(self) -> list[Event]:
        """Wait for the nodes that are free now. Busy ones come later, as if they had just joined."""
        roster = self._roster
        roster.start()
        events: list[Event] = []
        deadline = time.monotonic() + _OPENING_LIMIT
        while time.monotonic() < deadline and roster.held() - set(self._links.values()):
            events += self.poll(0.05)
            if self._links:
                deadline = min(deadline, time.monotonic() + _STRAGGLERS)
        roster.check()
        return events + self.poll(0)

    def start(self, placement: Placement) -> None:
        link = self._links[placement.node]
        self._seats[placement.seat] = link, placement.ranks or 1
        link.post("start", placement._replace(gpus=tuple(uuid.partition("@")[0] for uuid in placement.gpus)))

    def send(self, seat: int, rank: int, message: Any) -> None:
        self._post("send", seat, rank, message)

    def inspect(self, seat: int) -> None:
        self._post("inspect", seat)

    def kill(self, seat: int) -> None:
        self._post("kill", seat)

    def _post(self, method: str, seat: int, *arguments: Any) -> None:
        if seat in self._seats:
            self._seats[seat][0].post(method, seat, *arguments)

    def set_waiting(self, waiting: bool) -> None:
        self._waiting = waiting
        for link in self._links.values():
            link.post("set_waiting", waiting)

    def poll(self, timeout: float) -> list[Event]:
        for link in self._links.values():
            link.flush(resume=link in self._heard)
        self._heard.clear()
        events: list[Event] = []
        with contextlib.suppress(queue.Empty):
            while True:
                source, batch = self._arrivals.get(timeout=timeout)
                events += [self._note(source, event) for event in batch] if source else batch
                timeout = 0
        return events

    def _note(self, link: Link, event: Event) -> Event:
        self._heard.add(link)
        if type(event) is Survey:
            if event.node not in self._links:
                self._links[event.node] = link
                link.post("set_waiting", self._waiting)
            return self._tell_apart(event)
        if type(event) is NodeLost:
            self._links.pop(event.node, None)
            self._seats = {seat: held for seat, held in self._seats.items() if held[0] is not link}
        elif type(event) is Refused:
            del self._seats[event.seat]
        elif type(event) is Exited and (left := self._seats.pop(event.seat)[1] - 1):
            self._seats[event.seat] = link, left
        return event

    def _tell_apart(self, survey: Survey) -> Survey:
        """Mark a UUID that another node has too, since the scheduler knows cards by UUID alone.

        If it really is one card, of two Ray nodes on one machine, that machine's bookings keep them apart.
        """
        cards = tuple(
            card
            if self._owners.setdefault(card.uuid, survey.node) == survey.node
            else card._replace(uuid=f"{card.uuid}@{survey.node}")
            for card in survey.cards
        )
        return survey._replace(cards=cards)

    def wake(self) -> None:
        self._arrivals.put((None, []))

    def close(self) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        atexit.unregister(self.close)
        self._roster.stop()
        links = self._roster.held()
        try:
            # Their processes must be gone before Ray gives the GPUs to someone else.
            if closing := [reference for link in links if (reference := link.ask_to_close()) is not None]:
                with contextlib.suppress(IsolateError):
                    connected_ray().wait(closing, num_returns=len(closing), timeout=_CLOSING_LIMIT)
        finally:
            for link in links:
                link.kill("the sweep has ended")
        deadline = time.monotonic() + 1
        for link in links:
            link.thread.join(max(0.0, deadline - time.monotonic()))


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
