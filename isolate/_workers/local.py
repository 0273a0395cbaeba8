"""This machine as a node."""

from __future__ import annotations

import contextlib
import os
import selectors
import shutil
import socket
from typing import Any

from isolate._gpu.gpus import Gpus
from isolate._gpu.mps_clients import OUTSIDE, OUTSIDE_ADVICE
from isolate._system import conventions, is_portable, pipes, processes, resources, stacks, tree
from isolate._system.stopwatch import Stopwatch
from isolate._workers.wire.blob import Descriptor
from isolate._workers.wire.messages import Job, Setup, Stopping

from . import template_handle, variables
from .fork_launcher import ForkLauncher
from .next_workers import NextWorkers
from .pool_policy import Launcher, PoolPolicy
from .protocol import (
    Event,
    Exited,
    Forked,
    Misplaced,
    Notice,
    Overdraft,
    Placement,
    Refused,
    Said,
    Sample,
    Stacks,
    Survey,
)
from .template_handle import TemplateKey
from .worker_handle import RERUN_VARIABLE, WorkerHandle, never_started

_GPU_INTERVAL = 0.5
_CPU_INTERVAL = 5.0
_PACE = 0.1
_WORKER_FILES = 7  # descriptors while one starts
_SPARE_FILES = 16  # left to the caller, on top of a log for each trial


