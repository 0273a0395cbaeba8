"""The Ray actor on each node of a cluster: a `LocalNode`, driven from afar."""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import Any, NamedTuple

from isolate._errors import DeviceError
from isolate._gpu.variables import VISIBLE
from isolate._workers import template_handle
from isolate._workers.local import LocalNode
from isolate._workers.protocol import Event, Notice, Output, Survey
from isolate._workers.wire import blob
from isolate._workers.wire.blob import Descriptor
from isolate._workers.wire.messages import Job

_POLL = 1.0
_TORRENT = 4096  # bytes in one read that suggest more is coming
_BATCH = 64


class Shipment(NamedTuple):
    """One of our messages. Its memory files went ahead, through `Actor.store`."""

    data: bytes
    files: list[int]


class Delivery(NamedTuple):
    """Events, with the content of their memory files."""

    data: bytes
    files: list[bytes]

    @classmethod
    def of(cls, events: list[Event]) -> Delivery:
        data, files = blob.encode(events)
        return cls(data, [blob.mapped(file).tobytes() for file in files])

    def open(self) -> list[Event]:
        return list(blob.decode(self.data, [blob.store([memoryview(file)]) for file in self.files]))


class Actor:
    """Calls come one at a time, but for `wake` and `close`, which may cut in on `exchange`."""

    def __init__(self) -> None:
        self._node: LocalNode | None = None
        self._files: dict[int, Descriptor] = {}
        self._turn = threading.Lock()
        self._woken = False

    def version(self) -> str:
        return installed_version()

    def store(self, number: int, offset: int, chunk: bytes) -> None:
        if number not in self._files:
            self._files[number] = blob.memory_file()
        written = 0
        while written < len(chunk):
            written += os.pwrite(self._files[number].fd, memoryview(chunk)[written:], offset + written)

    def open(self, job: Shipment, devices: str, watch_host: bool, name: str, cores: int) -> Delivery:
        import ray

        # Ray leaves every GPU visible if it granted none, or was told not to set the variable.
        granted = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
        os.environ[VISIBLE] = ",".join(sorted(granted, key=lambda id: (len(id), id)))
        with self._turn:
            settled = _settle(self._unpack(job), os.path.dirname(ray.__file__))
            self._node = LocalNode(settled, devices, watch_host, name, cores)
            events = self._node.open()
        if granted and not any(event.gpus for event in events if isinstance(event, Survey)):
            raise DeviceError(
                "Ray counts GPUs there, but its driver shows none. Run `isolate doctor` on it, or pass devices='cpu'"
            )
        return Delivery.of(
            [e._replace(text=f"Node {name}: {e.text}") if type(e) is Notice else e for e in events]
        )

    def exchange(self, commands: Shipment, forget: list[int]) -> Delivery:
        """Make the calls on the node, and wait a little for events."""
        with self._turn:
            if not self._node:
                return Delivery.of([])
            for method, arguments in self._unpack(commands):
                getattr(self._node, method)(*arguments)
            for number in forget:
                self._files.pop(number, None)
            return Delivery.of(self._gather(self._node))

    def _gather(self, node: LocalNode) -> list[Event]:
        # A poll moves one piece of a large message or of much output. Each would cost a round trip.
        events: list[Event] = []
        deadline = time.monotonic() + _POLL
        while not events and (left := deadline - time.monotonic()) > 0:
            events = node.poll(0 if self._woken else left)
            if self._woken:
                break
        self._woken = False
        latest = events
        while len(events) < _BATCH and any(type(e) is Output and len(e.data) >= _TORRENT for e in latest):
            latest = node.poll(0.005)
            events = events + latest
        return events

    def wake(self) -> None:
        self._woken = True
        if node := self._node:
            node.wake()

    def close(self) -> None:
        self.wake()
        with self._turn:
            node, self._node = self._node, None
            if node:
                node.close()
            template_handle.close_all()  # Ray ends an actor without its exit hooks

    def _unpack(self, shipment: Shipment) -> Any:
        return blob.decode(shipment.data, [self._files[number] for number in shipment.files])


def installed_version() -> str:
    return str(getattr(sys.modules["isolate"], "__version__", ""))


def _settle(job: Job, ray_folder: str) -> Job:
    """Put this machine's variables and packages under those that the caller sent."""
    own = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}  # Ray's choice
    # Ray puts its private copies of some packages on the path.
    here = [os.path.abspath(entry) for entry in sys.path if not entry.startswith(ray_folder + os.sep)]
    path = [*job.script.path, *here]
    folder = job.script.folder if job.script.folder and os.access(job.script.folder, os.X_OK) else None
    script = job.script._replace(path=list(dict.fromkeys(path)), folder=folder)
    return job._replace(script=script, environment=own | job.environment)
