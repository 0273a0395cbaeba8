"""Where a module keeps its state: in globals, class attributes, and functions' defaults and closures.

A place is named by a path, which means the same in the caller and in a worker: ("config", "Model", "depth").
A path may end in state that the standard library hides, such as a function's cache (`pickles/hidden.py`).
`get` and `put` follow a path without running any of the user's code.

What a line of the program assigns is named by steps instead, which `follow` takes as that line would.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import sys
from collections.abc import MutableMapping
from contextvars import ContextVar
from logging import Logger
from types import CellType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

from isolate._state.pickles import hidden
from isolate._state.pickles.functions import is_the_scripts
from isolate._state.pickles.pickling import is_plain
from isolate._state.values import MISSING, SCALARS, attributes, is_namespace
from isolate._system import origins
from isolate._workers.wire.messages import Path
from isolate._workers.wire.pieces import LARGE

ROOT = -1  # the number of a value itself, among its parts
_DEEPEST = 12  # a function may be an attribute of itself
_PYTHONS_OWN = frozenset({*vars(ModuleType("")), "__builtins__", "__dict__", "__weakref__", "_abc_impl"})
_MOST_FIELDS = 200
_BAGS = ("argparse", "types")  # the modules of Namespace and SimpleNamespace


class Step(NamedTuple):
    kind: Literal["attribute", "item"]
    key: Any


Steps = tuple[Step, ...]


class ModuleVariable(NamedTuple):
    """Something in any module as the program spells it, such as `matplotlib.rcParams["font.size"]`."""

    module: str
    steps: Steps

    @property
    def name(self) -> str:
        return ".".join([self.module, *(str(step.key) for step in self.steps)])

    def value(self) -> Any:
        return functools.reduce(follow, self.steps, sys.modules[self.module])


def of_module(name: str) -> dict[Path, Any]:
    """Return the value in each of the module's places."""
    found: dict[Path, Any] = {}
    _add_namespace(attributes(sys.modules[name]), (name,), found, set())
    return found


def _add_namespace(namespace: Any, path: Path, found: dict[Path, Any], seen: set[int]) -> None:
    own_globals = attributes(sys.modules[path[0]])
    for name, value in list(namespace.items()):
        if type(name) is not str or name in _PYTHONS_OWN:
            continue
        kind, here = type(value), (*path, name)
        if kind is FunctionType and value.__globals__ is own_globals and value.__name__ == name:
            _add_function(value, here, found, seen)  # the usual case, spared the checks below
        elif kind is Logger and value.name == path[0]:
            continue
        elif kind in SCALARS or kind is ModuleType or not _add_if_defined(value, here, found, seen):
            is_data = len(path) == 1 or kind is FunctionType or not hasattr(kind, "__get__")
            if is_data and (name[:2] != "__" or name[-2:] != "__") and name.isidentifier():
                found[here] = value


def _add_if_defined(value: Any, path: Path, found: dict[Path, Any], seen: set[int]) -> bool:
    """Add the places within a class or a function that the module defines here, or the script's patch for it."""
    inner, inside = value, path
    if type(value) in (staticmethod, classmethod, property):
        step = "fget" if type(value) is property else "__func__"
        inner, inside = getattr(value, step), (*path, step)
    if is_the_scripts(inner):
        found[path] = value
        return True
    if type(inner) is not ContextVar and not _is_defined_at(inner, path):
        return False
    if inner is value:
        found.update(((*path, step), hidden.read(value, step)) for step in hidden.steps(value))
    _add_definition(inner, inside, found, seen)
    return True


def _is_defined_at(value: Any, path: Path) -> bool:
    if type(value) is FunctionType or issubclass(type(value), type):
        module, name = value.__module__, value.__qualname__
    else:  # what a decorator made of a function
        module, name = (attributes(value).get(key) for key in ("__module__", "__qualname__"))
    return bool(module == path[0] and isinstance(name, str) and name.rpartition(".")[2] == path[-1])


def _add_definition(value: Any, path: Path, found: dict[Path, Any], seen: set[int]) -> None:
    if id(value) in seen or isinstance(value, enum.EnumMeta):
        return
    seen.add(id(value))
    if issubclass(type(value), type):
        _add_namespace(vars(value), path, found, seen)
    elif type(value) is FunctionType and origins.is_own(value.__globals__.get("__name__")):
        _add_function(value, path, found, seen)
    elif "__wrapped__" in attributes(value):
        _add_definition(attributes(value)["__wrapped__"], (*path, "__wrapped__"), found, seen)


def _add_function(fn: FunctionType, path: Path, found: dict[Path, Any], seen: set[int]) -> None:
    for position, item in enumerate(fn.__defaults__ or ()):
        found[(*path, "__defaults__", position)] = item
    for name, item in fn.__kwdefaults__.items() if fn.__kwdefaults__ else ():
        found[(*path, "__kwdefaults__", name)] = item
    for position, cell in enumerate(fn.__closure__ or ()):
        content, here = _step(cell, "cell_contents"), (*path, "__closure__", position, "cell_contents")
        if type(content) is FunctionType and not is_the_scripts(content):
            _add_definition(content, here, found, seen)
        elif content is not MISSING and fn.__code__.co_freevars[position] != "__class__":
            found[here] = content
    if own := fn.__dict__:
        if len(path) < _DEEPEST:
            _add_namespace(own, path, found, seen)
        if "__wrapped__" in own:
            _add_definition(own["__wrapped__"], (*path, "__wrapped__"), found, seen)


def fields(value: Any) -> MutableMapping[Any, Any] | None:
    """Return the items of a small dict, or the attributes of a bag of settings. None for any other value."""
    kind = type(value)
    if issubclass(kind, dict):
        return value if len(value) <= _MOST_FIELDS and all(type(key) in SCALARS for key in value) else None
    is_bag = is_namespace(kind) and kind.__module__ in _BAGS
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
    if not is_plain(value) or sys.getsizeof(value) >= LARGE:
        return False
    if type(value) not in (dict, list, tuple):
        return True
    parts = value.values() if type(value) is dict else value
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


def follow(holder: Any, step: Step) -> Any:
    """Take one step of an assignment in the script, as its own line would."""
    kind, key = step
    if kind == "item":
        return holder[key]
    return vars(holder)[key] if isinstance(holder, type) and key in vars(holder) else getattr(holder, key)


def spelling(path: Path) -> str:
    return ".".join(step for step in path if isinstance(step, str) and step != "cell_contents")
