"""Finding a captured random generator that trials draw from. Each gets a copy, so all draw the same numbers."""

from __future__ import annotations

import ast
import gc
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

from .._host import origins
from . import code, places, program
from .writes import spelling

_MOST = 2000  # objects looked through for each variable


def find(
    generators: Sequence[Any], functions: Sequence[FunctionType], fixed: Mapping[str, Any]
) -> Iterator[str]:
    wanted, named = set(map(id, generators)), False
    for fn in functions:
        outer = {name: fn.__globals__[name] for name in code.names(fn.__code__) if name in fn.__globals__}
        outer |= code.closure(fn) | {name: fixed[name] for name in fixed.keys() & fn.__code__.co_varnames}
        for name, value in outer.items():
            if not isinstance(value, (type, ModuleType, FunctionType)) and _holds(value, wanted):
                named = True
                text, node = program.definition(fn.__code__)
                if not _is_seeded(name, node) and not _is_left_alone(value, wanted, functions):
                    yield _warning(f"{text.place(node)}: {fn.__name__}()", f" in `{name}`")
                    return
    if generators and not named:
        yield _warning("The function", f" ({type(generators[0]).__name__})")


def _warning(who: str, where: str) -> str:
    return (
        f"{who} captures a random generator{where}. Every trial gets a copy in the same state, so they all draw "
        "the same numbers. Fix: create or seed it inside the function."
    )


def _holds(value: Any, wanted: set[int]) -> bool:
    found = [value]
    for part in found:
        if id(part) in wanted:
            return True
        if len(found) < _MOST and not isinstance(part, (type, ModuleType, FunctionType)):
            found += gc.get_referents(part)
    return False


def _is_seeded(variable: str, function: ast.AST | None) -> bool:
    calls = [node for node in program.nodes(function) if isinstance(node, ast.Call)] if function else []
    return any(
        "seed" in " ".join([spelling(call.func), *(str(keyword.arg) for keyword in call.keywords)]).lower()
        for call in calls
        if spelling(call.func).startswith(f"{variable}.")
    )


def _is_left_alone(value: Any, wanted: set[int], functions: Sequence[FunctionType]) -> bool:
    """Tell an object of the user's that used its generator only while it was made."""
    if not origins.is_own(type(value).__module__):
        return False
    holders = {name for name, part in places.attributes(value).items() if _holds(part, wanted)}
    used = (code.names(fn.__code__) for fn in functions if fn.__name__ != "__init__")
    return all(holders.isdisjoint(names) for names in used)
