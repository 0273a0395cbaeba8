"""A copy of a worker from before it loaded anything of the caller's. Commands' scripts are forked from it.

The worker itself stays a step away: it reads the script's output, and sees its exit however that comes.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import random
import signal
import socket
import threading
from collections.abc import Iterable, Iterator
from typing import NoReturn

from isolate._workers.wire.blob import Descriptor
from isolate._workers.wire.channel import Channel
from isolate._workers.wire.frames import End

from . import script_process


class ScriptServer:
    """The worker's end. It runs one script at a time."""

    def __init__(
        self, workers_channel: End, rendezvous: Descriptor | None, unseeded: Iterable[random.Random]
    ) -> None:
        ours, theirs = socket.socketpair()
        self._pid, self._owner = os.fork(), os.getpid()
        if self._pid == 0:
            ours.close()
            workers_channel.discard()
            if rendezvous:
                rendezvous.close()
            _serve(Channel(theirs, blocking=True), unseeded)
        theirs.close()
        self.channel = Channel(ours, blocking=True)
        self._busy = threading.Lock()
        atexit.register(self._close)

    @contextlib.contextmanager
    def reserved(self) -> Iterator[bool]:
        """Yield whether it is ours to use."""
        free = os.getpid() == self._owner and not self.channel.ended and self._busy.acquire(blocking=False)
        yield free
        if free:  # not after an error, which may have left an answer unread
            self._busy.release()

    def _close(self) -> None:
        if os.getpid() == self._owner:
            with contextlib.suppress(OSError):  # the trial may have waited for all its children
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)


def _serve(channel: Channel, unseeded: Iterable[random.Random]) -> NoReturn:
    """For each script's channel and two pipes, answer with its pid, and then with its exit code."""
    on_terminate = signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the script's exit must still be told
    while descriptors := channel.receive():
        if (pid := os.fork()) == 0:
            signal.signal(signal.SIGTERM, on_terminate)
            channel.discard()
            for generator in unseeded:
                generator.seed()
            _become_script(*(descriptor.detach() for descriptor in descriptors))
        for descriptor in descriptors:
            descriptor.close()
        channel.send(pid)
        channel.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _become_script(channel: int, stdout: int, stderr: int) -> NoReturn:
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    script_process.main(channel)
