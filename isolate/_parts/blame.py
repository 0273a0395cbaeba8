"""Finding the variable that keeps a function from being sent."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any

from .backend import Backend
from .code import global_names
from .pickling import Pickler
from .text import brief


def explain(variables: Mapping[str, Any], backends: Sequence[Backend], error: Exception) -> str:
    """Name the variable at fault, the path to it, and the fix."""
    steps: list[str] = []
    seen: set[int] = set()

    def search(children: Iterator[tuple[str, Any]]) -> list[Any] | None:
        """Descend to an object that fails by itself, backing out of cycles."""
        cyclic = False
        for step, child in itertools.islice(children, 10_000):
            if not _fails(child, backends):
                continue
            if id(child) in seen or len(steps) > 50:
                cyclic = True
                continue
            seen.add(id(child))
            steps.append(step)
            if (found := search(_children(child))) is not None:
                return found or [child]
            steps.pop()
            cyclic = True
        return None if cyclic else []

    found = search(iter(variables.items()))
    reason = f"{type(error).__name__}: {error}"
    if not found:
        return f"{' or '.join(variables)} cannot be sent to a trial's process ({reason})."
    path = "".join(steps)
    culprit = found[0]
    if isinstance(culprit, io.IOBase):
        fix = "Pass the file's path and open it inside the function, or return the data and write it here."
    elif isinstance(culprit, Iterator):
        fix = "Make a list of it, or create it inside the function."
    else:
        fix = "Create it inside the function, or in initializer=, so that each process has its own."
    return (
        f"{path.rpartition(' -> ')[2]} (of type {type(culprit).__name__}) cannot be sent to a trial's process.\n"
        f"  Path: {path}\n  Reason: {reason}\n  Fix: {fix}"
    )


class _Nowhere:
    def write(self, data: Any) -> None:
        pass


def _fails(obj: Any, backends: Sequence[Backend]) -> bool:
    try:
        Pickler(_Nowhere(), backends, buffer_callback=lambda buffer: False).dump(obj)
    except Exception:
        return True
    return False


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
    elif isinstance(obj, (list, tuple, set, frozenset)):
        yield from ((f"[{position}]", value) for position, value in enumerate(obj))
    if isinstance(obj, io.IOBase):
        return
    for name, value in getattr(obj, "__dict__", {}).items():
        if name not in ("__dict__", "__weakref__", "_abc_impl"):
            yield f".{name}", value
    for name in getattr(type(obj), "__slots__", ()):
        yield f".{name}", getattr(obj, name, None)
    for cls in obj.__bases__ if isinstance(obj, type) else [type(obj)]:
        yield f" -> class {cls.__name__}", cls
