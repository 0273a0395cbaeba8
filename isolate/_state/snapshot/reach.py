"""What a function can get at: the user's modules and functions, and installed modules."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from isolate._state.pickles.parcel import is_importable, module_of
from isolate._state.pickles.pickling import Pickler
from isolate._state.text import code
from isolate._state.text.calls import MOST_OBJECTS, imported_by
from isolate._state.values import SCALARS
from isolate._system import origins

_DEFINITIONS = (type, FunctionType, ModuleType)
_DYNAMIC = frozenset({"import_module", "__import__"})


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
        while stack and len(self._seen) < MOST_OBJECTS:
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
                    if name != "__main__" and is_importable(obj):
                        self.modules.add(name)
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

    def packages(self, called: Iterable[FunctionType]) -> set[str]:
        """Return the top-level packages that are in reach by now, or that these functions import as they run."""
        inside = (name for fn in called for name in imported_by(fn))
        return set(map(origins.top, (*self.installed, *self.modules, *inside)))

    def _kind(self, name: str) -> str:
        if name not in self._kinds:
            if name in sys.modules and origins.is_installed(name):
                self._kinds[name] = "installed"
            else:
                self._kinds[name] = "own" if origins.is_own(name) else ""
        return self._kinds[name]


def met_by(pickler: Pickler) -> list[Any]:
    return [*pickler.referenced, *(obj for _, obj in pickler.definitions)]


def _found_by_name(obj: Any, module: str) -> bool:
    return vars(sys.modules[module]).get(getattr(obj, "__qualname__", "").partition(".")[0]) is obj
