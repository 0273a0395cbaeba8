"""Where functions that travel by value find their globals and their closures in a worker.

cloudpickle gives each its own copies. In the caller they are shared, and must be so in the trial.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Collection
from types import CellType, FunctionType
from typing import Any

namespaces: dict[str, dict[str, Any]] = {}  # of modules that the worker has no need to import
cells: dict[tuple[int, str], CellType] = {}  # by their ids and names in the caller
replaced: dict[tuple[str, str], Any] = {}  # what the script's assignments have displaced


class _ResultOf:
    """Pickles as the result of a call, made once in each pickle."""

    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class Sharing:
    """Adjusts what cloudpickle makes of the functions in one pickle."""

    def __init__(self, whole: Collection[str], returning: bool) -> None:
        self._whole = whole
        self._returning = returning
        self._cells: dict[int, Any] = {}

    def adjust(self, fn: FunctionType, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
        make, (code, namespace, name, defaults, empty), (attributes, slots), *rest = reduced
        module = fn.__globals__.get("__name__")
        if not self._returning and is_namespace_of(fn.__globals__, module):
            if module == "__main__" or module in self._whole:
                namespace = _ResultOf(_globals_of, (module,))
            else:
                namespace = _ResultOf(_stand_in_for, (namespace,))
            if module in self._whole:  # its state travels with the module
                slots["__globals__"] = {}
        variables = zip(code.co_freevars, fn.__closure__ or (), empty or (), strict=True)
        closure = tuple(
            self._cells.setdefault(
                id(cell), new if self._returning else _ResultOf(_cell, (id(cell), variable))
            )
            for variable, cell, new in variables
        )
        return make, (code, namespace, name, defaults, closure or None), (attributes, slots), *rest


def is_namespace_of(namespace: dict[str, Any], module: Any) -> bool:
    return getattr(sys.modules.get(module), "__dict__", None) is namespace


def is_the_scripts(value: Any) -> bool:
    return type(value) is FunctionType and is_namespace_of(value.__globals__, "__main__")


def reduce_displaced(definition: Any) -> Any:
    """Refer to a function that the script has put one of its own in place of."""
    module, name = definition.__module__, definition.__qualname__
    if module == "__main__" or is_the_scripts(definition):
        return NotImplemented
    found: Any = sys.modules.get(module) if isinstance(module, str) else None
    for step in name.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    return (_displaced, (module, name)) if is_the_scripts(found) else NotImplemented


def _displaced(module: str, name: str) -> Any:
    holder = importlib.import_module(module)
    return replaced.get((module, name)) or functools.reduce(getattr, name.split("."), holder)


@functools.cache
def sentinel(number: int) -> object:
    """Return the one object that stands for a script's `AUTO = object()`, in whichever pickle."""
    return object()


def _globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def _stand_in_for(namespace: dict[str, Any]) -> dict[str, Any]:
    return namespaces.setdefault(namespace["__name__"], namespace)


def _cell(number: int, variable: str) -> CellType:
    return cells.setdefault((number, variable), CellType())
