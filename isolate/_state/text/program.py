"""The text of the calling program, and how far it has run. Nothing in it is ever run from here."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import sys
import warnings
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from isolate._state.values import MISSING, attributes
from isolate._system import ipython, origins

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Text(NamedTuple):
    """A file, or a notebook's cell."""

    name: str
    source: str

    @property
    def tree(self) -> ast.Module:
        return parse(self.source)

    def place(self, node: ast.AST | None) -> str:
        return f"{self.name}, line {getattr(node, 'lineno', 1)}"


@functools.lru_cache(maxsize=4096)
def parse(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it has had its warnings about escape sequences
            return ast.parse(source)
    except (SyntaxError, ValueError):  # a cell that never ran
        return ast.Module([], [])


@functools.lru_cache(maxsize=4096)
def nodes(tree: ast.AST) -> list[ast.AST]:
    return list(ast.walk(tree))


def is_interactive() -> bool:
    return ipython.shell() is not None


def texts() -> list[Text]:
    """Return the script, or the cells that have been run."""
    main = vars(sys.modules["__main__"])
    if isinstance(path := main.get("__file__"), str) and (source := _source(path)):
        return [] if origins.is_installed_path(path) else [Text(path, source)]
    if shell := ipython.shell():
        cells = enumerate(shell.history_manager.input_hist_parsed)
        return [Text(f"Cell In[{number}]", _without_magic(source)) for number, source in cells if source]
    return [text_of("<string>")] if sys.argv[:1] == ["-c"] else []


def assigned_attributes() -> frozenset[str]:
    """Return the attributes that the program sets from outside a class, as in `table.name = "train"`."""
    return _assigned_in(tuple(texts()))


@functools.lru_cache(maxsize=4)
def _assigned_in(program: tuple[Text, ...]) -> frozenset[str]:
    parts = (node for text in program for node in nodes(text.tree) if isinstance(node, ast.Attribute))
    return frozenset(
        n.attr for n in parts if isinstance(n.ctx, ast.Store) and getattr(n.value, "id", "") != "self"
    )


def _without_magic(cell: str) -> str:
    """Return the Python in a cell that starts with %%time or %%capture."""
    match parse(cell).body:
        case [
            ast.Expr(
                ast.Call(ast.Attribute(attr="run_cell_magic"), [ast.Constant("time" | "capture"), _, body])
            )
        ]:
            return str(getattr(body, "value", ""))
    return cell


def text_of(filename: str) -> Text:
    if filename == "<string>" and sys.argv[:1] == ["-c"]:
        return Text(filename, sys.orig_argv[max(-len(sys.argv), -len(sys.orig_argv))])
    label = getattr(getattr(ipython.shell(), "compile", None), "format_code_name", lambda _: None)(filename)
    return Text(" ".join(label) if label else filename, _source(filename))


def _source(filename: str) -> str:
    return "".join(linecache.getlines(filename))


def definition(code: CodeType) -> tuple[Text, Any]:
    """Return the text that the code is in, and its node there: a function, the module, or None."""
    # Code from %%time does not say which cell it is from.
    candidates = texts()[::-1] if code.co_filename.startswith("<timed ") else []
    for text in candidates or [text_of(code.co_filename)]:
        key = code.co_firstlineno, code.co_name, code.co_varnames[: code.co_argcount]
        if node := text.tree if code.co_name == "<module>" else _functions(text.tree).get(key):
            break
    return text, node


@functools.lru_cache(maxsize=4096)
def _functions(tree: ast.Module) -> dict[tuple[int, str, tuple[str, ...]], ast.AST]:
    return {
        (
            min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))),
            getattr(node, "name", "<lambda>"),
            tuple(argument.arg for argument in (*node.args.posonlyargs, *node.args.args)),
        ): node
        for node in nodes(tree)
        if isinstance(node, FUNCTIONS)
    }


def frames() -> list[FrameType]:
    """Return the user's own frames that led here, innermost first."""
    found = []
    frame: FrameType | None = sys._getframe()
    while frame:
        filename = frame.f_code.co_filename
        if origins.is_own(frame.f_globals.get("__name__")) and not origins.is_installed_path(filename):
            found.append(frame)
        frame = frame.f_back
    return found


def variables(frame: FrameType) -> Mapping[str, Any]:
    if frame.f_code.co_name == "<module>":
        return frame.f_globals
    own = dict.fromkeys((*frame.f_code.co_varnames, *frame.f_code.co_cellvars), MISSING)
    return {**frame.f_globals, **own, **frame.f_locals}


def evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """Yield what runs as part of this very statement: not the blocks in it, nor the bodies of lambdas."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (ast.stmt, ast.Lambda, ast.ExceptHandler, ast.match_case)):
            yield from evaluated(child)


def chain(node: ast.AST) -> tuple[str, list[ast.Attribute | ast.Subscript]] | None:
    """Take `a.b[c]` apart into its variable and its steps."""
    steps: list[ast.Attribute | ast.Subscript] = []
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        steps.insert(0, node)
        node = node.value
    return (node.id, steps) if isinstance(node, ast.Name) else None


def value_of(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    """Return what a constant, a variable or a part of one is now, if that takes none of the user's code."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return scope.get(node.id, MISSING)
    if isinstance(node, ast.Attribute) and (holder := value_of(node.value, scope)) is not MISSING:
        if issubclass(type(holder), ModuleType) and node.attr not in attributes(holder):
            return sys.modules.get(f"{attributes(holder).get('__name__')}.{node.attr}", MISSING)
        return inspect.getattr_static(holder, node.attr, MISSING)
    if isinstance(node, ast.Subscript) and issubclass(type(holder := value_of(node.value, scope)), dict):
        key = value_of(node.slice, scope)
        return dict.get(holder, key, MISSING) if type(key) in (str, int) else MISSING
    return MISSING


def truth(test: ast.expr, scope: Mapping[str, Any]) -> bool | None:
    """Return how a simple condition comes out now; None if that cannot be told."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return None if (inner := truth(test.operand, scope)) is None else not inner
    if isinstance(test, ast.BoolOp):
        answers, decisive = [truth(part, scope) for part in test.values], isinstance(test.op, ast.Or)
        if decisive in answers:
            return decisive
        return None if None in answers else not decisive
    parts = [test.left, *test.comparators] if isinstance(test, ast.Compare) else [test]
    values = [value_of(part, scope) for part in parts]
    if not all(value is None or type(value) in (bool, int, float, str) for value in values):
        return None
    if not isinstance(test, ast.Compare):
        return bool(values[0])
    if len(values) == 2 and isinstance(test.ops[0], (ast.Eq, ast.Is, ast.NotEq, ast.IsNot)):
        return bool(values[0] == values[1]) == isinstance(test.ops[0], (ast.Eq, ast.Is))
    return None
