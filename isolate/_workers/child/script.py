"""Making a worker begin and end as `python train.py` would."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import sys
import threading
import traceback
import types
from collections.abc import Callable
from typing import Any, NoReturn

from isolate._errors import PACKAGE_FOLDER
from isolate._system import files, origins, processes
from isolate._workers.wire.messages import Script
from isolate._workers.wire.orders import EXIT_CHILDLESS


def enter(script: Script) -> None:
    sys.argv[:] = script.argv
    sys.path[:] = script.path
    if script.folder:
        with contextlib.suppress(FileNotFoundError):  # on another machine
            os.chdir(script.folder)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(script.main, __builtins__=sys.modules["builtins"])
    show_output_by_line()


def show_output_by_line() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.line_buffering:
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    files.flush_c_streams()


def _is_unfinished(inherited: set[tuple[int, int]] | None, is_own: Callable[[str], bool]) -> bool:
    """Flush what can be flushed, and tell whether there is more to do."""
    objects = gc.get_objects()  # only those made since the fork: the template froze the rest
    _flush_streams(objects)
    bases = {base for kind in set(map(type, objects)) for base in kind.__mro__ if "__del__" in vars(base)}
    has_files = inherited is None or not inherited.issuperset(files.open_for_writing() or ())
    return has_files or any(is_own(base.__module__) for base in bases)


def _close_archives() -> None:
    """Shutdown finalizes a cycle in no set order, and may close the file under an archive first."""
    _flush_streams(objects := gc.get_objects())  # finalizers may have written more
    # An archive may write to a compressed file as it closes.
    for obj in [*filter(_is_archive, objects), *filter(_is_compressed_file, objects)]:
        with contextlib.suppress(Exception):  # its own finalizer will say so
            obj.close()


def _is_archive(obj: Any) -> bool:
    finalizer = vars(type(obj)).get("__del__")
    closes = type(finalizer) is types.FunctionType and "close" in finalizer.__code__.co_names
    return closes and finalizer.__module__ in sys.stdlib_module_names


def _is_compressed_file(obj: Any) -> bool:
    return type(obj).__name__ in ("GzipFile", "BZ2File", "LZMAFile", "ZstdFile")


def _is_alone() -> bool:
    """Tell whether every other thread is one that we started, which runs nothing of the user's."""
    others = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    roots = [list(traceback.walk_stack(frame))[-1][0] for frame in others]
    return all(root.f_code.co_filename.startswith(PACKAGE_FOLDER) for root in roots)


def _flush_streams(objects: list[Any]) -> None:
    for stream in objects:
        if type(stream) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):  # closed already
                stream.flush()


def join_threads() -> None:
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    except BaseException:
        traceback.print_exc()


def abandon_threads() -> None:
    """Call it before `os._exit`, which ends other threads as suddenly as a signal does."""
    threading.excepthook = lambda _: None  # one whose GPU work is stopped raises
    processes.give_notice([os.getpid()])


def leave(
    inherited: set[tuple[int, int]] | None, let_go: Callable[[], None], code: int | None = None
) -> NoReturn:
    """Wait for threads and run exit hooks, as a script's exit does. `let_go` drops our hold on the user's objects.

    The rest of the interpreter's shutdown takes up to a second with a framework loaded, so it is
    skipped unless it has something to finish: a file, or an object of the user's with `__del__`.
    Without a `code`, the exit tells a template whether a child is left.
    """
    join_threads()
    try:
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
    if _is_unfinished(inherited, origins.is_own):
        own = set(filter(origins.is_own, list(sys.modules)))
        if _is_alone():  # no other thread would miss them
            let_go()
            for name in own:
                sys.modules.pop(name, None)
            gc.collect()  # finalizers run first, and find every global in place
            _close_archives()
        for name in own & sys.modules.keys():
            # A thread keeps the globals alive. Shutdown stops it, and then empties those modules that still exist.
            vars(sys.modules[name])["__module_itself__"] = sys.modules[name]
        if _is_unfinished(inherited, own.__contains__):
            gc.unfreeze()  # or what a preloaded module holds would never be finalized
            flush_output()
            raise SystemExit(code)
    flush_output()
    if not _is_alone():
        abandon_threads()
    if code is not None:
        os._exit(code)
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        os._exit(EXIT_CHILDLESS)
    os._exit(0)
