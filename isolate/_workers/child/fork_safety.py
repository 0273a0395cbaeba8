"""Telling whether an import has left something that forks would lose, or would have to share."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import random
import signal
import socket
import stat
import sys
import time
import weakref
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import psutil

from isolate._system import origins, processes, tree

from . import patches
from .preloading import ImportCheck

_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)


class ForkCheck(ImportCheck):
    """Compares this process after an import with what it is now.

    `own_threads` are native ids that the import is not blamed for. `unseeded` gains the generators
    that it makes without a seed, which each fork must seed anew.
    """

    def __init__(
        self,
        own_threads: Collection[int],
        frameworks: Collection[str],
        unseeded: weakref.WeakSet[random.Random],
    ) -> None:
        self._unseeded = unseeded
        self._threads = {os.getpid(), *own_threads}
        self._frameworks = frameworks
        self._files = _open_files()
        self._children = _children()
        self._on_child_exit = signal.getsignal(signal.SIGCHLD)
        self._folders: list[tuple[str, str, bool]] = []  # who made each, and whether it is a temporary one
        self._hooked: set[str] = set()  # packages with an exit hook

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with patches.noting_unseeded(self._unseeded), patches.noting_calls(self._note):
            yield

    def _note(self, kind: str, path: Any) -> None:
        frame: Any = sys._getframe(2)
        temporary = frame.f_globals.get("__name__") == "tempfile"
        while frame and not origins.is_third_party(frame.f_globals.get("__name__") or "builtins"):
            frame = frame.f_back
        author = origins.top(frame.f_globals["__name__"]) if frame else ""
        if kind == "hook":
            self._hooked.add(author)
        elif author not in self._frameworks:  # theirs are caches, made to be shared between processes
            self._folders.append((author, os.fsdecode(path), temporary))

    def problem(self) -> str:
        if problem := super().problem():
            return problem
        if any(signal.getitimer(timer)[0] for timer in _TIMERS):
            return "sets a timer"
        if signal.getsignal(signal.SIGCHLD) is not self._on_child_exit:  # how a template hears of its workers
            return "handles SIGCHLD"
        if any(map(processes.is_alive, _children() - self._children)):
            return "starts a process"
        if any(
            (own or author in self._hooked) and os.path.isdir(path) for author, path, own in self._folders
        ):
            return "makes a scratch folder"
        if self._kept_a_file():
            return "keeps a file or a connection open"
        threads = self._started_threads()
        return f"starts a thread ({', '.join(sorted(threads))})" if threads else ""

    def _kept_a_file(self) -> bool:
        # Workers would share its position and its buffer. Only Python's files count: the C library
        # keeps some open harmlessly, such as a cache of user names.
        if not _python_has_open(new := _open_files() - self._files):
            return False
        gc.collect()  # it may only have been forgotten in a cycle
        return _python_has_open(new)

    def _started_threads(self) -> set[str]:
        if not self._other_threads():
            return set()
        # Fork-safe pools, such as OpenBLAS's, stand down at a fork. Whatever is left is not one of them.
        if (pid := os.fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)
        for _ in range(20):  # a joined thread stays listed for a moment
            if not self._other_threads():
                break
            time.sleep(0.005)
        return self._other_threads()

    def _other_threads(self) -> set[str]:
        names = set()
        for thread in set(map(int, os.listdir("/proc/self/task"))) - self._threads:
            with contextlib.suppress(OSError):  # ended since
                names.add(Path(f"/proc/self/task/{thread}/comm").read_text(errors="replace").strip())
        return names


def _children() -> set[int]:
    found = tree.own_children()
    return {child.pid for child in psutil.Process().children()} if found is None else found


def _open_files() -> set[int]:
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # closed since
            mode = os.fstat(int(fd)).st_mode
            # The thread that gathers huge pages reads from these two.
            if not os.readlink(f"/proc/self/fd/{fd}").startswith(("/proc/", "/sys/")):
                found.update([int(fd)] if stat.S_ISREG(mode) or stat.S_ISSOCK(mode) else [])
    return found


def _python_has_open(fds: set[int]) -> bool:
    for obj in gc.get_objects() if fds else ():
        if (type(obj) is io.FileIO and not obj.closed) or issubclass(type(obj), socket.socket):
            if obj.fileno() in fds:
                return True
        elif type(obj).__module__ == "sqlite3" and type(obj).__name__ == "Connection":
            return True
    return False
