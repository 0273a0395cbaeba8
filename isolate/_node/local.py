"""This machine as a node."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import sys
import time
from typing import Any

from .._gpu.bookings import ANCESTORS_VARIABLE
from .._gpu.gauge import Gauge
from .._host import resources, tree
from .._wire.blob import Descriptor
from .._wire.messages import Job, Setup
from . import template_handle, variables
from .protocol import Event, Exited, Forked, Placement, Refused, Sample, Stacks, Survey
from .template_handle import TemplateKey
from .template_pool import TemplatePool
from .worker_handle import WorkerHandle

_GPU_INTERVAL = 0.5
_CPU_INTERVAL = 5.0
_STACK_DELAY = 0.25  # for the signal to arrive and the handler to write
_HURRY = 0.05  # the pace while a teardown or an inspection is under way


class LocalNode:
    """See `Node`. `watch_host` adds the costlier readings that automatic packing needs."""

    patience = 0.0

    def __init__(
        self,
        job: Job,
        devices: str | tuple[int | str, ...],
        watch_host: bool,
        name: str = "",
        cores: int | None = None,
    ) -> None:
        self.name = name or socket.gethostname()
        self._job = job
        self._gauge = Gauge(devices)
        self._cores = cores or resources.usable_cores()
        self._watch_host = watch_host
        self._host_peak = 0
        self._events: list[Event] = []
        self._slots: dict[int, list[WorkerHandle]] = {}
        self._inspections: dict[int, float] = {}
        self._ending: set[int] = set()
        self._stuck: set[int] = set()
        self._template_keys: dict[tuple[int, int], tuple[TemplateKey, dict[str, str], int | None]] = {}
        self._selector = selectors.DefaultSelector()
        self._templates = TemplatePool(job, self._selector, self._emit)
        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ, lambda: self._bell.recv(4096))
        self._next_survey = self._next_sample = self._next_tick = 0.0

    def open(self) -> list[Event]:
        return [*self._gauge.notices, self._survey()]

    def start(self, placement: Placement) -> None:
        if not self._gauge.book(placement):
            self._events += [self._survey(), Refused(placement.slot)]
            return
        template_key, env, threads = self._template_key(placement)
        shared: dict[str, str | None] = {name: env.get(name) for name in template_handle.VOLATILE}
        shared[ANCESTORS_VARIABLE] = f"{env.get(ANCESTORS_VARIABLE, '')} {self._gauge.name}".strip() or None
        pinned = self._gauge.visibility(placement.gpus)
        rendezvous = None
        if placement.ranks:
            # Handed to rank 0 still open: a port that is found and then closed can be taken by another trial.
            with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
                pinned |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
                rendezvous = Descriptor(listener.detach())
            shared["TORCHELASTIC_RUN_ID"] = f"isolate-{os.urandom(6).hex()}"
            loopback = "lo" if sys.platform == "linux" else "lo0"
            shared |= {name: env.get(name, loopback) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
        workers = self._slots[placement.slot] = []
        for rank in range(placement.ranks or 1):
            settings = {
                "gpus": placement.gpus,
                "memory_limit": placement.cap,
                "memory_total": self._gauge.total(placement.gpus),
                "threads": threads,
                "rank": rank,
                "world_size": placement.ranks or 1,
            }
            own = shared | variables.for_rank(rank, placement.ranks) if placement.ranks else shared
            first = None if rank else rendezvous
            setup = Setup(self._job, own, pinned, settings, first, placement.imports, placement.measure)
            workers.append(
                WorkerHandle(
                    placement.slot, rank, setup, placement.run, template_key, self._selector, self._emit
                )
            )
        for worker in workers:
            self._templates.fork(worker)

    def _template_key(self, placement: Placement) -> tuple[TemplateKey, dict[str, str], int | None]:
        key = (placement.threads, len(placement.gpus))
        if key not in self._template_keys:
            env, threads = variables.for_sweep(self._job, placement.threads)
            self._template_keys[key] = (
                TemplateKey.of(env, self._job.script.path, len(placement.gpus)),
                env,
                threads,
            )
        return self._template_keys[key]

    def _emit(self, event: Event) -> None:
        self._events.append(event)
        if type(event) is Forked:
            self._gauge.attach(event.slot, event.pid)
        elif type(event) is Exited:
            if event.stuck:
                self._stuck.add(event.slot)
            if all(worker.finished for worker in self._slots[event.slot]):
                del self._slots[event.slot]
                self._ending.discard(event.slot)
                if event.slot not in self._stuck:
                    self._gauge.release(event.slot)
                if self._gauge:  # before the exit, so that the freed room is judged by a fresh reading
                    self._events.insert(-1, self._survey(with_host=False))

    def send(self, slot: int, rank: int, message: Any) -> None:
        if slot in self._slots:
            self._slots[slot][rank].send(message)

    def inspect(self, slot: int) -> None:
        for worker in self._slots.get(slot, ()):
            worker.request_stacks()
        self._inspections[slot] = time.monotonic() + _STACK_DELAY

    def kill(self, slot: int) -> None:
        self._kill([slot])

    def _kill(self, slots: list[int]) -> None:
        if slots := [slot for slot in slots if slot in self._slots]:
            children = tree.children_by_parent()
            self._ending.update(slots)
            for worker in [worker for slot in slots for worker in self._slots[slot]]:
                worker.ask_to_end(children)

    def set_waiting(self, waiting: bool) -> None:
        self._gauge.set_waiting(waiting)

    def poll(self, timeout: float) -> list[Event]:
        if self._events:
            timeout = 0
        elif self._ending or self._inspections:
            timeout = min(timeout, _HURRY)
        elif self._gauge:
            timeout = min(timeout, _GPU_INTERVAL)
        for key, _ in self._selector.select(timeout):
            key.data()
        if (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + _HURRY / 2
            self._tick(now)
        events, self._events = self._events, []
        return events

    def _tick(self, now: float) -> None:
        self._templates.tick(now)
        for slot, due in list(self._inspections.items()):
            if now >= due:
                del self._inspections[slot]
                self._emit(Stacks(slot, tuple(worker.stacks() for worker in self._slots.get(slot, ()))))
        for worker in [worker for slot in self._ending for worker in self._slots[slot]]:
            worker.press(now)
        if self._gauge and now >= self._next_survey:
            self._next_survey = now + _GPU_INTERVAL
            self._emit(self._survey())
            self._events += [Sample(slot, None, used) for slot, used in self._gauge.usage.items() if used]
        if now >= self._next_sample:
            if self._next_sample and self._slots:
                children = tree.children_by_parent()
                for slot in self._slots:
                    self._emit(Sample(slot, tree.cpu_seconds(tree.family(self._pids(slot), children)), None))
            self._next_sample = now + _CPU_INTERVAL

    def _pids(self, slot: int) -> list[int]:
        return [worker.pid for worker in self._slots[slot] if worker.pid and not worker.finished]

    def _survey(self, with_host: bool = True) -> Survey:
        slots = None
        if self._watch_host and with_host and self._gauge and self._slots:
            children = tree.children_by_parent()
            sizes = [tree.private_memory(tree.family(self._pids(slot), children)) for slot in self._slots]
            self._host_peak = max(self._host_peak, *sizes)
            if self._host_peak:
                slots = max(1, int(0.9 * (resources.available_memory() + sum(sizes)) / self._host_peak))
        return Survey(self.name, self._cores, self._gauge.read(), slots)

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # full means that it is ringing already
            self._clapper.send(b"!")

    def close(self) -> None:
        self._kill(list(self._slots))
        began = time.monotonic()
        while self._slots and (now := time.monotonic()) < began + 0.8:
            for worker in [worker for workers in self._slots.values() for worker in workers]:
                worker.press(now, grace=0.4)
            self._events.clear()
            self.poll(_HURRY)
        self._templates.close()  # a template that still has workers is ended with them
        for worker in [worker for workers in self._slots.values() for worker in workers]:
            worker.gone(None)
        self._gauge.close()
        for resource in (self._selector, self._bell, self._clapper):
            resource.close()
