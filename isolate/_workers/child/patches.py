"""Every change that isolate makes to the standard library. All are in templates and workers, none in the caller."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import importlib
import io
import os
import random
import signal
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

from isolate._state.pickles import parcel


def guard_environment(allowed: Callable[[Any, Any], bool], pinned: Collection[str]) -> None:
    """Make each change to a variable only if `allowed(name, value)`. None stands for removing it."""
    putenv, unsetenv = os.putenv, os.unsetenv

    class Guarded(os._Environ):  # type: ignore[type-arg]
        def __setitem__(self, name: Any, value: Any) -> None:
            if allowed(self.encodekey(name), self.encodevalue(value)):
                super().__setitem__(name, value)

        def __delitem__(self, name: Any) -> None:
            if name not in self or allowed(name, None):
                super().__delitem__(name)

        def clear(self) -> None:  # libraries do this to put a saved copy back, and mean no pinned variable
            for name in [name for name in self if os.fsdecode(name) not in pinned]:
                del self[name]

    for variables in (os.environ, getattr(os, "environb", os.environ)):
        variables.__class__ = Guarded
    os.putenv = lambda name, value: putenv(name, value) if allowed(name, value) else None
    os.unsetenv = lambda name: unsetenv(name) if allowed(name, None) else None


def watch_sigterm(notice: Callable[[], None]) -> None:
    """Call `notice` before any handler of SIGTERM, which may well end the trial as if it had finished.

    Each handler that is set runs once, so that a second SIGTERM cannot cut in on its save.
    """
    native: Any = sys.modules["_signal"]  # `signal` looks its functions up here at each call
    set_handler, get_handler, pid = native.signal, native.getsignal, os.getpid()

    class Noticing:
        def __init__(self, handler: Callable[..., Any]) -> None:
            self.handler, self._has_run = handler, False

        def __call__(self, *received: Any) -> None:
            if os.getpid() == pid:  # a forked child's signals are the trial's own business
                if self._has_run:
                    return
                self._has_run = True
                notice()
            self.handler(*received)

    def bare(handler: Any) -> Any:
        return handler.handler if type(handler) is Noticing else handler

    def setting(number: int, handler: Any) -> Any:
        is_watched = number == signal.SIGTERM and callable(handler)
        return bare(set_handler(number, Noticing(handler) if is_watched else handler))

    native.signal, native.getsignal = setting, lambda number: bare(get_handler(number))
    if callable(preloaded := get_handler(signal.SIGTERM)):
        setting(signal.SIGTERM, preloaded)


def watch_variables(notice: Callable[[str, types.FrameType], None]) -> None:
    """Call `notice(name, frame that asks)` whenever a variable is looked up."""

    class Noticing(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, name: Any) -> Any:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            if type(name) is str:
                notice(name, frame)
            return super().__getitem__(name)

    os.environ.__class__ = Noticing


def watch_managers_locks(
    when_imported: Callable[[str, Callable[[], None]], None], count: Callable[[int], None]
) -> None:
    """Call `count(1)` when a lock of a multiprocessing manager is taken, and `count(-1)` when it is released."""

    def watch() -> None:
        proxy = sys.modules["multiprocessing.managers"].AcquirerProxy
        call = proxy._callmethod

        def counting(self: Any, method: str, *args: Any) -> Any:
            answer = call(self, method, *args)
            count(-1 if method == "release" else int(method == "acquire" and answer is not False))
            return answer

        proxy._callmethod = counting

    when_imported("multiprocessing.managers", watch)


def watch_imports(notice: Callable[[str, str], None]) -> None:
    """Call `notice(module, importing file)` for every import, also of a module that is loaded already."""

    def watched(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(name: str, *args: Any, **kwargs: Any) -> Any:
            notice(name, sys._getframe(1).f_code.co_filename)
            return function(name, *args, **kwargs)

        return call

    builtins.__import__ = watched(builtins.__import__)
    importlib.import_module = watched(importlib.import_module)


def serve_spawned_children(when_imported: Callable[[str, Callable[[], None]], None]) -> None:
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
                f"multiprocessing.popen_{how}" in sys.modules
                for how in ("spawn_posix", "spawn_win32", "forkserver")
            )
            return parcel.reduce_by_value(obj) if defined and spawning else NotImplemented

        sys.modules["multiprocessing.reduction"].ForkingPickler.reducer_override = reducer_override

    when_imported("multiprocessing.spawn", skip_main)
    when_imported("multiprocessing.reduction", send_by_value)


def send_with_processes(when_imported: Callable[[str, Callable[[], None]], None], value: object) -> None:
    """Have each process that multiprocessing spawns unpickle `value` before its target."""

    def add() -> None:
        config = sys.modules["multiprocessing.process"].current_process()._config
        config[f"isolate {type(value).__name__}"] = value

    when_imported("multiprocessing.process", add)


def refuse_debugger(refuse: Callable[..., None]) -> None:
    """`breakpoint()` calls this too, unless PYTHONBREAKPOINT names another debugger or none."""
    vars(sys.modules["pdb"])["set_trace"] = refuse


def add_display(display: Callable[..., Any]) -> None:
    """Provide the built-in that IPython adds."""
    vars(builtins)["display"] = display


@contextlib.contextmanager
def noting_unseeded(found: weakref.WeakSet[random.Random]) -> Iterator[None]:
    """Find the generators that an import seeds from the system: forks would all draw the same from them."""
    seed = random.Random.seed

    def noting(self: random.Random, a: Any = None, version: int = 2) -> None:
        (found.add if a is None else found.discard)(self)
        seed(self, a, version)

    random.Random.seed = noting  # type: ignore[method-assign]
    try:
        yield
    finally:
        random.Random.seed = seed  # type: ignore[method-assign]


@contextlib.contextmanager
def noting_calls(note: Callable[[str, Any], None]) -> Iterator[None]:
    """Call `note(kind, path)` as an import makes a "folder" or registers an exit "hook"."""
    mkdir, register = os.mkdir, atexit.register
    active = True  # `from os import mkdir` outlasts the patch

    @functools.wraps(mkdir)
    def making(path: Any, *args: Any, **kwargs: Any) -> None:
        mkdir(path, *args, **kwargs)
        if active:
            note("folder", path)

    def registering(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if active:
            note("hook", None)
        return register(function, *args, **kwargs)

    os.mkdir, atexit.register = making, registering
    try:
        yield
    finally:
        os.mkdir, atexit.register, active = mkdir, register, False


@contextlib.contextmanager
def file_operations(
    opening: Callable[..., Any], making: Callable[..., Any], removing: Callable[..., Any]
) -> Iterator[None]:
    """Send these through the given functions, which get the real one first. `making` also gets the path's position."""
    import shutil

    routes: list[tuple[Any, str, Callable[..., Any], tuple[int, ...]]] = [
        *((module, "open", opening, ()) for module in (builtins, io)),
        *((os, name, making, (position,)) for name, position in (("mkdir", 0), ("symlink", 1))),
        *((os, name, removing, ()) for name in ("remove", "unlink", "rmdir", "rename", "replace")),
        (shutil, "rmtree", removing, ()),
    ]
    active = True  # `from shutil import rmtree` outlasts the patch

    class Routed:  # not a function, which a class would bind
        def __init__(self, real: Any, route: Callable[..., Any], extra: tuple[int, ...]) -> None:
            functools.update_wrapper(self, real)
            self._real, self._route = real, functools.partial(route, real, *extra)

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return (self._route if active else self._real)(*args, **kwargs)

    originals = [(module, name, getattr(module, name)) for module, name, _, _ in routes]
    for module, name, route, extra in routes:
        setattr(module, name, Routed(getattr(module, name), route, extra))
    try:
        yield
    finally:
        active = False
        for module, name, real in originals:
            setattr(module, name, real)


def spare_finalizers() -> None:
    """What imports registered with `weakref.finalize` must outlive each worker's exit."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