def _launcher(policy: PoolPolicy, selector: selectors.BaseSelector) -> Launcher:
    if not is_portable():
        return ForkLauncher(policy, selector)
    from .spawn_launcher import SpawnLauncher  # Linux has no need to import `multiprocess`

    return SpawnLauncher(policy, selector)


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
        # Trials make it if they need it.
        self._scratch = os.path.join(conventions.temporary_folder(), f"isolate-{os.urandom(8).hex()}")
        self._events: list[Event] = []
        self._gpus = Gpus(
            devices, warn=lambda text: self._events.append(Notice(text, warning=True)), with_mps=job.mps
        )
        self._stopwatch = Stopwatch()
        self._cores = cores or resources.usable_cores()
        self._watch_host = watch_host
        self._host_peak = 0
        self._census = tree.Census()
        self._slots: dict[int, list[WorkerHandle]] = {}
        self._inspections: dict[int, float] = {}
        self._template_keys: dict[tuple[int, int], tuple[TemplateKey, dict[str, str], int | None]] = {}
        self._selector = pipes.Selector()
        self._launcher = _launcher(PoolPolicy(job, self._emit), self._selector)
        self._next = NextWorkers(self._gpus, self._launcher, self._selector, self._setups, self._emit)
        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ, lambda: self._bell.recv(4096))
        self._next_survey = self._next_sample = 0.0
        self._spreading_until = 0.0  # a SIGTERM from outside may still be on its way to other processes

    def open(self) -> list[Event]:
        self._emit(self._survey())
        events, self._events = self._events, []
        return events

    def expect(self, width: int) -> None:
        """The surveys say all that there is to know."""

    def start(self, placement: Placement) -> None:
        slot, ranks, capped = placement.slot, placement.ranks or 1, not placement.is_whole
        try:
            if self._slots:
                resources.require_descriptors(_WORKER_FILES * ranks + _SPARE_FILES + len(self._slots))
            setups = self._setups(placement)
        except OSError as error:
            self._events += [never_started(slot, rank, error) for rank in range(ranks)]
            return
        key = self._template_key(placement)[0]
        ready = self._next.offer(placement, key, self._stopwatch.read())
        room = (slot, placement.gpus, placement.booking)
        replacing = ready.slot if ready else None
        try:
            is_booked = self._gpus.book(*room, solo=placement.solo, capped=capped, replacing=replacing)
        except OSError as error:
            self._events += [never_started(slot, rank, error) for rank in range(ranks)]
            return
        if not is_booked:
            self._emit(self._survey())
            return self._emit(Refused(slot))
        self._next.started(placement, key, ready)
        if ready:
            self._slots[slot] = [ready]
            return ready.reassign(slot, setups[0], placement.run, self._emit)
        self._slots[slot] = [
            WorkerHandle(slot, setup, (setup, placement.run), key, self._selector, self._emit)
            for setup in setups
        ]
        for worker in self._slots[slot]:
            self._launcher.start(worker)

    def _setups(self, placement: Placement) -> list[Setup]:
        _, env, threads = self._template_key(placement)
        token, port = f"isolate-{os.urandom(6).hex()}", None
        shared = {name: env.get(name) for name in template_handle.VOLATILE} | self._gpus.nesting(env)
        shared[RERUN_VARIABLE] = os.path.join(conventions.temporary_folder(), token)
        pinned = self._gpus.visibility(placement.gpus)
        if placement.ranks:
            # Handed to rank 0 still open: a port that is found and then closed can be taken by another trial.
            with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
                pinned |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
                port = Descriptor(listener.detach())
            shared["TORCHELASTIC_RUN_ID"] = token
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                shared[name] = env.get(name, conventions.LOOPBACK)
        setups = []
        for rank in range(placement.ranks or 1):
            settings = {
                "gpus": placement.gpus,
                "memory_limit": placement.cap,
                "memory_total": self._gpus.total(placement.gpus),
                "threads": threads,
                "measuring": placement.measuring,
                "rank": rank,
                "world_size": placement.ranks or 1,
            }
            own = shared | variables.for_rank(rank, placement.ranks) if placement.ranks else shared
            setup = Setup(
                job=self._job,
                variables=own,
                pinned=pinned,
                settings=settings,
                rendezvous=port,
                imports=placement.imports,
                measure=placement.measure,
                is_mps_client=bool(self._gpus.mps_variables),
                linger=self._job.reuse or placement.ranks > 0,
                scratch=os.path.join(self._scratch, f"{token}.{rank}"),
            )
            setups.append(setup)
            port = None
        return setups

    def _template_key(self, placement: Placement) -> tuple[TemplateKey, dict[str, str], int | None]:
        key = (placement.threads, len(placement.gpus))
        if key not in self._template_keys:
            env, threads = variables.for_sweep(self._job, placement.threads)
            env |= self._gpus.mps_variables
            template_key = TemplateKey.of(env, self._job.script.path, len(placement.gpus))
            self._template_keys[key] = template_key, env, threads
        return self._template_keys[key]

    def _emit(self, event: Event) -> None:
        if type(event) is Forked:
            self._gpus.attach(event.slot, event.pid)
        elif type(event) is Exited and all(worker.finished for worker in self._slots[event.slot]):
            if not any(worker.stuck for worker in self._slots.pop(event.slot)):
                self._gpus.release(event.slot)
            if self._gpus:  # before the exit, so that the freed room is judged by a fresh reading
                self._emit(self._survey(with_host=False))
        if self._gpus:
            self._next.saw(event, self._stopwatch.read())
        self._events.append(event)
        if type(event) is Said and type(event.message) is Stopping:
            self._expect_sigterm(event.slot)

    def send(self, slot: int, rank: int, message: Any) -> None:
        if type(message) is Stopping:
            self._expect_sigterm(slot)
        elif slot in self._slots:
            self._slots[slot][rank].send(message)

    def _expect_sigterm(self, slot: int) -> None:
        now = self._stopwatch.read()
        self._spreading_until = now + tree.SPREAD
        for worker in self._slots.get(slot, ()):
            worker.expect_sigterm(now)

    def expect_successor(self, slot: int) -> None:
        self._launcher.prepare(self._slots.get(slot, ()))
        if not self._job.mps:  # it would take a client's place, and trials overlap anyway
            self._next.allow(slot)

    def inspect(self, slot: int) -> None:
        for worker in self._slots.get(slot, ()):
            worker.request_stacks()
        self._inspections[slot] = self._stopwatch.read() + stacks.DELAY

    def kill(self, *slots: int) -> None:
        if workers := [worker for slot in slots for worker in self._slots.get(slot, ())]:
            children = processes.children_now()
            for worker in workers:
                worker.ask_to_end(children, self._stopwatch.read())

    def _workers(self) -> list[WorkerHandle]:
        return [worker for workers in (*self._slots.values(), self._next.workers()) for worker in workers]

    def set_waiting(self, waiting: bool) -> None:
        self._gpus.set_waiting(waiting)

    def poll(self, timeout: float) -> list[Event]:
        for key, _ in self._selector.select(0 if self._events else min(timeout, _PACE)):
            key.data()
        self._tick(self._stopwatch.read())
        events, self._events = self._events, []
        return events

    def _tick(self, now: float) -> None:
        self._launcher.tick(now)
        self._next.tick(now)
        for slot, due in list(self._inspections.items()):
            if now >= due:
                del self._inspections[slot]
                self._emit(Stacks(slot, tuple(worker.stacks() for worker in self._slots.get(slot, ()))))
        for worker in self._workers():
            if now >= self._spreading_until:
                worker.pass_sigterm_on(now)
            worker.press(now)
        if self._gpus and now >= self._next_survey:
            self._next_survey = now + _GPU_INTERVAL
            self._emit(self._survey())
            self._events += [Sample(slot, None, self._gpus.usage(slot)) for slot in self._slots]
            self._book_overdrafts()
            self._events += [Misplaced(slot, OUTSIDE, OUTSIDE_ADVICE) for slot in self._gpus.outside_mps()]
        if now >= self._next_sample:
            self._next_sample = now + _CPU_INTERVAL
            self._events += [Sample(slot, tree.cpu_seconds(pids), None) for slot, pids in self._families()]

    def _book_overdrafts(self) -> None:
        overdrafts = {slot: held for slot, held in self._gpus.overdrafts().items() if slot in self._slots}
        for slot, held in overdrafts.items():
            if (is_booked := self._gpus.grow(slot, held)) is not None:
                self._emit(Overdraft(slot, held, is_booked))
        if overdrafts:  # the last survey counted what is booked now as foreign
            self._emit(self._survey(with_host=False))

    def _families(self) -> list[tuple[int, list[int]]]:
        """Return every slot with all of its processes."""
        children = self._census.children_now() if self._slots else None
        return [
            (slot, tree.family([w.pid for w in workers if w.pid and not w.finished], children))
            for slot, workers in self._slots.items()
        ]

    def _survey(self, with_host: bool = True) -> Survey:
        slots = None
        if self._watch_host and with_host and self._gpus and self._slots:
            sizes = [tree.private_memory(pids) for _, pids in self._families()]
            self._host_peak = max(self._host_peak, *sizes)
            if self._host_peak:
                slots = max(1, int(0.9 * (resources.available_memory() + sum(sizes)) / self._host_peak))
        return Survey(self.name, self._cores, self._gpus.read(), slots)

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # full means that it is ringing already
            self._clapper.send(b"!")

    def close(self) -> None:
        self.kill(*self._slots)
        began, self._spreading_until = self._stopwatch.read(), 0.0
        self._next.close(began)
        while self._workers() and (now := self._stopwatch.read()) < began + 0.8:
            for worker in self._workers():
                worker.press(now, grace=0.4)
            self.poll(_PACE / 2)
        self._launcher.close()  # a keeper that still has workers is ended with them
        for worker in self._workers():
            worker.gone(None)
        self._gpus.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        for resource in (self._selector, self._bell, self._clapper):
            resource.close()
