"""Starting processes, finding those that they start, and ending them."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import psutil

MARK = "ISOLATE_TREE"  # a keeper's is 16 digits, and each of its workers adds 16 more
at_fork = os.register_at_fork
before_signal: list[Callable[[Collection[int]], None]] = []  # called with the processes that are to be ended


def start(
    words: Sequence[str],
    env: Mapping[str, str],
    keep: Sequence[int] = (),
    apart: bool = False,
    **streams: Any,
) -> subprocess.Popen[bytes]:
    """It inherits the handles in `keep`. If `apart`, Ctrl-C at the terminal does not reach it."""
    return subprocess.Popen(words, env=env, pass_fds=keep, start_new_session=apart, **streams)


def exit_code(code: int) -> int:
    """Return it as POSIX would tell it: negative for a signal."""
    return code


def exit_status(code: int) -> int:
    """Return what the parent sees of `sys.exit(code)`."""
    return code % 256


def is_alive(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        # A process shows as a zombie once its first thread is gone; the others may still hold the GPU.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def children_now() -> Callable[[int], Iterable[int]]:
    """Return a function that gives any process's children."""
    children = defaultdict(list)
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            children[psutil.Process(pid).ppid()].append(pid)
    return lambda pid: children.get(pid, ())


def send(pids: Iterable[int], *signals: int) -> None:
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            for number in signals:
                psutil.Process(pid).send_signal(number)


def give_notice(pids: Collection[int]) -> None:
    for prepare in before_signal:
        prepare(pids)


def ask_to_end(pids: Collection[int], to_save: bool = False) -> None:
    """With `to_save`, one that handles the signal is left as it is until then."""
    give_notice([pid for pid in pids if not (to_save and _handles_sigterm(pid))])
    send(pids, signal.SIGTERM, signal.SIGCONT)


def _handles_sigterm(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as file:
        caught = next((line.split()[1] for line in file if line.startswith(b"SigCgt:")), b"0")
        return bool(int(caught, 16) >> (signal.SIGTERM - 1) & 1)
    return False


def kill(pids: Collection[int]) -> None:
    give_notice(pids)
    send(pids, signal.SIGKILL)


def become_keeper() -> None:
    from multiprocess import resource_tracker

    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    resource_tracker.ensure_running()  # now, or it would count as a part of the first worker's tree


def become_worker() -> None:
    os.setsid()


def own_tree() -> set[int]:
    """In a worker: the other processes of its tree."""
    return set(_members(os.getpid(), os.environ.get(MARK, "none")))


def left_by_keeper(mark: str) -> list[int]:
    return _members(-1, mark)


def _members(session: int, mark: str) -> list[int]:
    found = []
    for pid in set(psutil.pids()) - {os.getpid(), 0}:
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(pid) == session or psutil.Process(pid).environ().get(MARK, "").startswith(mark):
                found.append(pid)
    return found


class Tree:
    """A spawned worker and all that it starts: its session, and whoever has inherited its mark.

    Make it just before the worker starts.
    """

    def __init__(self) -> None:
        self._mark = os.environ[MARK] = os.environ[MARK][:16] + os.urandom(8).hex()
        self._session = -1

    def adopt(self, pid: int) -> None:
        self._session = pid

    def members(self) -> list[int]:
        return _members(self._session, self._mark)

    def close(self) -> None:
        """It holds nothing."""
