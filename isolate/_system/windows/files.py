"""Files that several processes use at once."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import msvcrt
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from .kernel import call, is_loaded

assert sys.platform == "win32"

_T = TypeVar("_T")
SQLITE_WITHOUT_LOCKS = "win32-none"
_FAIL_IMMEDIATELY, _EXCLUSIVE = 1, 2
_ERROR_LOCK_VIOLATION = 33
_APPEND = 0x100084  # FILE_APPEND_DATA without FILE_WRITE_DATA, and the rights to wait and to stat
_SHARE_ALL = 7


def try_lock(fd: int, *, exclusive: bool) -> bool:
    """The lock lasts until the file is closed, or its process dies."""
    # An OVERLAPPED that names a byte far past the content, since nobody else can read a locked one.
    place = (ctypes.c_uint64 * 4)(0, 0, 1 << 30, 0)
    try:
        call(
            "LockFileEx", msvcrt.get_osfhandle(fd), _FAIL_IMMEDIATELY | _EXCLUSIVE * exclusive, 0, 1, 0, place
        )
    except OSError as error:
        if error.winerror != _ERROR_LOCK_VIOLATION:
            raise
        return False
    return True


def when_free(operation: Callable[[], _T]) -> _T:
    """Read or replace a file that another process may be replacing or reading. Windows refuses meanwhile."""
    for _ in range(40):
        with contextlib.suppress(PermissionError):
            return operation()
        time.sleep(0.005)
    return operation()


def anonymous() -> int:
    """Return the descriptor of a file that is deleted once it is closed."""
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def read_at(fd: int, size: int, offset: int) -> bytes:
    """Leave the position alone, which a writer shares."""
    if os.fstat(fd).st_size <= offset:
        return b""
    with mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as content:
        return content[offset : offset + size]


def append_only(fd: int) -> Callable[[], object]:
    """Returns how to undo it."""
    plain = os.fdopen(os.dup(fd), "wb", buffering=0)
    # O_APPEND only seeks before each write, so two processes would write over each other.
    handle = call("ReOpenFile", msvcrt.get_osfhandle(fd), _APPEND, _SHARE_ALL, 0)
    other = msvcrt.open_osfhandle(handle, os.O_APPEND)
    os.dup2(other, fd, inheritable=False)
    os.close(other)

    def undo() -> None:
        with plain:
            os.dup2(plain.fileno(), fd, inheritable=False)

    return undo


def open_for_writing() -> set[tuple[int, int]] | None:
    """Listing a process's handles can hang."""
    return None


def flush_c_streams() -> None:
    ctypes.cdll.ucrtbase.fflush(None)


def loaded_library(name: str) -> ctypes.CDLL:
    """Raises OSError unless this process has loaded it."""
    if not is_loaded(name):
        raise OSError(f"{name} is not loaded")
    return ctypes.CDLL(name)


def state_folder() -> Path:
    return Path(os.environ.get("LOCALAPPDATA") or Path.home(), "isolate")


def is_own_folder(folder: Path) -> bool:
    """Others cannot write to a user's profile."""
    return folder.is_dir()
