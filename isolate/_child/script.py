"""Making a forked worker begin and end as `python train.py` would."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import gc
import io
import os
import stat
import sys
import threading
import traceback
import types
from typing import NoReturn

from .._host import origins, tree
from .._wire.messages import Script
from .._wire.orders import EXIT_CHILDLESS


def enter(script: Script) -> None:
    sys.argv[:] = script.argv
    sys.path[:] = script.path
    if script.folder:
        with contextlib.suppress(FileNotFoundError):  # on another machine
            os.chdir(script.folder)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(script.main, __builtins__=sys.modules["builtins"])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.line_buffering:
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    tree.libc.fflush(None)


def files_open_for_writing() -> set[tuple[int, int]]:
    """Return each one's descriptor and inode."""
    found = set()
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the listing's own
            info, mode = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
            if mode != os.O_RDONLY and stat.S_ISREG(info.st_mode) and info.st_nlink:
                found.add((fd, info.st_ino))
    return found


def leave(inherited: set[tuple[int, int]]) -> NoReturn:
    """Wait for threads and run exit hooks, as a script's exit does.

    The rest of the interpreter's shutdown takes up to a second with a framework loaded, so it is
    skipped unless it has something to finish: a file, or an object of the user's with `__del__`.
    """
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
    flush_output()
    objects = gc.get_objects()  # only those made since the fork: the template froze the rest
    kinds = set(map(type, objects))
    streams = [obj for obj in objects if type(obj) in (io.TextIOWrapper, io.BufferedWriter)]
    del objects
    authors = {base.__module__ for kind in kinds for base in kind.__mro__ if "__del__" in vars(base)}
    if files_open_for_writing() - inherited or any(map(origins.is_own, authors)):
        del streams
        gc.unfreeze()  # or what a preloaded module holds would never be finalized
        raise SystemExit
    for stream in streams:  # pipes and sockets
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        os._exit(EXIT_CHILDLESS if sys.platform == "linux" else 0)
    os._exit(0)
