"""A template's imports. One that forks could not bear is reported, and left to the workers."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import random
import signal
import sys
import time
import weakref
from collections.abc import Collection

from isolate._system import origins
from isolate._workers.wire import orders
from isolate._workers.wire.channel import Channel

from . import hugepages, patches
from .environment import assign
from .fork_safety import Baseline
from .imports import import_if_installed
from .reaper import Reaper

_REPORTED = 3  # a rehearsal's exit code


class Preloader:
    def __init__(self, channel: Channel, reaper: Reaper) -> None:
        self.brought: dict[str, set[str]] = {}  # the packages that came with each preloaded one
        self.unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()
        self._channel = channel
        self._reaper = reaper
        self._environment = dict(os.environ)
        self._refused: list[str] = []

    def load(self, order: orders.Preload) -> bool:
        """Import the modules. Return False if one of them left this process unfit to fork."""
        assign(order.visibility)
        gc.disable()  # imports make few cycles, and collecting meanwhile takes a fifth of their time
        with hugepages.gathering() as threads:
            for name in order.modules:
                if any(orders.is_within(name, bad) for bad in self._refused):
                    continue
                self._channel.send(orders.Importing(name, {}))
                if name in order.doubtful and not self._rehearse(name, order.frameworks):
                    self._refused.append(name)
                elif not self._import(name, Baseline(threads, order.frameworks), is_rehearsal=False):
                    return False
                self._reaper.listen()
                self._reaper.reap()
        gc.enable()
        settle()
        changed = {name: value for name, value in os.environ.items() if self._environment.get(name) != value}
        self._channel.send(orders.Importing(None, changed))
        return True

    def _rehearse(self, name: str, frameworks: Collection[str]) -> bool:
        """Try the import in a process that can be thrown away."""
        if (pid := os.fork()) == 0:
            try:
                os.setpgid(0, 0)
                os._exit(0 if self._import(name, Baseline((), frameworks), is_rehearsal=True) else _REPORTED)
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        if code not in (0, _REPORTED, -signal.SIGALRM):
            self._channel.send(orders.Unfit(name, [], "crashes", 0.0, is_rehearsal=True))
        return code == 0

    def _import(self, name: str, baseline: Baseline, is_rehearsal: bool) -> bool:
        before, began = set(sys.modules), time.monotonic()
        with patches.noting_unseeded(self.unseeded), patches.noting_calls(baseline.note):
            imported = import_if_installed(name)
        seconds = time.monotonic() - began
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        if not (new := sys.modules.keys() - before):
            return True
        packages = {origins.top(module) for module in new}
        own = next(filter(origins.is_users, new), None)
        problem = f"imports your own {own}" if own else baseline.problem()
        if imported and not problem:
            self.brought.setdefault(origins.top(name.partition(":")[0]), set()).update(packages - before)
            return True
        self._channel.send(
            orders.Unfit(name, sorted(packages), problem if imported else "", seconds, is_rehearsal)
        )
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(2)
        atexit._run_exitfuncs()  # they remove what the import made
        return False


def settle() -> None:
    patches.spare_finalizers()
    # Unfrozen, the first collection in each worker would touch, and so copy, every page.
    gc.freeze()
