"""A running command's process: starting it, passing on what it says, and ending it."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from .._child.script_server import ScriptServer
from .._errors import PACKAGE_FOLDER
from .._host import tree
from .._wire import orders
from .._wire.blob import Descriptor
from .._wire.channel import Channel
from .._wire.scripts import PythonScript

_PACE = 0.1  # between looks at a process whose children hold its pipes open
_PIPE_READ = 1 << 20


class _Started(Protocol):
    pid: int

    def poll(self) -> int | None: ...

    def wait(self) -> int: ...


class _Forked:
    """A child of the server's, which tells its exit."""

    def __init__(self, server: ScriptServer, descriptors: list[Descriptor]) -> None:
        self._channel = server.channel
        self._channel.send(descriptors)
        self._code: int | None = None
        if (pid := self._channel.receive()) is None:
            raise ChildProcessError("the process that starts scripts has died")
        self.pid: int = pid

    def poll(self) -> int | None:
        return None if self._code is None and tree.is_alive(self.pid) else self.wait()

    def wait(self) -> int:
        if self._code is None:
            code = self._channel.receive()
            self._code = -signal.SIGKILL if code is None else code
        return self._code


class Process:
    """Use one of the `start` methods, and then `follow`."""

    _started: _Started

    def __init__(self, owner: contextlib.ExitStack) -> None:
        self.channel: Channel | None = None  # to a Python script
        self._owner = owner
        pipes = [[Descriptor(end) for end in os.pipe()] for _ in range(2)]
        self._ours, self._theirs = [pipe[0] for pipe in pipes], [pipe[1] for pipe in pipes]
        for descriptor in (*self._ours, *self._theirs):
            owner.callback(descriptor.close)

    def start_program(
        self, words: Sequence[str], environment: Mapping[str, str], keep: Sequence[int] = ()
    ) -> None:
        stdout, stderr = (descriptor.fd for descriptor in self._theirs[:2])
        self._begin(subprocess.Popen(words, env=environment, stdout=stdout, stderr=stderr, pass_fds=keep))

    def start_interpreter(self, script: PythonScript, environment: Mapping[str, str]) -> None:
        fd = self._connect().fd
        path = [*script.path[1:], *sys.path, os.path.dirname(os.path.dirname(PACKAGE_FOLDER))]
        self.start_program(orders.command(script.flags, "script_process", [fd], path), environment, [fd])

    def start_fork(self, server: ScriptServer) -> None:
        self._begin(_Forked(server, [self._connect(), *self._theirs[:2]]))

    def _connect(self) -> Descriptor:
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours, blocking=False)
        self._owner.callback(self.channel.close)
        self._theirs.append(Descriptor(theirs.detach()))
        return self._theirs[-1]

    def _begin(self, started: _Started) -> None:
        self._started = started
        self._owner.callback(self._end)
        for descriptor in self._theirs:
            descriptor.close()

    def _end(self) -> None:
        if self._started.poll() is None:  # we were interrupted
            family = tree.family([self._started.pid])
            tree.end(lambda: family, grace=1.0, limit=3.0)
            self._started.poll()

    def follow(self, on_output: Callable[[int, bytes], None], on_message: Callable[[Any], None]) -> int:
        """Return the exit code. Each stream's last piece of output is empty."""
        with selectors.DefaultSelector() as selector:
            for stream, pipe in enumerate(self._ours, 1):
                selector.register(pipe.fd, selectors.EVENT_READ, stream)
            if channel := self.channel:
                selector.register(channel.socket, selectors.EVENT_READ, 0)
            code = None
            while selector.get_map() and code is None:
                code = self._started.poll()  # first: all that it wrote before then is read below
                if channel:
                    channel.flush()
                is_waiting = code is None and not (channel and channel.unsent)
                for key, _ in selector.select(_PACE if is_waiting else 0.001):
                    if key.data:
                        if data := os.read(key.fd, _PIPE_READ):
                            on_output(key.data, data)
                        else:
                            selector.unregister(key.fd)
                    elif channel:
                        while channel.read() and code is not None:
                            pass
                        while channel.inbox:
                            on_message(channel.inbox.popleft())
                        if channel.ended:
                            selector.unregister(key.fd)
        for stream in (1, 2):
            on_output(stream, b"")
        return self._started.wait()

    @contextlib.contextmanager
    def standing_in(self, stacks_fd: int) -> Iterator[None]:
        """In a worker: show the process's stack for ours, and outlive it when both are asked to end."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def show_stack(*_: object) -> None:
            if (
                self.channel
                and not self.channel.ended
                and tree.catches(self._started.pid, orders.STACK_SIGNAL)
            ):
                tree.send([self._started.pid], orders.STACK_SIGNAL)
            else:
                os.write(stacks_fd, b"It is another program, which shows no stack.\n")

        asked: list[int] = []
        faulthandler.unregister(orders.STACK_SIGNAL)
        signal.signal(orders.STACK_SIGNAL, show_stack)
        on_terminate = signal.signal(signal.SIGTERM, lambda number, _: asked.append(number))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, on_terminate)
            faulthandler.register(orders.STACK_SIGNAL, stacks_fd)
            if asked:
                signal.raise_signal(signal.SIGTERM)
