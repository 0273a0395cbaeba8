"""What the calling program may read once a sweep has begun, as far as its text tells."""

from __future__ import annotations

import ast
import functools
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from . import code, program, writes
from .pickling import SCALARS
from .places import MISSING
from .reach import called_from
from .writes import spelling, words

_LOOPS = (ast.For, ast.While)
_MOST_ITEMS = 1000


class Read(NamedTuple):
    steps: tuple[Any, ...]  # on from the value in question; none if it is used as a whole
    name: str  # by which the reader knows that value


class Readers:
    """`trial` is the code that trials run. `owner` is the object whose method they call, if there is one."""

    def __init__(self, trial: Collection[CodeType], owner: Any) -> None:
        self._by_name: dict[str, list[tuple[Any, Read]]] = {}
        self._by_id: dict[int, list[Read]] = {}
        self._held: list[Any] = []  # an id means nothing once its object is gone
        mentioned = [owner]
        for frame in program.frames():
            if scope := program.definition(frame.f_code)[1]:
                variables = program.variables(frame)
                later, in_call = _after(scope, frame.f_lineno)
                mentioned += [variables.get(words(node)[0]) for node in (*later, *in_call)]
                self._add(later, variables)
        for fn in called_from(mentioned):
            is_method = owner is not None and fn in vars(type(owner)).values()
            if (
                fn.__code__ not in trial
                and fn.__name__ != "__init__"
                and (is_method or "." not in _inner_name(fn))
            ):
                if scope := program.definition(fn.__code__)[1]:
                    own = dict.fromkeys((*fn.__code__.co_varnames, *fn.__code__.co_cellvars), _LOCAL)
                    own |= dict.fromkeys(fn.__code__.co_varnames[:1], owner) if is_method else {}
                    self._add(_after(scope, 0)[0], {**fn.__globals__, **code.closure(fn), **own})

    def of(self, name: str, value: Any) -> list[Read]:
        """Return the reads of a variable, under this name or another."""
        found = [read for other, read in self._by_name.get(name, ()) if other is value]
        base = value.base if type(value).__name__ == "ndarray" and value.base is not None else value
        found += self._by_id.get(id(value), ())
        found += [Read((), read.name) for read in self._by_id.get(id(base), ())] if base is not value else []
        return found

    def _add(self, nodes: list[Any], variables: Mapping[str, Any]) -> None:
        for node in nodes:
            root, steps = program.chain(node) or ("", [])
            if variables.get(root) is _LOCAL:
                continue
            path, parts = words(node), [steps[0].value if steps else node, *steps]
            values = [program.value_of(part, variables) for part in parts[: len(path)]]
            # A method or a property may read all of its object.
            end = next((at for at in range(1, len(path)) if hasattr(type(values[at]), "__get__")), len(path))
            for at in range(end):
                self._note(str(path[at]), values[at], Read(path[at + 1 : end], spelling(parts[at])), at == 0)
            whole, name = values[end - 1], spelling(parts[end - 1])
            if type(whole) in (list, tuple, dict) and len(whole) <= _MOST_ITEMS:
                for item in whole.values() if type(whole) is dict else whole:
                    self._note("", item, Read((), name), False)

    def _note(self, name: str, value: Any, read: Read, is_variable: bool) -> None:
        if value is not MISSING or is_variable:
            self._by_name.setdefault(name, []).append((value, read))
        if value is not MISSING and type(value) not in SCALARS:
            self._held.append(value)
            self._by_id.setdefault(id(value), []).append(read)


_LOCAL = object()


def _inner_name(fn: FunctionType) -> str:
    return fn.__qualname__.rpartition("<locals>.")[2]


@functools.lru_cache(maxsize=256)
def _after(scope: ast.AST, line: int) -> tuple[list[Any], list[Any]]:
    """Return what a scope loads after the call on this line without having assigned it anew, and in that call."""
    nodes = list(_own_nodes(scope))
    calls = [node for node in nodes if isinstance(node, ast.Call) and _spans(node, line)]
    call = min(calls, key=_start, default=None)
    begin, end = (
        (_start(call), (call.end_lineno or line, call.end_col_offset or 0)) if call else ((line, 0),) * 2
    )
    again_from = min(
        (_start(node) for node in nodes if isinstance(node, _LOOPS) and _spans(node, line)), default=begin
    )
    chains = sorted(writes.chains(nodes), key=_order)
    in_call = [node for node in chains if begin <= _start(node) < end]
    in_order = [node for node in chains if _start(node) >= end]
    in_order += [node for node in chains if again_from <= _start(node) < begin]
    written, assigned, loaded = {write.root for write in writes.of(scope)}, set(), []
    for node in in_order:
        if not isinstance(node.ctx, ast.Load):
            assigned.add(spelling(node))
        elif written.isdisjoint(ast.walk(node)) or isinstance(getattr(node, "slice", None), ast.AST):
            prefixes = {spelling(part) for part in ast.walk(node) if isinstance(part, ast.expr)}
            loaded += [node] if assigned.isdisjoint(prefixes) else []
    return loaded, in_call


def _own_nodes(scope: ast.AST) -> Iterator[Any]:
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            yield from (child, *_own_nodes(child))


def _spans(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


def _start(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _order(node: Any) -> tuple[int, bool, int]:
    """On one line, `x = f(x)` loads before it assigns."""
    return node.lineno, not isinstance(node.ctx, ast.Load), node.col_offset
