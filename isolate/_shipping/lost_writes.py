"""Finding what a function stores outside itself for others to read. A trial stores it in its own copy."""

from __future__ import annotations

import ast
import functools
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

from .._host import origins
from . import code, program, writes
from .arrays import is_shared
from .places import MISSING, fields
from .program import FUNCTIONS, Text
from .writes import Write, spelling

_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR")


def find(functions: Sequence[FunctionType], entry: Any, fixed: Mapping[str, Any]) -> Iterator[str]:
    """Yield a warning for each variable. `functions` are those that `entry` may call."""
    functions = _without_other_methods(functions, code.underlying(entry))
    called = {id(fn) for fn in functions}
    queue = [(fn, _passed(entry, fn, fixed)) for fn in functions]
    said: set[str] = set()
    for turn, (fn, passed) in enumerate(queue):
        assigned = code.operands(fn.__code__, "STORE_GLOBAL")
        own = {name for part in code.nested(fn.__code__) for name in (*part.co_varnames, *part.co_cellvars)}
        outer = {name: fn.__globals__.get(name, MISSING) for name in code.names(fn.__code__) - own}
        outer |= code.closure(fn) | passed
        stores = code.has(fn.__code__, *_STORES)
        copied = [value for value in outer.values() if _is_copied(value)]
        if not assigned and not (stores and (copied or fn.__closure__)) and all(map(_is_definition, copied)):
            continue  # which spares parsing its file
        text, node = program.definition(fn.__code__)
        is_handed_on = turn >= len(functions)
        if node and not is_handed_on:
            queue += [call for call in _handed_on(node, outer) if id(call[0]) in called]
        for write in writes.of(node) if node else ():
            # A helper that is handed the object may be given a trial's own elsewhere, so only growth counts.
            if write.variable in said or (is_handed_on and write.kind != "accumulates"):
                continue
            rebinds = write.variable in (*assigned, *fn.__code__.co_freevars)
            lost = _changes_a_copy(write, outer) if write.holder else rebinds
            if lost and _is_missed(write, text, functions, write.variable in passed):
                said.add(write.variable)
                yield (
                    f"{text.place(write.target)}: {fn.__name__}() changes `{write.spelling}`, but each trial has "
                    "its own copy, so neither the caller nor later trials see the change. Fix: have the function "
                    f"return what it found{', or use trial.set_user_attr' if 'optuna' in sys.modules else ''}, "
                    "and compare or collect it in the caller."
                )


def _is_definition(value: Any) -> bool:
    return issubclass(type(value), (type, ModuleType))


def _handed_on(function: ast.AST, outer: Mapping[str, Any]) -> Iterator[tuple[FunctionType, dict[str, Any]]]:
    """Yield the functions that this one passes outside data to, each with the parameters that get it."""
    for call in [node for node in program.nodes(function) if isinstance(node, ast.Call)]:
        if type(callee := program.value_of(call.func, outer)) is FunctionType:
            owner = program.value_of(call.func.value, outer) if isinstance(call.func, ast.Attribute) else ast
            values = [
                *([] if _is_definition(owner) else [owner]),
                *(program.value_of(a, outer) for a in call.args),
            ]
            given = dict(
                zip(callee.__code__.co_varnames[: callee.__code__.co_argcount], values, strict=False)
            )
            given |= {k.arg: program.value_of(k.value, outer) for k in call.keywords if k.arg}
            if passed := {name: v for name, v in given.items() if _is_copied(v) and not _is_definition(v)}:
                yield callee, passed


def _without_other_methods(
    functions: Sequence[FunctionType], first: FunctionType | None
) -> list[FunctionType]:
    """Leave out those methods of an objective's class that only the caller uses, such as a callback."""
    owner = first.__qualname__.rpartition(".")[0] if first else ""
    siblings = [
        fn for fn in functions if owner and fn is not first and fn.__qualname__ == f"{owner}.{fn.__name__}"
    ]
    if owner.endswith(">"):  # a function, not a class
        return list(functions)
    names = {name for fn in functions for name in code.names(fn.__code__)}
    return [fn for fn in functions if fn not in siblings or fn.__name__ in names]


