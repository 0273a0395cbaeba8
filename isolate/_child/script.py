"""Making a forked worker begin and end as `python train.py` would."""

from __future__ import annotations

import atexit
import contextlib
import io
import os
import sys
import threading
import traceback
import types
from typing import Any, NoReturn

from .._host import tree
from .._shipping import parcel, surroundings
from .._wire.messages import Script
from .._wire.orders import EXIT_CHILDLESS
from . import finalizing
from .imports import ImportHook


def enter(script: Script) -> None:
    finalizing.note_preloaded()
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


def serve_spawned_children(imports: ImportHook) -> None:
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
        finalizing.close_files()
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            os._exit(EXIT_CHILDLESS if sys.platform == "linux" else 0)
        os._exit(0)
