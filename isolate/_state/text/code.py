"""Reading a function's bytecode."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")
_IMPORT = dis.opmap["IMPORT_NAME"]
_IMPORT_STEPS = ("IMPORT_", "STORE_", "LOAD_CONST", "LOAD_SMALL_INT", "POP_TOP", "SWAP", "ROT_TWO")
_PREAMBLE = ("RESUME", "NOP", "COPY_FREE_VARS", "MAKE_CELL", "EXTENDED_ARG")


def underlying(fn: Any) -> FunctionType | None:
    """Return the Python function that calling `fn` enters first."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    if callable(fn) and not inspect.isroutine(fn):
        fn = type(fn).__call__
    fn = getattr(fn, "__func__", fn)
    return fn if isinstance(fn, FunctionType) else None


def name_of(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def _remembered(function: Callable[[CodeType], _T]) -> Callable[[CodeType], _T]:
    """Like `functools.cache`, but by id: hashing code takes as long as reading it."""
    known: dict[int, tuple[CodeType, _T]] = {}

    @functools.wraps(function)
    def call(code: CodeType) -> _T:
        if (found := known.get(id(code))) is None:
            if len(known) > 50_000:
                known.clear()
            found = known[id(code)] = code, function(code)
        return found[1]

    return call


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@_remembered
def names(code: CodeType) -> frozenset[str]:
    """Return the globals, attributes and modules that the code mentions."""
    return frozenset(code.co_names).union(*[names(part) for part in code.co_consts if type(part) is CodeType])


def variables(code: CodeType) -> frozenset[str]:
    return names(code).union(code.co_freevars, code.co_varnames)


def closure(fn: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def has(code: CodeType, *operations: str) -> bool:
    """Tell whether the code has one of these instructions, far more quickly than `dis` can list them."""
    wanted = [dis.opmap[name] for name in operations if name in dis.opmap]
    return any(number in part.co_code[::2] for part in nested(code) for number in wanted)


def operands(code: CodeType, *operations: str) -> frozenset[str]:
    return _operands(code, operations) if has(code, *operations) else frozenset()


@functools.lru_cache(maxsize=4096)
def _operands(code: CodeType, operations: tuple[str, ...]) -> frozenset[str]:
    steps = (step for part in nested(code) for step in dis.get_instructions(part))
    return frozenset(step.argval for step in steps if step.opname in operations)


def global_names(code: CodeType) -> frozenset[str]:
    return operands(code, "LOAD_GLOBAL", "LOAD_NAME")


@_remembered
def imports(code: CodeType) -> list[str]:
    """Return the modules that the code may import; relative ones with their dots."""
    found = [name for part in code.co_consts if type(part) is CodeType for name in imports(part)]
    if _IMPORT in code.co_code[::2]:
        for statement in _import_statements(code):
            for member in ("", *statement.members):
                found.append("." * statement.level + ".".join(filter(None, (statement.module, member))))
    return found


def leading_imports(code: CodeType) -> list[str]:
    """Return what the function imports before it does anything else."""
    found = []
    for statement in _import_statements(code):
        if not statement.is_leading or statement.level:
            break
        found.append(statement.module)
        found += [f"{statement.module}:{member}" for member in statement.members]
    return found


class _Import(NamedTuple):
    module: str
    members: tuple[str, ...]  # what follows `from module import`
    level: int  # the dots of a relative import
    is_leading: bool  # only imports come before it


@functools.lru_cache(maxsize=4096)
def _import_statements(code: CodeType) -> list[_Import]:
    found, is_leading = [], True
    loaded: list[Any] = [None, None]
    for step in dis.get_instructions(code):
        is_leading &= step.opname.startswith(_IMPORT_STEPS + _PREAMBLE)
        if step.opname.startswith("LOAD_"):
            loaded.append(step.argval)
        elif step.opname == "IMPORT_NAME":
            level, members = loaded[-2:]
            found.append(_Import(step.argval, members or (), level, is_leading))
    return found
