"""Files that several processes use at once."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

_T = TypeVar("_T")
SQLITE_WITHOUT_LOCKS = "unix-none"
_MFD_CLOEXEC = 1
libc = ctypes.CDLL(None)


def try_lock(fd: int, *, exclusive: bool) -> bool:
    """The lock lasts until the file is closed, or its process dies."""
    try:
        fcntl.flock(fd, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def when_free(operation: Callable[[], _T]) -> _T:
    """Read or replace a file that another process may be replacing or reading."""
    return operation()


def anonymous() -> int:
    """Return the descriptor of a file with no name, in memory where the system can do that."""
    # Through libc, since some builds of Python lack os.memfd_create.
    if hasattr(libc, "memfd_create") and (fd := int(libc.memfd_create(b"isolate", _MFD_CLOEXEC))) >= 0:
        return fd
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def read_at(fd: int, size: int, offset: int) -> bytes:
    """Leave the position alone, which a writer shares."""
    return os.pread(fd, size, offset)


def append_only(fd: int) -> Callable[[], object]:
    """Returns how to undo it."""
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_APPEND)
    return lambda: fcntl.fcntl(fd, fcntl.F_SETFL, flags)


def open_for_writing() -> set[tuple[int, int]] | None:
    """Return the descriptor and inode of each such file of this process; None if that cannot be told."""
    found = set()
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the listing's own
            info, mode = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
            if mode != os.O_RDONLY and stat.S_ISREG(info.st_mode) and info.st_nlink:
                found.add((fd, info.st_ino))
    return found


def flush_c_streams() -> None:
    libc.fflush(None)


def loaded_library(name: str) -> ctypes.CDLL:
    """Raises OSError unless this process has loaded it."""
    return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)


def state_folder() -> Path:
    # Not TMPDIR: two jobs of one user must meet in one place, and schedulers set it per job.
    return Path(f"/tmp/isolate-{os.getuid()}")


def is_own_folder(folder: Path) -> bool:
    info = folder.lstat()
    return info.st_uid == os.getuid() and stat.S_ISDIR(info.st_mode)
