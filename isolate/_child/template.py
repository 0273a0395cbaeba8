"""The template: it imports frameworks, never uses them, and forks a worker for each trial."""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import os
import random
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

from .._host import origins
from .._wire import orders
from .._wire.channel import Channel
from . import hugepages, worker
from .environment import assign
from .fork_safety import Baseline
from .reaper import Reaper

IDLE_LIMIT = 300.0


def serve(channel: Channel) -> NoReturn:
    try:
        Template(channel).run()
    finally:
        os._exit(0)


class Template:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._reaper = Reaper(channel)
        self._path = list(sys.path)
        self._environment = dict(os.environ)
        self._brought: dict[str, set[str]] = {}  # the packages that came with each preloaded one
        self._unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()
        origins.installed_folders()  # once here, rather than in every worker
        _settle()

    def run(self) -> None:
        channel, fd = self._channel, self._channel.socket.fileno()
        while not channel.ended:
            ready = self._reaper.wait(IDLE_LIMIT, fd)
            self._reaper.reap()
            if not ready and not self._reaper.workers:
                return
            if fd in ready:
                channel.read()
            while channel.inbox:
                order = channel.inbox.popleft()
                if isinstance(order, orders.Fork):
                    self._fork(order)
                elif not self._preload(order):
                    return  # the keeper takes over the running workers
        self._reaper.end_everything()

    def _fork(self, order: orders.Fork) -> None:
        try:
            pid = os.fork()
        except OSError as error:
            self._channel.send(orders.ForkReply(order.request, 0, error))
            return
        if pid == 0:
            try:
                self._become_worker(order)
            finally:
                os._exit(1)
        self._reaper.workers.add(pid)
        self._channel.send(orders.ForkReply(order.request, pid))
        for descriptor in order.descriptors:
            descriptor.close()

    def _become_worker(self, order: orders.Fork) -> None:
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
        for generator in self._unseeded:
            generator.seed()
        worker.main(channel, stacks, self._brought)

    def _preload(self, order: orders.Preload) -> bool:
        """Import the modules. Return False if one of them left this process unfit to fork."""
        assign(order.visibility)
        gc.disable()  # imports make few cycles, and collecting meanwhile takes a fifth of their time
        with hugepages.gathering() as threads:
            if not all(self._load(name, threads) for name in order.modules):
                return False
        gc.enable()
        _settle()
        changed = {name: value for name, value in os.environ.items() if self._environment.get(name) != value}
        self._channel.send(orders.Importing(None, changed))
        return True

    def _load(self, name: str, own_threads: list[int]) -> bool:
        self._channel.send(orders.Importing(name, {}))
        before, baseline = set(sys.modules), Baseline(own_threads)
        with _noting_unseeded(self._unseeded):
            imported = _import(name)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        if new := sys.modules.keys() - before:
            packages = {origins.top(module) for module in new}
            if not imported or any(map(origins.is_users, new)) or baseline.spoilt():
                self._channel.send(orders.Spoilt(name, sorted(packages)))
                return False
            self._brought.setdefault(origins.top(name.partition(":")[0]), set()).update(packages - before)
        self._reaper.listen()
        self._reaper.reap()
        return True


def _import(name: str) -> bool:
    module, _, member = name.partition(":")
    try:
        spec = importlib.util.find_spec(origins.top(module))
        places = [] if spec is None else [*(spec.submodule_search_locations or [spec.origin or ""])]
        if origins.is_ours(module) or (places and all(map(origins.is_installed_path, places))):
            __import__(module, fromlist=[member] if member else [])
    except BaseException:  # the worker will meet the same error, and report it with its trial
        return False
    return True


@contextlib.contextmanager
def _noting_unseeded(found: weakref.WeakSet[random.Random]) -> Iterator[None]:
    """Find the generators that an import seeds from the system: forks would all draw the same from them."""
    seed = random.Random.seed

    def noting(self: random.Random, a: Any = None, version: int = 2) -> None:
        (found.add if a is None else found.discard)(self)
        seed(self, a, version)

    random.Random.seed = noting  # type: ignore[method-assign]
    try:
        yield
    finally:
        random.Random.seed = seed  # type: ignore[method-assign]


def _settle() -> None:
    # What imports registered for cleanup, a temporary folder say, must outlive each worker's exit.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    # Unfrozen, the first collection in each worker would touch, and so copy, every page.
    gc.freeze()
    gc.collect()  # it empties the free lists, whose scattered pages each worker's would otherwise copy
