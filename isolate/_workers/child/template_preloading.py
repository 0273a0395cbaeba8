"""What a template adds to preloading: its imports must leave it fit to fork.

A doubtful import is first tried in a fork. If it proves unfit there, the template goes on without it.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import random
import signal
import weakref

from isolate._workers.wire import orders
from isolate._workers.wire.channel import Channel

from . import hugepages, patches
from .fork_safety import ForkCheck
from .preloading import Preloader
from .reaper import Reaper

_REPORTED = 3  # a rehearsal's exit code


class TemplatePreloader(Preloader):
    def __init__(self, channel: Channel, reaper: Reaper) -> None:
        super().__init__(channel.send)
        self.unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()
        self._reaper = reaper
        self._own_threads: list[int] = []

    def settle(self) -> None:
        patches.spare_finalizers()
        super().settle()

    def _load_all(self, order: orders.Preload) -> bool:
        # An import sees no blocked signal, as in a script. If SIGTERM ends it, the keeper takes over.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        try:
            with hugepages.gathering() as self._own_threads:
                return super()._load_all(order)
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def _load_one(self, name: str, order: orders.Preload) -> bool:
        if name in order.doubtful and not self._rehearse(name, order):
            self._refused.append(name)
        elif not self._import(name, ForkCheck(self._own_threads, order.frameworks, self.unseeded)):
            _run_exit_hooks()
            return False
        self._reaper.listen()
        self._reaper.reap()
        return True

    def _rehearse(self, name: str, order: orders.Preload) -> bool:
        """Try the import in a process that can be thrown away."""
        if (pid := os.fork()) == 0:
            try:
                os.setpgid(0, 0)
                if self._import(name, ForkCheck((), order.frameworks, self.unseeded), is_rehearsal=True):
                    os._exit(0)
                _run_exit_hooks()
                os._exit(_REPORTED)
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        if code not in (0, _REPORTED, -signal.SIGALRM):
            self._send(orders.Unfit(name, [], "crashes", 0.0, is_rehearsal=True))
        return code == 0


def _run_exit_hooks() -> None:
    """They remove what the imports made. The alarm ends this process if one of them hangs."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(2)
    atexit._run_exitfuncs()
