"""How a function's text stores to a name and uses it: whether it builds on it, resets it or keeps a cache."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from isolate._state.text import program

ADDING = ("append", "appendleft", "extend", "insert", "add", "pop", "popleft", "remove", "put")
METHODS = (*ADDING, "update", "setdefault", "clear")
_TAKING = ("pop", "popleft", "setdefault")  # these also give something back
_SHOWING = ("print", "info", "debug", "warning")
_CHAINS = (ast.Attribute, ast.Subscript, ast.Name)
_INDEXERS = ("loc", "iloc", "at", "iat")
Kind = Literal["overwrites", "accumulates", "caches", "shuffles"]


class Write(NamedTuple):
    variable: str
    root: ast.AST  # where the variable stands
    target: Any  # what is assigned; or the container, if any part of it may be
    holder: Any  # the object that changes; None if the variable itself is assigned
    kind: Kind
    resets: bool  # nothing of the old value is left

    @property
    def spelling(self) -> str:
        return spelling(self.target)


@functools.lru_cache(maxsize=1 << 15)
def spelling(node: ast.AST) -> str:
    return ast.unparse(node) if program.chain(node) else ""


@functools.lru_cache(maxsize=4096)
def of(scope: ast.AST) -> list[Write]:
    nodes = program.nodes(scope)
    augmented = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    found = []
    for node in nodes:
        holder: Any = None
        kind: Kind = "overwrites"
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in METHODS:
            target = holder = node.func.value
            kind = "accumulates" if node.func.attr in ADDING and not _adds_once(node, nodes) else kind
            resets = node.func.attr == "clear" and not any(
                each.startswith(f"{spelling(holder)}[") for each in _compared_before(node, nodes)
            )
            found += _of_update(node, holder, nodes) if node.func.attr == "update" else []
        elif isinstance(node, ast.Call) and node.args and last_word(node.func) == "shuffle":
            target = holder = node.args[0]
            kind, resets = "shuffles", True
        elif isinstance(node, ast.keyword) and node.arg == "out":
            target = holder = node.value
            resets = True
        elif isinstance(node, _CHAINS) and not isinstance(node.ctx, ast.Load):
            holder = getattr(node, "value", None)
            if isinstance(holder, ast.Attribute) and holder.attr in _INDEXERS:
                holder = holder.value
            key = getattr(node, "slice", None)
            any_key = key is not None and not isinstance(key, ast.Constant)
            target = holder if any_key else node
            if node in augmented or (not any_key and _builds_on_itself(node, node, nodes)):
                kind = "accumulates"
            resets = kind == "overwrites" and (not any_key or (key is not None and ast.unparse(key) == ":"))
        else:
            continue
        if parts := program.chain(target):
            root = parts[1][0].value if parts[1] else target
            if kind != "shuffles" and _caches(target, kind == "accumulates", nodes):
                kind, resets = "caches", False
            found.append(Write(parts[0], root, target, holder, kind, resets))
    return found


def _adds_once(call: ast.Call, nodes: list[ast.AST]) -> bool:
    """Tell `if "age" not in names: names.append("age")`, which leaves the same whichever trial comes first."""
    match call:
        case ast.Call(ast.Attribute(holder, "append" | "add"), [ast.Constant(item)]):
            guard = f"{item!r} not in {spelling(holder)}"
            guarded = (node for node in nodes if isinstance(node, ast.If) and ast.unparse(node.test) == guard)
            return any(call in program.nodes(node) for node in guarded)
    return False


def _of_update(call: ast.Call, holder: ast.expr, nodes: list[ast.AST]) -> list[Write]:
    """Return the items that a call such as `best.update(score=score)` builds on."""
    keys = [
        key.value for part in call.args for key in getattr(part, "keys", ()) if isinstance(key, ast.Constant)
    ]
    keys += [keyword.arg for keyword in call.keywords if keyword.arg]
    items = [ast.copy_location(ast.Subscript(holder, ast.Constant(key), ast.Store()), call) for key in keys]
    variable = words(holder)[0]
    built_on = [item for item in items if variable and _builds_on_itself(item, call, nodes)]
    return [Write(variable, item, item, holder, "accumulates", resets=False) for item in built_on]


def chains(nodes: Iterable[ast.AST]) -> list[Any]:
    """Return the variables among the nodes, each with all the attributes and keys that follow it."""
    found = [node for node in nodes if isinstance(node, _CHAINS) and spelling(node)]
    inner = {getattr(node, "value", None) for node in found}
    return [node for node in found if node not in inner]


def words(node: ast.AST) -> tuple[Any, ...]:
    """Return a chain's variable, attributes and keys, up to the first key that is worked out."""
    variable, steps = program.chain(node) or ("", [])
    found: list[Any] = [variable]
    for step in steps:
        if isinstance(step, ast.Subscript) and not isinstance(step.slice, ast.Constant):
            break
        found.append(step.attr if isinstance(step, ast.Attribute) else getattr(step.slice, "value", None))
    return tuple(found)