def _passed(entry: Any, fn: FunctionType, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the function's parameters that would hold the same object in every turn of a loop."""
    if code.underlying(entry) is not fn:
        return {}
    passed = dict(fixed)
    while isinstance(entry, functools.partial):
        passed, entry = entry.keywords | passed, entry.func
    if entry is not fn and fn.__code__.co_argcount:
        passed[fn.__code__.co_varnames[0]] = getattr(entry, "__self__", entry)
    return passed


def _changes_a_copy(write: Write, outer: Mapping[str, Any]) -> bool:
    holder = write.holder
    while (value := program.value_of(holder, outer)) is MISSING and isinstance(holder, ast.Subscript):
        holder = holder.value
    if isinstance(root := outer.get(write.variable), ModuleType) and not origins.is_own(root.__name__):
        return False  # a trial sets a library up for itself
    by_method = write.target is write.holder and not any(
        hasattr(type(value), name) for name in ("__len__", "__next__")
    )
    return _is_copied(value) and not by_method  # `add` may mean anything to an object of the user's


def _is_copied(value: Any) -> bool:
    """Tell data from what trials share with the caller, such as a memmap, a manager's list or a library."""
    kind = type(value)
    if issubclass(kind, (type, ModuleType)):
        return origins.is_own(value.__name__ if kind is ModuleType else value.__module__)
    if hasattr(kind, "__array__") and hasattr(kind, "__setitem__"):
        return not is_shared(value)
    if kind.__module__ == "itertools":
        return True
    if issubclass(kind, (dict, list, set, deque)):
        return kind.__module__ in ("builtins", "collections") or origins.is_own(kind.__module__)
    return value is not MISSING and fields(value) is not None


def _is_missed(write: Write, text: Text, functions: Sequence[FunctionType], passed: bool) -> bool:
    """Tell whether anyone would have read it: a later trial, or the caller."""
    words = {write.variable, getattr(write.target, "attr", write.variable)}
    involved = [fn.__code__ for fn in functions if not words.isdisjoint(code.variables(fn.__code__))]
    inside = [node for part in involved if (node := program.definition(part)[1])]
    mentioned = {name for fn in functions for name in code.names(fn.__code__)} - {"__init__"}
    run = [node for node in inside if write.variable != "self" or getattr(node, "name", "") in mentioned]
    alike = [other for node in run for other in writes.of(node) if other.spelling == write.spelling]
    if write.kind == "accumulates" and all(other.kind != "overwrites" for other in alike):
        return True
    written = {other.root for node in inside for other in writes.of(node)}
    loads = [part for node in inside for part in _loads(node) if part not in written]
    if write.kind != "caches" and not any(writes.last_word(part) in words for part in loads):
        return (
            program.is_interactive()
            or write.target is write.holder
            or _is_read_outside(write, text, inside, True)
        )
    return _is_read_outside(write, text, inside, passed)


def _is_read_outside(write: Write, text: Text, inside: list[ast.AST], loosely: bool) -> bool:
    """Look for a scope of the caller's that reads the target after the sweep, without having set it anew."""
    trials = {part for node in inside for part in program.nodes(node)}
    running = {program.definition(frame.f_code)[1]: frame.f_lineno for frame in program.frames()}

    def means_it(node: ast.AST) -> bool:
        if loosely and isinstance(write.target, ast.Attribute) and isinstance(node, ast.Attribute):
            return node.attr == write.target.attr  # others know the object by another name
        return spelling(node) in (write.spelling, write.variable if loosely else write.spelling)

    for scope in [n for t in {text, *program.texts()} for n in program.nodes(t.tree) if n not in trials]:
        if isinstance(scope, FUNCTIONS) or scope in running:
            if scope not in running and write.variable in _locals(scope) - {"self"}:
                continue
            after = _end_of_call(scope, running[scope]) if scope in running else (0, 0)
            uses = [node for node in _own_nodes(scope) if spelling(node) and means_it(node)]
            first = min((node for node in uses if _position(node) > after), key=_position, default=None)
            if (
                first
                and isinstance(first.ctx, ast.Load)
                and all(first is not w.root for w in writes.of(scope))
            ):
                return True
    return False


def _own_nodes(scope: ast.AST) -> Iterator[Any]:
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, FUNCTIONS):
            yield from (child, *_own_nodes(child))


def _locals(function: ast.AST) -> set[str]:
    nodes = list(_own_nodes(function))
    names = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    declared = {name for n in nodes if isinstance(n, (ast.Global, ast.Nonlocal)) for name in n.names}
    return (names | {n.arg for n in nodes if isinstance(n, ast.arg)}) - declared


def _end_of_call(scope: ast.AST, line: int) -> tuple[int, int]:
    calls = [
        n for n in _own_nodes(scope) if isinstance(n, ast.Call) and n.lineno <= line <= (n.end_lineno or 0)
    ]
    first = min(calls, key=_position, default=None)
    return (first.end_lineno or line, first.end_col_offset or 0) if first else (line + 1, -1)


def _loads(scope: ast.AST) -> list[ast.AST]:
    return [node for node in program.nodes(scope) if isinstance(getattr(node, "ctx", None), ast.Load)]


def _position(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset
