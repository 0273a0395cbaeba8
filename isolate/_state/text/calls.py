"""What the user's functions may call and import, going by the names in their code."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from isolate._state.values import SCALARS, attributes
from isolate._system import origins

from . import code

MOST_OBJECTS = 20_000  # that one search looks at
_MOST_ITEMS = 64  # of a container that may be a table of functions


def imported_by(fn: FunctionType) -> list[str]:
    if not (found := code.imports(fn.__code__)):
        return found
    package = fn.__globals__.get("__package__")
    return [importlib.util.resolve_name(name, package) for name in found if name[0] != "." or package]


def called_from(objects: Iterable[Any]) -> list[FunctionType]:
    """Return the user's functions that running these may call, going by the names in their code."""
    stack, called = list(objects), []
    seen: dict[int, Any] = {}
    own = functools.cache(origins.is_own)
    while stack and len(seen) < MOST_OBJECTS:
        if type(obj := stack.pop()) in SCALARS or id(obj) in seen:
            continue
        seen[id(obj)], kind = obj, type(obj)
        if kind is FunctionType and own(obj.__globals__.get("__name__")):
            called.append(obj)
            names = code.names(obj.__code__)
            values = [obj.__globals__[name] for name in names if name in obj.__globals__]
            values += [*code.closure(obj).values(), *map(sys.modules.get, imported_by(obj))]
            stack += _with_members(values, names)
        elif kind in (MethodType, staticmethod, classmethod):
            stack += [obj.__func__, getattr(obj, "__self__", None)]
        elif kind is functools.partial:
            stack += [obj.func, *obj.args, *obj.keywords.values()]
        elif kind is property:
            stack.append(obj.fget)
        elif issubclass(kind, type):
            if own(obj.__module__):
                stack += [*obj.__bases__, *vars(obj).values()]
        elif kind in (dict, list, tuple):
            if len(obj) <= _MOST_ITEMS:
                stack += obj.values() if kind is dict else obj
        elif not issubclass(kind, ModuleType):
            stack += [attributes(obj).get("__wrapped__"), kind]
    return called


def _with_members(values: list[Any], names: frozenset[str]) -> list[Any]:
    """Add what the user's modules among the values hold under those names."""
    opened: set[int] = set()
    for value in values:
        if type(value) is ModuleType and id(value) not in opened and origins.is_users(value.__name__):
            opened.add(id(value))
            values += [vars(value)[name] for name in names if name in vars(value)]
    return values
