"""Reading a function's bytecode."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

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


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(maxsize=1024)
def global_names(code: CodeType) -> frozenset[str]:
    steps = (step for part in nested(code) for step in dis.get_instructions(part))
    return frozenset(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))


def leading_imports(code: CodeType) -> list[str]:
    """Return what the function imports before it does anything else."""
    modules: list[str] = []
    constants: list[Any] = [None, None]
    for step in dis.get_instructions(code):
        if not step.opname.startswith(_IMPORT_STEPS + _PREAMBLE):
            break
        if step.opname.startswith("LOAD_"):
            constants.append(step.argval)
        elif step.opname == "IMPORT_NAME":
            level, members = constants[-2:]
            if level:
                break
            modules += [step.argval, *(f"{step.argval}:{member}" for member in members or ())]
    return modules
