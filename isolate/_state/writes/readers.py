"""What the calling program may read once a sweep has begun, as far as its text tells."""

from __future__ import annotations

import ast
import functools
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from isolate._state.text import code, program
from isolate._state.text.calls import called_from
from isolate._state.values import MISSING, SCALARS, attributes

from . import stores
from .stores import spelling, words

_LOOPS = (ast.For, ast.While)
_MOST_ITEMS = 1000
_RETRAINING = ("fit", "fit_transform", "set_params", "load_state_dict", "set_weights", "load_weights")
LENGTH = ("__len__",)  # the steps of a read that only counts


class LaterRead(NamedTuple):
    steps: tuple[Any, ...]  # on from the value in question; none if it is used as a whole
    name: str  # by which the reader knows that value
    follows_rerun: bool  # the caller has called the trial's function itself by then
    follows_training: bool  # it has done that, or trained or loaded some model


class Readers:
    """`trial` is the code that trials run, from `entry`. `owner` is the object whose method that is, if any."""

    def __init__(self, entry: FunctionType | None, trial: Collection[CodeType], owner: Any) -> None:
        self._entry, self._trial, self._owner = entry, trial, owner
        self._by_name: dict[str, list[tuple[Any, LaterRead]]] = {}
        self._by_id: dict[int, list[LaterRead]] = {}
        self._held: list[Any] = []  # an id means nothing once its object is gone
        self._visited: set[FunctionType] = set()
        self._follows_rerun = self._follows_training = False
        frames = [(frame, program.definition(frame.f_code)[1]) for frame in program.frames()]
        uses = [(_after(scope, f.f_lineno), program.variables(f)) for f, scope in frames if scope]
        given = [variables.get(words(node)[0]) for use, variables in uses for node in use.in_call]
        running = {frame.f_code for frame, _ in frames}  # those are read from the call on, below
        self._add_functions([owner, *(each for each in given if _code_of(each) not in running)])
        for use, variables in uses:
            for node in use.later:
                if node in use.called:
                    self._follows_rerun |= self._is_rerun(program.value_of(node, variables))
                    self._follows_training |= self._follows_rerun or stores.last_word(node) in _RETRAINING
                self._add(node, variables, is_counted=node in use.counted)
                self._add_functions([variables.get(words(node)[0])])

    def _is_rerun(self, called: Any) -> bool:
        return self._entry is not None and code.underlying(called) is self._entry

    def _add_functions(self, mentioned: list[Any]) -> None:
        """Add the reads of the caller's own functions, such as a callback or one that prints a summary."""
        for fn in called_from(mentioned):
            is_method = self._owner is not None and fn in vars(type(self._owner)).values()
            is_other_method = not is_method and "." in _inner_name(fn)
            if (
                fn in self._visited
                or fn.__code__ in self._trial
                or fn.__name__ == "__init__"
                or is_other_method
            ):
                continue
            self._visited.add(fn)
            if scope := program.definition(fn.__code__)[1]:
                own = dict.fromkeys((*fn.__code__.co_varnames, *fn.__code__.co_cellvars), _LOCAL)
                own |= dict.fromkeys(fn.__code__.co_varnames[:1], self._owner) if is_method else {}
                use, variables = _after(scope, 0), {**fn.__globals__, **code.closure(fn), **own}
                for node in use.later:
                    self._add(node, variables, is_counted=node in use.counted)

    def of(self, name: str, value: Any) -> list[LaterRead]:
        """Return the reads of a variable, under this name or another."""
        found = [read for other, read in self._by_name.get(name, ()) if other is value]
        base = value.base if type(value).__name__ == "ndarray" and value.base is not None else value
        found += self._by_id.get(id(value), ())
        found += (
            [read._replace(steps=()) for read in self._by_id.get(id(base), ())] if base is not value else []
        )
        return found

    def _add(self, node: Any, variables: Mapping[str, Any], is_counted: bool) -> None:
        root, steps = program.chain(node) or ("", [])
        if variables.get(root) is _LOCAL:
            return
        path, parts = words(node), [steps[0].value if steps else node, *steps]
        values = [program.value_of(part, variables) for part in parts[: len(path)]]
        # A method or a property may read all of its object.
        end = next((at for at in range(1, len(path)) if hasattr(type(values[at]), "__get__")), len(path))
        whole = LaterRead((), spelling(parts[end - 1]), self._follows_rerun, self._follows_training)
        last = LENGTH if is_counted else ()
        for at in range(end):
            read = whole._replace(steps=(*path[at + 1 : end], *last), name=spelling(parts[at]))
            self._note(str(path[at]), values[at], read, is_variable=at == 0)
        if (
            type(items := values[end - 1]) in (list, tuple, dict)
            and len(items) <= _MOST_ITEMS
            and not is_counted
        ):
            for item in items.values() if type(items) is dict else items:
                self._note("", item, whole, is_variable=False)

    def _note(self, name: str, value: Any, read: LaterRead, is_variable: bool) -> None:
        if value is not MISSING or is_variable:
            self._by_name.setdefault(name, []).append((value, read))
        if value is not MISSING and type(value) not in SCALARS:
            self._held.append(value)
            self._by_id.setdefault(id(value), []).append(read)


_LOCAL = object()


def _code_of(value: Any) -> CodeType | None:
    """Look through a decorator, such as Hydra's around `main`."""
    fn = code.underlying(attributes(value).get("__wrapped__", value))
    return fn.__code__ if fn else None


def _inner_name(fn: FunctionType) -> str:
    return fn.__qualname__.rpartition("<locals>.")[2]


class _Uses(NamedTuple):
    later: list[Any]  # what is loaded after the call without having been assigned anew, in order
    in_call: list[Any]
    called: set[ast.AST]
    counted: set[ast.AST]  # the arguments of len()


@functools.lru_cache(maxsize=256)
def _after(scope: ast.AST, line: int) -> _Uses:
    """Return how a scope uses its variables, seen from the call on this line."""
    nodes = list(_own_nodes(scope))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    call = min((node for node in calls if _spans(node, line)), key=_start, default=None)
    begin, end = (_start(call), _end(call)) if call else ((line, 0), (line, 0))
    loops = [node for node in nodes if isinstance(node, _LOOPS) and _spans(node, line)]
    again_from = min(map(_start, loops), default=begin)
    # `x = f(x)` loads before it assigns.
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    moments = {node: _start(node) for node in stores.chains(nodes)}
    for assignment in assignments:
        parts = stores.chains(part for target in assignment.targets for part in ast.walk(target))
        moments |= {part: _end(assignment) for part in parts if isinstance(part.ctx, ast.Store)}
    chains = sorted(moments, key=moments.__getitem__)
    in_order = [node for node in chains if moments[node] >= end]
    in_order += [node for node in chains if again_from <= moments[node] < begin]
    written, assigned, loaded = {write.root for write in stores.of(scope)}, set(), []
    for node in in_order:
        if not isinstance(node.ctx, ast.Load):
            assigned.add(spelling(node))
        elif written.isdisjoint(ast.walk(node)) or isinstance(getattr(node, "slice", None), ast.AST):
            prefixes = {spelling(part) for part in ast.walk(node) if isinstance(part, ast.expr)}
            loaded += [node] if assigned.isdisjoint(prefixes) else []
    return _Uses(
        later=loaded,
        in_call=[node for node in chains if begin <= moments[node] < end],
        called={node.func for node in calls},
        counted={argument for node in calls if spelling(node.func) == "len" for argument in node.args},
    )


def _own_nodes(scope: ast.AST) -> Iterator[Any]:
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            yield from (child, *_own_nodes(child))


def _spans(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


def _start(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset
