"""What a function can get at: the user's modules and functions, and installed modules."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from isolate._state.pickles.parcel import is_importable, module_of
from isolate._state.pickles.pickling import SCALARS, Pickler
from isolate._state.text import code
from isolate._system import origins

from .places import attributes

_DEFINITIONS = (type, FunctionType, ModuleType)
_DYNAMIC = frozenset({"import_module", "__import__"})
_MOST = 20_000


class Reach:
    """Everything that loading some objects brings along."""

    def __init__(self) -> None:
        self.installed: set[str] = set()
        self.modules: set[str] = set()  # the user's
        self.functions: list[FunctionType] = []
        self._seen: dict[int, Any] = {}
        self._kinds: dict[str, str] = {}
        self._widened = 0
        self._instances: list[type] = []

    def add(self, objects: Iterable[Any]) -> None:
        stack = list(objects)
        while stack and len(self._seen) < _MOST:
            if id(obj := stack.pop()) in self._seen:
                continue
            self._seen[id(obj)] = obj
            name = module_of(obj)
            if type(obj) is FunctionType and name in self.modules:  # the usual case
                self.functions.append(obj)
            elif (kind := self._kind(name)) == "installed":
                self.installed.add(name)
            elif kind == "own":
                if isinstance(obj, FunctionType):
                    self.functions.append(obj)
                elif isinstance(obj, (type, ModuleType)):
                    for value in list(vars(obj).values()):
                        if issubclass(type(value), _DEFINITIONS):
                            stack.append(value)
                        elif type(value) not in SCALARS:
                            self._instances.append(type(value))
                if isinstance(obj, ModuleType):
                    self.modules.update([name] if name != "__main__" and is_importable(obj) else [])
                elif name != "__main__" and _found_by_name(obj, name):
                    stack.append(sys.modules[name])

    def widen(self) -> None:
        """Add the user's modules that the code may import as it runs, or whose objects it holds."""
        while self._widened < len(self.functions) or self._instances:
            functions, self._widened = self.functions[self._widened :], len(self.functions)
            names = {name for fn in functions for name in imported_by(fn)}
            names.update(name.rpartition(".")[0] for name in self.modules)
            if not all(_DYNAMIC.isdisjoint(code.names(fn.__code__)) for fn in functions):
                names.update(list(sys.modules))
            kinds, self._instances = list({id(kind): kind for kind in self._instances}.values()), []
            self.add(kind for kind in kinds if self._kind(module_of(kind)) == "own")
            self.add(sys.modules[name] for name in names if self._kind(name) == "own" and name != "__main__")

    def _kind(self, name: str) -> str:
        if name not in self._kinds:
            installed = name in sys.modules and origins.is_installed(name)
            self._kinds[name] = "installed" if installed else "own" if origins.is_own(name) else ""
        return self._kinds[name]


def met_by(pickler: Pickler) -> list[Any]:
    return [*pickler.referenced, *(obj for _, obj in pickler.definitions)]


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
    while stack and len(seen) < _MOST:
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
            stack += [*obj.__bases__, *vars(obj).values()] if own(obj.__module__) else []
        elif kind in (dict, list, tuple):
            stack += (obj.values() if kind is dict else obj) if len(obj) <= 64 else ()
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


def _found_by_name(obj: Any, module: str) -> bool:
    return vars(sys.modules[module]).get(getattr(obj, "__qualname__", "").partition(".")[0]) is obj
