"""The template's parent. It imports nothing of the user's, so it is always awake.

If the caller dies or sends SIGHUP, it ends every process below it. If the template dies, it takes over
the template's workers, so that running trials go on and their exits are still reported.

Both hold SIGTERM back: when a job is stopped, they must outlast the trials that save.
"""

from __future__ import annotations

import io
import os
import signal
import socket
import sys
from typing import NoReturn

from isolate._system import processes, tree
from isolate._workers.wire.channel import Channel
from isolate._workers.wire.orders import TemplateDied

from . import template
from .reaper import Reaper


def main(fd: int, caller: int) -> NoReturn:
    os.set_inheritable(fd, False)
    channel = Channel(socket.socket(fileno=fd), blocking=True)
    _silence()
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM])
    tree.adopt_orphans()
    child = os.fork()
    if child == 0:
        template.serve(channel)
    reaper = Reaper(channel)
    asked: list[int] = []
    signal.signal(signal.SIGHUP, lambda number, _: asked.append(number))
    # The socket is no sign of life: a process that the caller forked may hold it open.
    while os.getppid() == caller and not asked:
        if child and (ended := os.waitpid(child, os.WNOHANG | os.WUNTRACED))[0]:
            if os.WIFSTOPPED(ended[1]):
                os.kill(child, signal.SIGKILL)
                continue
            child = 0
            reaper.workers.update(processes.children_now()(os.getpid()))
            channel.send(TemplateDied(os.waitstatus_to_exitcode(ended[1]), list(reaper.workers)))
        if not child:
            reaper.reap()
            if reaper.is_idle:
                break
        reaper.wait(0.5)
    reaper.end_everything()
    os._exit(0)


def _silence() -> None:
    # These objects stay in every worker, with the trial's pipes underneath.
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
