"""Where a module keeps its state: in globals, class attributes, and functions' defaults and closures.

A place is named by a path, which means the same in the caller and in a worker.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Iterator, MutableMapping
from types import CellType, FunctionType, ModuleType
from typing import Any

from .._host import origins
from .._wire.messages import Path
from .functions import is_the_scripts
from .pickling import SCALARS

MISSING: Any = type("Missing", (), {})()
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
        elif type(inner) not in SCALARS and _is_defined_at(inner, (*path, name)):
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


def with_identity(path: Path, value: Any, depth: int = 3) -> Iterator[tuple[Path, Any]]:
    """Yield the value and its parts, if it matters that whoever else holds them holds the same."""
    kind = type(value)
    if kind in SCALARS or issubclass(kind, (type, ModuleType, enum.Enum, tuple, frozenset)):
        return
    if kind is object or hasattr(kind, "__setitem__") or kind is set or attributes(value):
        yield path, value
        for name, part in (fields(value) or {}).items() if depth else ():
            yield from with_identity((*path, name), part, depth - 1)


def get(path: Path) -> Any:
    value: Any = sys.modules.get(path[0], MISSING)
    for step in path[1:]:
        value = _step(value, step)
    return value


def _step(holder: Any, step: Any) -> Any:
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
    if type(holder) is tuple:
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
