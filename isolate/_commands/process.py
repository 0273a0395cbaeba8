"""A running command's process: starting it, passing on what it says, and ending it."""

from __future__ import annotations

import contextlib
import functools
import os
import selectors
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from isolate._errors import PACKAGE_FOLDER
from isolate._system import is_portable, pipes, processes, stacks, tree
from isolate._workers.wire import orders
from isolate._workers.wire.blob import Descriptor
from isolate._workers.wire.channel import Channel
from isolate._workers.wire.frames import WatchedEnd

from .output import Output
from .script_server import ScriptServer
from .scripts import PythonScript

_PACE = 0.1  # between looks at a process whose children hold its pipes open
# After the exit, a filter such as `tee` may still have lines to pass on, and a daemon may never close the pipes.
# So reading ends at a silence whose length, in seconds, depends on the time since the exit.
_SILENCES = {0.0: 2.0, 10.0: 0.25, 60.0: 0.0}
_DOUBT = 0.3  # how long a program's exit may be ahead of our own SIGTERM
_OF_SIGTERM = (-signal.SIGTERM, 128 + signal.SIGTERM)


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
        return None if self._code is None and processes.is_alive(self.pid) else self.wait()

    def wait(self) -> int:
        if self._code is None:
            code = self._channel.receive()
            self._code = -signal.SIGKILL if code is None else code
        return self._code


class Process:
    """Use one of the `start` methods, and then `follow`."""

    _started: _Started

    def __init__(self, owner: contextlib.ExitStack, output: Output, stop_timeout: float | None) -> None:
        self.channel: WatchedEnd | None = None  # to a Python script
        self._owner, self._output = owner, output
        self._theirs = [output.stdout, output.stderr]
        self._is_standing_in = False
        self._grace = tree.GRACE if stop_timeout is None else stop_timeout
        self._ending: threading.Thread | None = None
        self._sigterms: list[int] = []  # that the worker has had meanwhile
        self._began = time.monotonic()

    def start_program(
        self, words: Sequence[str], environment: Mapping[str, str], keep: Sequence[int] = ()
    ) -> None:
        self._begin(processes.start(words, environment, keep, **self._streams()))

    def start_interpreter(self, script: PythonScript, environment: Mapping[str, str]) -> None:
        path = [*script.path[1:], *sys.path, os.path.dirname(os.path.dirname(PACKAGE_FOLDER))]
        command = functools.partial(
            orders.command, script.flags, "isolate._commands.script_process", path=path
        )
        if is_portable():
            from isolate._workers.wire.pipes import start

            started, self.channel = start(command, environment, **self._streams())
            self._owner.callback(self.channel.close)
            self._begin(started)
        else:
            fd = self._connect().fd
            self.start_program(command([fd]), environment, [fd])

    def _streams(self) -> dict[str, Any]:
        return {"stdout": self._theirs[0].fd, "stderr": self._theirs[1].fd}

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
        self._owner.callback(self.end)
        for descriptor in self._theirs:
            descriptor.close()

    def ask_to_end(self) -> None:
        """It does not wait: a process that saves may print, and must be read."""
        if not self._ending and self._started.poll() is None:
            family = tree.family([self._started.pid])
            arguments = (lambda: family, self._grace, self._grace + 2)
            self._ending = threading.Thread(target=tree.end, args=arguments, daemon=True)
            self._ending.start()

    def end(self) -> None:
        self.ask_to_end()
        if self._ending:
            self._ending.join()
            self._started.poll()

    def follow(self, on_output: Callable[[int, bytes], None], on_message: Callable[[Any], None]) -> int:
        """Return the exit code. Each stream's last piece of output is empty."""
        with pipes.Selector() as selector:
            self._output.watch(selector)
            if channel := self.channel:
                selector.register(channel.socket, selectors.EVENT_READ)

            def listen(timeout: float) -> bool:
                ready = selector.select(timeout)
                for key, _ in ready:
                    if key.data:
                        for piece in self._output.read(selector, key.fd):
                            on_output(*piece)
                    elif channel:
                        _pass_on(channel, on_message)
                        if channel.ended:
                            selector.unregister(key.fd)
                return bool(ready)

            while (self._output.is_open or (channel and not channel.ended)) and self._started.poll() is None:
                listen(0.001 if channel and channel.flush() else _PACE)
            code = processes.exit_code(self._started.wait())
            self._read_on(listen, code)
        if channel:
            channel.expect_end()
            while not channel.ended and _pass_on(channel, on_message):
                pass
        for stream in (1, 2):
            on_output(stream, b"")
        return code

    def _read_on(self, listen: Callable[[float], bool], code: int) -> None:
        """After the exit. If it was told to stop, it may be a wrapper, which dies before what it ran has saved."""
        exited = heard = time.monotonic()
        # Only a Python script says that it had a SIGTERM. Another program may exit with 0, and ours is the only sign.
        doubt = 0 if self.channel else min(_DOUBT, 10 * (exited - self._began))
        deadline = exited + (tree.SPREAD if code in _OF_SIGTERM else doubt)
        while self._is_standing_in and not (self._sigterms or self._ending) and time.monotonic() < deadline:
            time.sleep(0.002)
        while self._output.is_open:
            if listen(_PACE):
                heard = time.monotonic()
            now = time.monotonic()
            is_saving = self._sigterms or (self._ending and self._ending.is_alive())
            silence = min(length for after, length in _SILENCES.items() if now - exited >= after)
            if now - heard >= silence and not is_saving:
                break

    def standing_in(self, stacks_fd: int) -> contextlib.AbstractContextManager[None]:
        """In a worker: show the process's stack for ours."""

        def show_stack() -> None:
            if not (self.channel and not self.channel.ended and stacks.request(self._started.pid)):
                os.write(stacks_fd, b"It is another program, which shows no stack.\n")

        self._is_standing_in = True
        return stacks.standing_in(stacks_fd, show_stack, self._sigterms)


def _pass_on(channel: WatchedEnd, on_message: Callable[[Any], None]) -> bool:
    has_come = channel.read()
    while channel.inbox:
        on_message(channel.inbox.popleft())
    return has_come
