"""The caller's side of a keeper that spawns workers, and of those workers until each has a trial."""

from __future__ import annotations

import contextlib
import itertools
import os
import subprocess
from dataclasses import dataclass

from isolate._gpu.variables import VISIBLE
from isolate._system import conventions, files, pipes, processes, tree
from isolate._workers.wire.blob import Descriptor, memory_file
from isolate._workers.wire.pipes import Pair, ParentEnd, connect, start

from .template_handle import TemplateKey, interpreter
from .wire import messages, orders
from .worker_handle import WorkerHandle


@dataclass(eq=False)
class Spare:
    """A new interpreter that imports, or has imported and waits."""

    spawner: SpawnerHandle
    order: orders.Preload
    pair: Pair
    pid: int | None = None
    channel: ParentEnd | None = None  # once there is a pid
    importing: str | None = None
    is_ready: bool = False
    heard_at: float | None = None  # in watched time; None until the next tick
    worker: WorkerHandle | None = None  # waits for it


class SpawnerHandle:
    def __init__(self, template_key: TemplateKey) -> None:
        self.template_key = template_key
        self.pending: dict[int, Spare] = {}  # by ticket, until it has a pid
        self.workers: dict[int, WorkerHandle] = {}  # by pid
        self.mark = os.urandom(8).hex()
        self._tickets = itertools.count()
        self._output = memory_file()
        self.process, self.channel = start(
            lambda handles: interpreter("spawner", [os.getpid(), *handles], template_key),
            {**template_key.env, VISIBLE: conventions.NO_GPUS, processes.MARK: self.mark},
            apart=True,  # Ctrl-C is for the caller to handle
            stdin=subprocess.DEVNULL,
            stdout=self._output.fd,
            stderr=self._output.fd,
        )

    def spawn(self, order: orders.Preload) -> Spare:
        ours, theirs = connect()
        with contextlib.closing(theirs):
            connections = [Descriptor(pipes.file_of(connection)) for connection in theirs]
        spare = self.pending[ticket := next(self._tickets)] = Spare(self, order, ours)
        self.channel.send(orders.Spawn(ticket, connections))
        return spare

    def last_words(self) -> str:
        """Return what it or a worker printed if it could not even start."""
        offset = max(0, os.fstat(self._output.fd).st_size - 4096)
        return files.read_at(self._output.fd, 4096, offset).decode(errors="replace").strip()

    def close(self) -> None:
        """End it and all below it."""
        self.channel.send(messages.Leave())
        try:
            self.process.wait(1)
        except subprocess.TimeoutExpired:
            processes.kill(tree.family([self.process.pid]))
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0.2)
        self.channel.expect_end()
        while self.channel.read():
            pass
        self.channel.close()
        self._output.close()
