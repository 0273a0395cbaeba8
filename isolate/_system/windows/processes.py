"""Starting processes, finding those that they start, and ending them."""

from __future__ import annotations

import _winapi
import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import psutil

from .conventions import is_batch_file
from .kernel import call

assert sys.platform == "win32"

MARK = "ISOLATE_TREE"
before_signal: list[Callable[[Collection[int]], None]] = []  # never called
_ENDED_BY_US = 0x10000  # as `multiprocess` marks it
_SIGNALS = {
    _ENDED_BY_US: signal.SIGTERM,
    0xC0000005: signal.SIGSEGV,  # access violation
    0xC00000FD: signal.SIGSEGV,  # stack overflow
    0xC000001D: signal.SIGILL,
    0xC0000094: signal.SIGFPE,
    0xC000013A: signal.SIGINT,
    0xC0000374: signal.SIGABRT,  # heap corruption
    0xC0000409: signal.SIGABRT,
}
_TERMINATE, _SET_QUOTA = 0x1, 0x100
_NO_CRASH_DIALOG = 0x8003
_PROCESS_IDS, _LIMITS = 3, 9  # classes of a job's information
_KILL_ON_JOB_CLOSE = 0x2000
_MOST_LISTED = 4096
_ended: deque[int] = deque()  # handles, which keep a pid from being given out again


def at_fork(**hooks: Callable[[], Any]) -> None:
    """Nothing forks here."""


def start(
    words: Sequence[str],
    env: Mapping[str, str],
    keep: Sequence[int] = (),
    apart: bool = False,
    **streams: Any,
) -> subprocess.Popen[bytes]:
    """It inherits the handles in `keep`. If `apart`, Ctrl-C at the console does not reach it."""
    if words[0] == sys.executable and sys.prefix != sys.base_prefix:
        # A virtual environment's python.exe only starts the real one, under another pid.
        program, env = sys._base_executable, {**env, "__PYVENV_LAUNCHER__": sys.executable}  # type: ignore[attr-defined]
    else:  # Windows itself would look beside our own Python first, and at our PATH
        program = shutil.which(words[0], path=env.get("PATH")) or words[0]
    for handle in keep:
        os.set_handle_inheritable(handle, True)
    return subprocess.Popen(
        _command_line(program, words[1:]),
        env=env,
        startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(keep)}),
        creationflags=(subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW) * apart,
        **streams,
    )


def _command_line(program: str, arguments: Sequence[str]) -> str:
    quoted = [subprocess.list2cmdline([word]) for word in (program, *arguments)]
    if is_batch_file(program):  # its %1 would end at one of these
        quoted = [re.sub(r'^(?!")(.*[,;=].*?)(\\*)$', r'"\1\2\2"', word) for word in quoted]
    return " ".join(quoted)


def exit_code(code: int) -> int:
    """Return it as POSIX would tell it: negative for a signal."""
    return -_SIGNALS[code] if code in _SIGNALS else code


def exit_status(code: int) -> int:
    """Return what the parent sees of `sys.exit(code)`."""
    return code


@contextlib.contextmanager
def _opened(pid: int, rights: int) -> Iterator[int]:
    handle = _winapi.OpenProcess(rights, False, pid)
    try:
        yield handle
    finally:
        _winapi.CloseHandle(handle)


def is_alive(pid: int) -> bool:
    # An exit code is there at once, but only the handle tells that its memory has been given back.
    with contextlib.suppress(OSError), _opened(pid, _winapi.SYNCHRONIZE) as process:
        return _winapi.WaitForSingleObject(process, 0) == _winapi.WAIT_TIMEOUT
    return False


def is_stopped(pid: int) -> bool:
    return False


def children_now() -> Callable[[int], Iterable[int]]:
    """Return a function that gives any process's children."""

    def children(pid: int) -> list[int]:
        # An orphan keeps its parent's pid, which may be ours by now. psutil tells those by their age.
        with contextlib.suppress(psutil.Error):
            return [child.pid for child in psutil.Process(pid).children()]
        return []

    return children


def give_notice(pids: Collection[int]) -> None:
    """Windows has no MPS, which is all that needs notice."""


def kill(pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(OSError), _opened(pid, _TERMINATE) as process:
            _winapi.TerminateProcess(process, _ENDED_BY_US)


def ask_to_end(pids: Iterable[int], to_save: bool = False) -> None:
    kill(pids)  # there is no gentler way to reach a process without a window


def become_keeper() -> None:
    """Its workers inherit this. A crashed one would otherwise wait for someone to click."""
    import msvcrt

    msvcrt.SetErrorMode(_NO_CRASH_DIALOG)


def become_worker() -> None:
    """Its job object does it all."""


def own_tree() -> set[int]:
    """In a worker: the other processes of its tree."""
    return set(_members(None)) - {os.getpid()}


def left_by_keeper(mark: str) -> list[int]:
    """Its job objects end with it."""
    return []


def _members(job: int | None) -> list[int]:
    listing = (ctypes.c_uint64 * (1 + _MOST_LISTED))()  # two counts, and then the pids
    with contextlib.suppress(OSError):  # if there are more, the first are listed all the same
        call("QueryInformationJobObject", job, _PROCESS_IDS, listing, ctypes.sizeof(listing), None)
    return list(listing[1 : 1 + (listing[0] >> 32)])


class Tree:
    """A spawned worker and all that it starts: a job object, which also ends them if the keeper dies."""

    def __init__(self) -> None:
        self._job = call("CreateJobObjectW", None, None)
        limits = (ctypes.c_uint64 * 18)(0, 0, _KILL_ON_JOB_CLOSE)  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        call("SetInformationJobObject", self._job, _LIMITS, limits, ctypes.sizeof(limits))

    def adopt(self, pid: int) -> None:
        self._process = _winapi.OpenProcess(_TERMINATE | _SET_QUOTA, False, pid)
        call("AssignProcessToJobObject", self._job, self._process)

    def members(self) -> list[int]:
        return _members(self._job)

    def close(self) -> None:
        _winapi.CloseHandle(self._job)
        # The caller may still act on the pid until it has heard of the exit.
        _ended.extend([self._process] if hasattr(self, "_process") else [])
        if len(_ended) > 64:
            _winapi.CloseHandle(_ended.popleft())
