"""Finding the variable that keeps a function from being sent."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from isolate._backend import Backend
from isolate._state.text.code import global_names
from isolate._system import origins
from isolate._text import brief, one_line, shorten

from .pickling import Pickler, is_plain

_MOST_CHILDREN = 10_000
_DEEPEST = 50


def describe_fault(variables: Mapping[str, Any], backends: Sequence[Backend], error: Exception) -> str:
    """Name the variable at fault, the path to it, and the fix."""
    path, children = "", iter(variables.items())
    trail: dict[int, Any] = {}  # what we came through; left out of later tries, or cycles would all fail
    while len(trail) < _DEEPEST:
        suspects = ((step, child) for step, child in children if not is_plain(child, 1))
        for step, child in itertools.islice(suspects, _MOST_CHILDREN):
            if problem := _problem(child, backends, trail):
                path, error, trail[id(child)] = path + step, problem, child
                children = _safely(_children(child))
                break
        else:
            break
    reason = shorten(one_line(f"{type(error).__name__}: {error}"), 300)
    if not trail:
        return f"{' or '.join(variables)} cannot be sent to a trial's process ({reason})."
    if " -> global get_ipython" in path:
        return (
            f"{one_line(path).partition(' -> global get_ipython')[0]} uses a notebook's !command or %magic, "
            "which cannot run in a trial's process. Use plain Python, such as subprocess.run."
        )
    culprit, path = list(trail.values())[-1], one_line(path)
    for library in [obj for obj in trail.values() if _is_a_librarys(obj)][:1]:
        # Its wrapper travels by value, with globals that the user has never seen.
        return (
            f"{library.__code__.co_name}() of {library.__globals__['__name__']} cannot be sent to a trial's process.\n"
            f"  Path: {shorten(path, 500)}\n  Reason: {reason}\n  Fix: Apply that decorator or wrapper inside the "
            "function, or move what it wraps to a module that the script imports."
        )
    name = shorten(path.rpartition(" -> ")[2], 100)
    return (
        f"{name} (of type {type(culprit).__name__}) cannot be sent to a trial's process.\n"
        f"  Path: {shorten(path, 500)}\n  Reason: {reason}\n  Fix: {_fix(culprit, error, path)}"
    )


def _is_a_librarys(obj: Any) -> bool:
    return isinstance(obj, FunctionType) and origins.is_installed_path(obj.__code__.co_filename)


def _fix(culprit: Any, error: Exception, path: str) -> str:
    """`path` says how the value would travel, and so where else it could be made."""
    if path.startswith(("point ", "arguments", "keywords")):
        instead = "pass a name or the settings for it, and have the function create it"
    elif path.startswith("initargs"):
        instead = "pass the settings for it, and have the initializer create it"
    elif path.startswith("initializer"):
        instead = "create it inside the initializer"
    else:
        instead = "create it inside the function"
    kind = type(culprit)
    if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
        return f"It is nested too deeply. Flatten it, or {instead}."
    if isinstance(culprit, io.IOBase):
        return "Pass the file's path and open it inside the function, or return the data and write it here."
    if str(kind.__module__).startswith("multiprocessing."):
        return "Only this process's children can share it. Get one from multiprocessing.Manager(), or return values."
    if isinstance(culprit, Iterator):
        return f"Make a list of it, or {instead}."
    if isinstance(culprit, ModuleType):
        return "Import it inside the function, so that each process has its own."
    if kind.__module__ == "_thread" and "lock" in kind.__name__.lower():
        return f"Leave it out, or {instead}: each trial is a process, so a thread lock cannot guard one from another."
    if isinstance(culprit, (type, FunctionType)):
        return "Define it in a module that the script imports. Trials then import it, and nothing is copied."
    shared = ", or in initializer=" if instead.endswith("the function") else ""
    return f"{instead.capitalize()}{shared}, so that each process has its own."


def _problem(obj: Any, backends: Sequence[Backend], skipped: Collection[int]) -> Exception | None:
    class Probe(Pickler):
        def persistent_id(self, part: Any) -> int | None:
            return 0 if id(part) in skipped else None

    try:
        Probe(SimpleNamespace(write=lambda data: None), backends, buffer_callback=lambda _: False).dump(obj)
    except Exception as error:
        return error
    return None


def _safely(children: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    with contextlib.suppress(Exception):  # looking into an object can run its own code
        yield from children


def _children(obj: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(obj, FunctionType):
        for name in sorted(global_names(obj.__code__) & obj.__globals__.keys()):
            yield f" -> global {name}", obj.__globals__[name]
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                yield f" -> variable {name}", cell.cell_contents
        positional = reversed(obj.__code__.co_varnames[: obj.__code__.co_argcount])
        defaults = dict(zip(positional, reversed(obj.__defaults__ or ()), strict=False))
        for name, value in {**defaults, **(obj.__kwdefaults__ or {})}.items():
            yield f" -> default of {name}", value
    elif isinstance(obj, MethodType):
        yield " -> self", obj.__self__
        yield "", obj.__func__
    elif isinstance(obj, functools.partial):
        yield from ((".func", obj.func), (".args", obj.args), (".keywords", obj.keywords))
    elif isinstance(obj, (staticmethod, classmethod)):
        yield "", obj.__func__
    elif isinstance(obj, property):
        yield "", obj.fget
    elif isinstance(obj, Mapping):
        yield from ((f"[{brief(key)}]", value) for key, value in obj.items())
    elif isinstance(obj, (list, tuple, set, frozenset, deque)):
        yield from ((f"[{position}]", value) for position, value in enumerate(obj))
    if isinstance(obj, io.IOBase):
        return
    for name, value in _state(obj).items():
        if name not in ("__dict__", "__weakref__", "_abc_impl"):
            yield f".{name}", value
    for cls in obj.__bases__ if isinstance(obj, type) else [type(obj)]:
        yield f" -> class {cls.__name__}", cls


def _state(obj: Any) -> Mapping[str, Any]:
    """Return the attributes that travel. One that `__getstate__` leaves out is not at fault."""
    if isinstance(getattr(type(obj), "__getstate__", None), FunctionType):
        state = obj.__getstate__()
        if isinstance(state, dict):
            return state
    members = (item for cls in type(obj).__mro__ if "__slots__" in vars(cls) for item in vars(cls).items())
    slots = {name: getattr(obj, name, None) for name, kind in members if type(kind) is MemberDescriptorType}
    return {**getattr(obj, "__dict__", {}), **slots}
