"""The template: it imports frameworks, never uses them, and forks a worker for each trial."""

from __future__ import annotations

import os
import sys
from typing import NoReturn

from isolate._system import origins
from isolate._workers.wire import orders
from isolate._workers.wire.channel import Channel

from . import worker
from .reaper import Reaper
from .template_preloading import TemplatePreloader

IDLE_LIMIT = 300.0


def serve(channel: Channel) -> NoReturn:
    pid = os.getpid()
    try:
        Template(channel).run()
    finally:
        if os.getpid() == pid:  # a worker comes this way to the interpreter's own shutdown
            os._exit(0)
    raise SystemExit


class Template:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._reaper = Reaper(channel)
        self._preloader = TemplatePreloader(channel, self._reaper)
        self._path = list(sys.path)
        origins.installed_folders()  # once here, rather than in every worker
        self._preloader.settle()

    def run(self) -> None:
        channel, fd = self._channel, self._channel.socket.fileno()
        while not channel.ended:
            ready = self._reaper.wait(IDLE_LIMIT, fd)
            self._reaper.reap()
            if not ready and self._reaper.is_idle:
                return
            if fd in ready:
                channel.read()
            while channel.inbox:
                order = channel.inbox.popleft()
                if isinstance(order, orders.Fork):
                    self._fork(order)
                elif not self._preloader.load(order):
                    return  # the keeper takes over the running workers
        self._reaper.end_everything()

    def _fork(self, order: orders.Fork) -> None:
        try:
            pid = os.fork()
        except OSError as error:
            self._channel.send(orders.ForkReply(order.ticket, 0, error))
            return
        if pid == 0:
            self._become_worker(order)
        self._reaper.workers.add(pid)
        self._channel.send(orders.ForkReply(order.ticket, pid))
        for descriptor in order.descriptors:
            descriptor.close()

    def _become_worker(self, order: orders.Fork) -> NoReturn:
        os.setpgid(0, 0)
        self._reaper.stand_down()
        self._channel.discard()  # with other workers' descriptors, which may be waiting in it
        channel, stdout, stderr, stacks = (descriptor.detach() for descriptor in order.descriptors)
        for source, target in ((stdout, 1), (stderr, 2)):
            os.dup2(source, target)
            os.close(source)
        if order.clean:
            os.set_inheritable(channel, True)
            os.set_inheritable(stacks, True)
            flags = sys.orig_argv[1 : sys.orig_argv.index("-c")]
            os.execv(sys.executable, orders.command(flags, "worker", [channel, stacks], self._path))
        for generator in self._preloader.unseeded:
            generator.seed()
        worker.main(channel, stacks, self._preloader.brought, self._preloader.unseeded)