@functools.lru_cache(maxsize=4096)
def used(scope: ast.AST) -> list[ast.AST]:
    """Return the chains that the code reads for more than printing them, storing in them or taking back an item."""
    nodes = program.nodes(scope)
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    shown = {part for call in calls if last_word(call.func) in _SHOWING for part in ast.walk(call)}
    stored = {
        spelling(node) for node in nodes if isinstance(node, ast.Subscript) and type(node.ctx) is ast.Store
    }
    methods = {call.func for call in calls if isinstance(call.func, ast.Attribute)}
    found = []
    for node in chains(nodes):
        is_own_item = spelling(node) in stored and not isinstance(getattr(node, "slice", None), ast.Constant)
        if not isinstance(node.ctx, ast.Load) or node in shown or is_own_item:
            continue
        if node not in methods:
            found.append(node)
        elif node.attr not in METHODS or node.attr in _TAKING:
            found.append(node.value)
    return found


def _builds_on_itself(target: ast.AST, store: Any, nodes: list[ast.AST]) -> bool:
    """Tell `if loss < best: best = loss` from `model = model.to(device)`, which comes out alike every time."""
    operands: list[Any] = []
    for node in nodes:
        if isinstance(node, (ast.Assign, ast.Expr)) and store in program.nodes(node):
            for part in program.nodes(node.value):
                if isinstance(part, ast.BinOp):
                    operands += [part.left, part.right]
                elif isinstance(part, ast.Call) and _calls(part, "min", "max"):
                    operands += part.args
                elif isinstance(part, ast.Compare) and _orders(part):
                    operands += [part.left, *part.comparators]
    return spelling(target) in (*map(_item_spelling, operands), *_compared_before(store, nodes))


def _compared_before(store: Any, nodes: list[ast.AST]) -> list[str]:
    comparisons = [node for node in nodes if isinstance(node, ast.Compare) and _orders(node)]
    earlier = [
        node for node in comparisons if (node.lineno, node.col_offset) < (store.lineno, store.col_offset)
    ]
    operands = [operand for node in earlier for operand in (node.left, *node.comparators)]
    # As in `loss < best - tolerance`.
    operands += [side for each in operands if isinstance(each, ast.BinOp) for side in (each.left, each.right)]
    return list(map(_item_spelling, operands))


def _item_spelling(node: ast.AST) -> str:
    """Spell `best.get("score", 0)` as `best['score']`."""
    match node:
        case ast.Call(ast.Attribute(holder, "get"), [ast.Constant(key), *_]):
            return f"{spelling(holder)}[{key!r}]"
    return spelling(node)


def last_word(node: ast.AST) -> str:
    return str(getattr(node, "id", getattr(node, "attr", "")))


def _orders(comparison: ast.Compare) -> bool:
    return isinstance(comparison.ops[0], (ast.Lt, ast.LtE, ast.Gt, ast.GtE))


def _caches(target: ast.AST, adds: bool, nodes: list[ast.AST]) -> bool:
    """Tell whether the function looks for the value first, and stores it only if it is not there."""
    for node in nodes:
        if isinstance(node, ast.ExceptHandler) and node.type and target in program.nodes(node):
            if spelling(node.type) in ("KeyError", "NameError", "AttributeError"):
                return True
        if not isinstance(node, ast.If):
            continue
        test = node.test.operand if isinstance(node.test, ast.UnaryOp) else node.test
        if spelling(test) == spelling(target) or (_calls(test, "hasattr") and not adds):
            return True
        if isinstance(test, ast.Compare) and not _orders(test) and not adds:
            if any(spelling(target).startswith(name) for name in map(spelling, program.nodes(test)) if name):
                return True
    return False


def _calls(node: Any, *names: str) -> bool:
    return isinstance(node, ast.Call) and spelling(node.func) in names
