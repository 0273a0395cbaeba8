"""Where a call into an installed package may have left something. Whether it has, a clean import tells."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from isolate._state.text import code
from isolate._state.values import FILLABLE, SCALARS, attributes
from isolate._system import origins

from . import places
from .places import ModuleVariable, Step, Steps

_STORES = ("STORE_SUBSCR", "STORE_ATTR", "DELETE_SUBSCR")
_MOST_FUNCTIONS = 150
FILLS = ("append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear")


def touched_by(module: str, steps: Steps) -> set[ModuleVariable]:
    """`steps` lead from the module to what was called, perhaps through an object such as a registry."""
    package, found = origins.top(module), set[ModuleVariable]()
    with contextlib.suppress(Exception):
        holder = ModuleVariable(module, steps[:-1]).value()
        if steps[:-1]:
            found.update(within(module, steps[:-1], holder))
        for fn in _reached(places.follow(holder, steps[-1]), type(holder), package):
            its_module, names = fn.__globals__["__name__"], code.names(fn.__code__)
            for name in code.operands(fn.__code__, "STORE_GLOBAL"):
                found.add(ModuleVariable(its_module, (Step("attribute", name),)))
            if code.has(fn.__code__, *_STORES) or not names.isdisjoint((*FILLS, "setattr")):
                for name in names & fn.__globals__.keys():
                    if _is_fillable(value := fn.__globals__[name]) or _is_of(value, package):
                        found.update(within(its_module, (Step("attribute", name),), value))
    return found


def within(module: str, steps: Steps, value: Any) -> Iterator[ModuleVariable]:
    """Yield a container itself, or else the attributes that hold data."""
    if _is_fillable(value):
        yield ModuleVariable(module, steps)
        return
    for name, part in list(attributes(value).items()):
        if (
            isinstance(name, str)
            and not name.startswith("__")
            and (type(part) in SCALARS or _is_fillable(part))
        ):
            yield ModuleVariable(module, (*steps, Step("attribute", name)))


def _is_fillable(value: Any) -> bool:
    return issubclass(type(value), FILLABLE)


def _is_of(value: Any, package: str) -> bool:
    """Tell a class of the package's, or an instance of one."""
    kind = value if issubclass(type(value), type) else type(value)
    return origins.top(str(kind.__module__)) == package


def _reached(called: Any, owner: type, package: str) -> list[FunctionType]:
    """Return the package's functions that the call may lead to, the nearest first, going by names."""
    queue, functions = [called], dict[int, FunctionType]()
    for value in queue:
        value = getattr(value, "__func__", value)
        if issubclass(type(value), type):
            queue += [vars(value).get(name) for name in ("__init__", "__enter__")]
        if type(value) is not FunctionType or id(value) in functions:
            continue
        queue += code.closure(value).values()
        functions[id(value)] = value
        if len(functions) > _MOST_FUNCTIONS:
            break
        if origins.top(str(value.__globals__.get("__name__"))) == package:
            names = sorted(code.names(value.__code__))
            near = [value.__globals__[name] for name in names if name in value.__globals__]
            holders = [each if issubclass(type(each), (type, ModuleType)) else type(each) for each in near]
            queue += near
            queue += [
                vars(holder)[name] for holder in (owner, *holders) for name in names if name in vars(holder)
            ]
    return [fn for fn in functions.values() if origins.top(str(fn.__globals__.get("__name__"))) == package]
