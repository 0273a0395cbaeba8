"""The caller's side of one worker process: its channel, its output, and its end."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import selectors
import signal
from collections.abc import Callable, Collection, Sequence
from typing import Any

from isolate._system import files, pipes, processes, stacks, tree
from isolate._workers.wire.blob import Descriptor, memory_file
from isolate._workers.wire.frames import WatchedEnd
from isolate._workers.wire.sightings import ALIVE, SEEN, WAITING

from .learned_imports import learned_for
from .protocol import Event, Exited, Forked, Garbled, Output, Said
from .template_handle import TemplateKey
from .wire import messages

RERUN_VARIABLE = "ISOLATE_RERUN_FILE"  # a script that is refused a second run creates this file
KILL_LIMIT = 10.0  # a process that outlives SIGKILL this long is stuck in the kernel
_REPORT_LIMIT = 30.0  # for the parent of a dead process to say so; it may be stopped, or deep in an import
_PIPE_READ = 1 << 20
_READS = 16  # in one go: more than a socket holds, yet a chatty worker cannot keep us
_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)
# The outermost frames of a spawned worker.
_SPAWNING = re.compile(r'(?:  File ".*multiprocess.(?:process|spawn)\.py", .*\n)+(?=  File "<string>")')
_FRAME = re.compile(r'(?<=  File ")(.*)(", line .*)')
_ESCAPED = re.compile(r"\\(?:x[89a-f][0-9a-f]|u[0-9a-f]{4}|U000[0-9a-f]{5})")


def _as_written(frame: re.Match[str]) -> str:
    """faulthandler escapes what is not ASCII. A Windows path can look so by itself."""
    path, rest = (_ESCAPED.sub(lambda found: chr(int(found[0][2:], 16)), part) for part in frame.groups())
    return (frame[1] if path != frame[1] and os.path.exists(frame[1]) else path) + rest


def never_started(slot: int, rank: int, error: OSError) -> Exited:
    note = f"A process could not be started: {error}"
    return Exited(slot, rank, None, note=note, at_limit=error.errno in _LIMITS)


class WorkerHandle:
    def __init__(
        self,
        slot: int,
        setup: messages.Setup,
        first_messages: Sequence[object],
        template_key: TemplateKey,
        selector: selectors.BaseSelector,
        emit: Callable[[Event], None],
    ) -> None:
        """`first_messages` are sent as soon as there is a process."""
        self.slot, self.setup, self.template_key = slot, setup, template_key
        self.rank: int = setup.settings["rank"]
        self.visibility = {name: value for name, value in setup.pinned.items() if name.startswith("CUDA_")}
        self.pid: int | None = None
        self.finished = self.stuck = False
        self.asked_at: float | None = None
        self._grace = 0.0
        self._has_sigterm = False  # from anyone; a second one would run a handler again
        self._signalled = self._pressed = self._killed = False  # by us
        self._survivors: Collection[int] | None = None  # of its tree, once it has died of SIGTERM
        self._first_messages = first_messages
        self._selector, self._emit = selector, emit
        self._channel: WatchedEnd | None = None
        self._pipes: dict[int, Descriptor] = {}
        self._stacks: Descriptor | None = None
        self._stacks_read = 0

    def open(self, channel: WatchedEnd) -> list[Descriptor]:
        """Take over the connection to a new process, and return its stdout, stderr and file for stacks."""
        self._close()
        self._channel, theirs = channel, []
        self._selector.register(channel.socket, selectors.EVENT_READ, self._serve)
        for stream in (1, 2):
            read_end, write_end = map(Descriptor, pipes.output_pipe())
            self._pipes[stream] = read_end
            self._selector.register(read_end.fd, selectors.EVENT_READ, lambda s=stream: self._read_output(s))
            theirs.append(write_end)
        self._stacks = memory_file()
        return [*theirs, self._stacks]

    def forked(self, pid: int) -> None:
        # Nothing is sent before now, so a process that a dying template never reported runs no trial.
        if self.finished:
            return
        self.pid = pid
        self._emit(Forked(self.slot, self.rank, pid))
        for message in self._first_messages:
            self.send(message)
        self.setup, self._first_messages = self.setup._replace(rendezvous=None), ()

    def reassign(
        self, slot: int, setup: messages.Setup, run: messages.Run, emit: Callable[[Event], None]
    ) -> None:
        """Give a trial to a worker that was started without one."""
        self.slot, self.setup, self._first_messages, self._emit = slot, setup, (setup, run), emit
        if self.pid is not None:
            self.forked(self.pid)

    def not_started(self, error: OSError) -> None:
        if not self.finished:
            self._end(never_started(self.slot, self.rank, error))

    def send(self, message: Any) -> None:
        if self._channel and not self._channel.ended:
            self._channel.send(message)
            self._flush(self._channel)

    def _flush(self, channel: WatchedEnd) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if channel.flush() else 0)
        self._selector.modify(channel.socket, events, self._serve)

    def _serve(self) -> bool:
        """Pass on what has arrived. Return whether there may be more."""
        channel = self._channel
        if channel is None or channel.ended:
            return False
        self._flush(channel)
        more = all(channel.read() for _ in range(_READS))
        while channel.inbox:
            message = channel.inbox.popleft()
            if type(message) is messages.Imported:
                learned_for(self.setup.imports).learn(message.modules)
                continue
            if type(message) is messages.Stopping:
                self._got_sigterm()
                continue
            if type(message) is messages.Stale and message.package:
                learned_for(self.setup.imports).unlearn()
            elif type(message) in (messages.Returned, messages.Shown):  # what it printed came first
                self._read_output(1)
                self._read_output(2)
            self._emit(Said(self.slot, self.rank, message))
        if channel.ended:
            self._selector.unregister(channel.socket)
        if channel.garbled:
            self._emit(Said(self.slot, self.rank, Garbled(channel.garbled)))
        return more

    def _read_output(self, stream: int) -> None:
        if (pipe := self._pipes.get(stream)) and (data := pipes.read_output(pipe.fd, _PIPE_READ)) is not None:
            if data:
                self._emit(Output(self.slot, self.rank, stream, data))
            else:
                self._selector.unregister(pipe.fd)
                self._pipes.pop(stream).close()

    def request_stacks(self) -> None:
        if self.pid and not self.finished:
            stacks.request(self.pid)

    def stacks(self) -> str:
        """Return what faulthandler wrote since the last call."""
        if not self._stacks:
            return ""
        data, self._stacks_read = stacks.read(self._stacks.fd, self._stacks_read)
        if self.pid and not self.finished and processes.is_stopped(self.pid):
            return "The process is stopped (SIGSTOP), so it cannot show its stack."
        return _FRAME.sub(_as_written, _SPAWNING.sub("", data.decode(errors="replace")))

    def ask_to_end(self, children: tree.Children, now: float) -> None:
        if self.asked_at is None:
            self._begin_to_end(now, tree.GRACE)
            self._signal(children, now)

    def expect_sigterm(self, now: float) -> None:
        """Someone else is stopping the job. `pass_sigterm_on` is for a tree that their signal does not reach."""
        if self.asked_at is None:
            self._begin_to_end(now, tree.OUTSIDE_GRACE)

    def pass_sigterm_on(self, now: float) -> None:
        if self.asked_at is not None:
            self._signal(None, now, to_save=True)

    def _begin_to_end(self, now: float, default_grace: float) -> None:
        given = self.setup.job.stop_timeout
        self.asked_at, self._grace = now, default_grace if given is None else given
        if self.pid is None:
            self._has_sigterm = self._signalled = True
            self.gone(-signal.SIGTERM)  # if it is forked after all, it finds its channel closed

    def _signal(self, children: tree.Children | None, now: float, to_save: bool = False) -> None:
        if self.pid and not (self._has_sigterm or self.finished):
            self.asked_at, self._has_sigterm, self._signalled = now, True, True
            processes.ask_to_end(tree.family([self.pid], children), to_save)

    def _got_sigterm(self) -> None:
        if not self._has_sigterm:
            self._has_sigterm = True
            self._emit(Said(self.slot, self.rank, messages.Stopping()))

    def outlived(self, by: Collection[int]) -> None:
        self._survivors, self._pressed = by, False
        self._got_sigterm()

    def press(self, now: float, grace: float | None = None) -> None:
        """Take the next step of a teardown that has begun. `grace` cuts its own short."""
        if self.asked_at is None or self.pid is None or self.finished or not self._has_sigterm:
            return
        roots = [self.pid] if self._survivors is None else self._survivors
        overdue = now - self.asked_at - (self._grace if grace is None else grace)
        if overdue >= 0 and not self._pressed:
            self._pressed = True
            self._killed |= self._survivors is None and processes.is_alive(self.pid)
            processes.kill(tree.family(roots))
        elif overdue > KILL_LIMIT and any(map(processes.is_alive, roots)):
            self.gone(None, stuck=True)
        elif overdue > _REPORT_LIMIT:
            self.gone(None)

    def gone(self, code: int | None, *, stuck: bool = False, blameless: bool = False, note: str = "") -> None:
        if self.finished:
            return
        if self._channel and not stuck:
            self._channel.expect_end()
        while self._serve():
            pass
        self._read_output(1)
        self._read_output(2)
        if code == -signal.SIGTERM:
            self._got_sigterm()
        # A process that died of something else just before we asked is still the cause.
        killed = self._killed or (self._signalled and code == -signal.SIGTERM)
        self._end(Exited(self.slot, self.rank, code, self.stacks(), killed, stuck, blameless, note))

    def _end(self, end: Exited) -> None:
        self.finished, self.stuck = True, end.stuck
        self._close()
        with contextlib.suppress(OSError):
            os.unlink(self.setup.variables[RERUN_VARIABLE] or "")
            end = end._replace(reran=True)
        for ending in (ALIVE, WAITING, SEEN):
            with contextlib.suppress(OSError):
                files.when_free(functools.partial(os.unlink, self.setup.scratch + ending))
        self._emit(end)

    def _close(self) -> None:
        if self._channel:
            with contextlib.suppress(KeyError):
                self._selector.unregister(self._channel.socket)
            self._channel.close()
        for pipe in self._pipes.values():
            self._selector.unregister(pipe.fd)
            pipe.close()
        self._channel, self._pipes, self._stacks = None, {}, None
