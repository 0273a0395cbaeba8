"""What a function's text says that it stores outside itself."""

from __future__ import annotations

import ast
import functools
from typing import Any, Literal, NamedTuple

from . import program

ADDING = ("append", "appendleft", "extend", "insert", "add", "pop", "popleft", "remove", "put")
METHODS = (*ADDING, "update", "setdefault", "clear")
FUNCTIONS = ("next", "shuffle")
_INDEXERS = ("loc", "iloc", "at", "iat")


class Write(NamedTuple):
    variable: str
    root: ast.AST  # where the variable stands
    target: Any  # what is assigned; or the container, if any part of it may be
    holder: Any  # the object that changes; None if the variable itself is assigned
    kind: Literal["overwrites", "accumulates", "caches"]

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
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in METHODS:
            target = holder = node.func.value
            adds = node.func.attr in ADDING
        elif isinstance(node, ast.Call) and node.args and last_word(node.func) in FUNCTIONS:
            target = holder = node.args[0]
            adds = True
        elif isinstance(node, ast.keyword) and node.arg == "out":
            target = holder = node.value
            adds = False
        elif isinstance(node, (ast.Attribute, ast.Subscript, ast.Name)) and not isinstance(
            node.ctx, ast.Load
        ):
            holder = getattr(node, "value", None)
            if isinstance(holder, ast.Attribute) and holder.attr in _INDEXERS:
                holder = holder.value
            any_key = isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant)
            target = holder if any_key else node
            adds = node in augmented or (not any_key and _builds_on_itself(node, nodes))
        else:
            continue
        if parts := program.chain(target):
            root = parts[1][0].value if parts[1] else target
            kind: Any = "accumulates" if adds else "overwrites"
            found.append(
                Write(parts[0], root, target, holder, "caches" if _caches(target, adds, nodes) else kind)
            )
    return found


def _builds_on_itself(target: ast.AST, nodes: list[ast.AST]) -> bool:
    """Tell `if loss < best: best = loss` from `model = model.to(device)`, which comes out alike every time."""
    for node in nodes:
        if isinstance(node, (ast.If, ast.Assign)) and target in program.nodes(node):
            for part in program.nodes(node.test if isinstance(node, ast.If) else node.value):
                operands: list[Any] = (
                    part.args if isinstance(part, ast.Call) and _calls(part, "min", "max") else []
                )
                if isinstance(part, ast.BinOp) or (isinstance(part, ast.Compare) and _orders(part)):
                    operands = list(ast.iter_child_nodes(part))
                if spelling(target) in map(spelling, operands):
                    return True
    return False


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
