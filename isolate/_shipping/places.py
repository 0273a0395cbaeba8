"""Where a module keeps its state: in globals, class attributes, and functions' defaults and closures.

A place is named by a path, which means the same in the caller and in a worker.
"""

from __future__ import annotations

import ctypes
import enum
import sys
from collections.abc import Iterator, MutableMapping
from contextvars import ContextVar
from types import CellType, FunctionType, ModuleType
from typing import Any

from .._host import origins
from .._wire.messages import Path
from .._wire.pieces import LARGE
from . import hidden
from .functions import is_the_scripts
from .pickling import SCALARS, is_plain

MISSING: Any = type("Missing", (), {})()
ROOT = -1  # the number of a value itself, among its parts
_MOST_FIELDS = 200
_BAGS = ("argparse", "types")  # the homes of Namespace and SimpleNamespace


def attributes(obj: Any) -> Any:
    """Return an object's own attributes, without running any of its code."""
    try:
        return vars(obj) if issubclass(type(obj), type) else object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}


def of_module(name: str) -> Iterator[tuple[Path, Any]]:
    return _of_namespace(attributes(sys.modules[name]), (name,), set())


def _of_namespace(namespace: Any, path: Path, seen: set[int]) -> Iterator[tuple[Path, Any]]:
    for name, value in list(namespace.items()):
        if not isinstance(name, str) or not name.isidentifier() or name == "_abc_impl":
            continue
        inner, here = value, (*path, name)
        if type(value) in (staticmethod, classmethod, property):
            step = "fget" if type(value) is property else "__func__"
            inner, here = getattr(value, step), (*here, step)
        if is_the_scripts(inner):
            yield (*path, name), value
        elif type(inner) is ContextVar or (
            type(inner) not in SCALARS and _is_defined_at(inner, (*path, name))
        ):
            if inner is value:
                yield from (((*here, step), hidden.read(inner, step)) for step in hidden.steps(inner))
            yield from _of_definition(inner, here, seen)
        elif name[:2] != "__" or name[-2:] != "__":
            if len(path) == 1 or type(value) is FunctionType or not hasattr(type(value), "__get__"):
                yield (*path, name), value


def _is_defined_at(value: Any, path: Path) -> bool:
    if type(value) is FunctionType or issubclass(type(value), type):
        module, name = value.__module__, value.__qualname__
    else:  # what a decorator made of a function
        module, name = (attributes(value).get(key) for key in ("__module__", "__qualname__"))
    return bool(module == path[0] and isinstance(name, str) and name.rpartition(".")[2] == path[-1])


def _of_definition(value: Any, path: Path, seen: set[int]) -> Iterator[tuple[Path, Any]]:
    if id(value) in seen or isinstance(value, enum.EnumMeta):
        return
    seen.add(id(value))
    own = attributes(value)
    if issubclass(type(value), type):
        yield from _of_namespace(own, path, seen)
    elif type(value) is FunctionType and origins.is_own(value.__globals__.get("__name__")):
        if own:
            yield from _of_namespace(own, path, seen)
        yield from (((*path, "__defaults__", i), item) for i, item in enumerate(value.__defaults__ or ()))
        yield from (((*path, "__kwdefaults__", k), item) for k, item in (value.__kwdefaults__ or {}).items())
        for position, cell in enumerate(value.__closure__ or ()):
            content, here = _step(cell, "cell_contents"), (*path, "__closure__", position, "cell_contents")
            if type(content) is FunctionType and not is_the_scripts(content):
                yield from _of_definition(content, here, seen)
            elif content is not MISSING:
                yield here, content
    if "__wrapped__" in own:
        yield from _of_definition(own["__wrapped__"], (*path, "__wrapped__"), seen)


def fields(value: Any) -> MutableMapping[Any, Any] | None:
    """Return the parts of a dict or of a bag of settings. Other objects are handled only as a whole."""
    kind = type(value)
    if issubclass(kind, dict):
        return value if len(value) <= _MOST_FIELDS and all(type(key) in SCALARS for key in value) else None
    is_bag = kind.__name__.endswith("Namespace") and kind.__module__ in _BAGS
    if is_bag or (origins.is_own(kind.__module__) and not issubclass(kind, (type, enum.Enum))):
        return attributes(value) if kind.__dictoffset__ else None
    return None


def has_identity(value: Any) -> bool:
    """Tell whether it matters that whoever else holds the value holds the same one."""
    kind = type(value)
    if kind in SCALARS or issubclass(kind, (type, FunctionType, ModuleType, enum.Enum, tuple, frozenset)):
        return False
    if issubclass(kind, ctypes.Array):  # a window on memory, made for the pickle
        return False
    return kind in (object, set) or hasattr(kind, "__setitem__") or bool(kind.__dictoffset__)


def is_flat(value: Any) -> bool:
    """Tell a small value none of whose parts can change."""
    parts = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    if not is_plain(value) or sys.getsizeof(value) >= LARGE:
        return False
    return all(type(part) in SCALARS or (type(part) is tuple and is_flat(part)) for part in parts)


def get(path: Path) -> Any:
    value: Any = sys.modules.get(path[0], MISSING)
    for step in path[1:]:
        value = _step(value, step)
    return value


def _step(holder: Any, step: Any) -> Any:
    if step in hidden.STEPS and holder is not MISSING:
        return hidden.read(holder, step)
    if issubclass(type(holder), dict):
        return dict.get(holder, step, MISSING)
    if type(holder) is tuple:
        return holder[step] if type(step) is int and step < len(holder) else MISSING
    if type(holder) in (FunctionType, CellType, staticmethod, classmethod, property):
        try:
            return getattr(holder, step, MISSING)
        except ValueError:  # an empty cell
            return MISSING
    return attributes(holder).get(step, MISSING)


def put(path: Path, value: Any) -> None:
    holder, step = get(path[:-1]), path[-1]
    if step in hidden.STEPS:
        if (other := hidden.write(holder, step, value)) is not holder:
            put(path[:-1], other)
    elif type(holder) is tuple:
        put(path[:-1], (*holder[:step], value, *holder[step + 1 :]))
    elif issubclass(type(holder), dict):
        holder[step] = value
    elif issubclass(type(holder), (type, FunctionType, CellType)):
        setattr(holder, step, value)
    elif holder is not MISSING:
        attributes(holder)[step] = value


def follow(holder: Any, step: tuple[str, Any]) -> Any:
    """Take one step of an assignment in the script, as its own line would."""
    kind, key = step
    if kind == "item":
        return holder[key]
    return vars(holder)[key] if isinstance(holder, type) and key in vars(holder) else getattr(holder, key)


def spelling(path: Path) -> str:
    return ".".join(step for step in path if isinstance(step, str) and step != "cell_contents")
