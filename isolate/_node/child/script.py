"""Making a forked worker begin and end as `python train.py` would."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import itertools
import os
import sys
import threading
import traceback
import types
import weakref
from typing import Any, NoReturn

from ..._parts import origins, parcel, surroundings
from ..._parts.messages import Script
from .. import tree
from .imports import Imports
from .orders import EXIT_CHILDLESS

_FILE = io.IOBase.__base__ or io.IOBase  # the concrete class, for which issubclass is quick
_DEFINITIONS = (types.ModuleType, type, types.FunctionType)  # finalizers may still need these
_preloaded = (0, "")  # how many modules the template had, and the last of them


def enter(script: Script) -> None:
    global _preloaded
    _preloaded = len(sys.modules), next(reversed(sys.modules))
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
    surroundings.restore(script.state)


def serve_spawned_children(imports: Imports) -> None:
    """Let multiprocessing's spawn send the script's definitions by value, and not run the script again."""

    def skip_main() -> None:
        spawn: Any = sys.modules["multiprocessing.spawn"]
        prepare = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: {
            key: value for key, value in prepare(name).items() if not key.startswith("init_main_")
        }

    def send_by_value() -> None:
        def reducer_override(pickler: Any, obj: Any) -> Any:
            defined = isinstance(obj, (type, types.FunctionType)) and obj.__module__ == "__main__"
            # Forked children have the definitions already, so nothing changes until spawn is in use.
            spawning = any(
                f"multiprocessing.popen_{how}" in sys.modules for how in ("spawn_posix", "forkserver")
            )
            return parcel.reduce_by_value(obj) if defined and spawning else NotImplemented

        sys.modules["multiprocessing.reduction"].ForkingPickler.reducer_override = reducer_override

    imports.when_imported("multiprocessing.spawn", skip_main)
    imports.when_imported("multiprocessing.reduction", send_by_value)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 - runs for every trial, and suppress() costs more
            stream.flush()
        except Exception:
            pass
    tree.libc.fflush(None)


def leave() -> NoReturn:
    """Do what a script's exit does for threads, hooks, children and files.

    The interpreter's own shutdown is skipped: with a framework loaded it takes over a second.
    """
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        _close_files()
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            os._exit(EXIT_CHILDLESS if sys.platform == "linux" else 0)
        os._exit(0)


def _close_files() -> None:
    files = _open_files()
    _call_on_each(files, "flush")
    # Dropping the user's globals finishes what flushing cannot, such as an archive's index.
    threading.excepthook = lambda _: None  # daemon threads are about to lose their globals
    for name in {"__main__", *filter(origins.is_users, _added_modules())}:
        namespace = getattr(sys.modules.get(name), "__dict__", {})
        for key in reversed(list(namespace)):
            if not key.startswith("__") and not issubclass(type(namespace[key]), _DEFINITIONS):
                namespace[key] = None
    gc.collect()
    # An installed module may hold one still. Files such as gzip's write their end only when closed.
    _call_on_each([file for file in files if type(file()).__module__ != "_io"], "close")
    _call_on_each(files, "flush")


def _added_modules() -> list[str]:
    # From the end: even listing the template's modules would copy the page that each name is on.
    count, last = _preloaded
    tail = list(itertools.islice(reversed(sys.modules), max(0, len(sys.modules) - count + 1)))
    return tail if tail[-1:] == [last] else list(sys.modules)  # the trial has removed or moved some


def _open_files() -> list[weakref.ref[Any]]:
    objects = gc.get_objects()  # only those made since the fork: the template froze the rest
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, _FILE)}
    return [weakref.ref(obj) for obj in objects if type(obj) in kinds] if kinds else []


def _call_on_each(files: list[weakref.ref[Any]], method: str) -> None:
    for file in files:
        with contextlib.suppress(Exception):  # gone or closed already
            getattr(file(), method)()
