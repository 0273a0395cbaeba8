"""What a function's bytecode does, apart from where its lines are, and which variables it reads."""

from __future__ import annotations

import bisect
import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_PADDING = ("NOP", "EXTENDED_ARG", "NOT_TAKEN")
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_HAS_DOCSTRING = 1 << 26  # a flag from Python 3.14 on


class Read(NamedTuple):
    """A variable as the code reads it: `args.lr`, or `config["model"]["depth"]`."""

    is_global: bool  # or else in the closure
    name: str
    steps: tuple[tuple[str, str], ...]  # "attribute" or "item", and its name or key


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _PADDING]


def meaning(code: CodeType) -> tuple[Any, ...]:
    """Return a value that stays the same under a new comment or docstring. Inner code objects are left in it."""
    steps = _instructions(code)
    offsets = [step.offset for step in steps]

    def position(offset: int) -> int:
        return bisect.bisect_left(offsets, offset)

    words: list[Any] = []
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        if following and following.argval in ("__firstlineno__", "__doc__") and "STORE" in following.opname:
            continue  # in the body of a class
        words += [step.opname, position(step.argval) if step.opcode in _JUMPS else step.argval]
    entries = getattr(dis.Bytecode(code), "exception_entries", ())
    handlers = [(position(entry.start), position(entry.end), position(entry.target)) for entry in entries]
    arguments = code.co_argcount, code.co_kwonlyargcount, code.co_flags & ~_HAS_DOCSTRING
    return words, handlers, arguments, code.co_varnames


@functools.lru_cache(maxsize=4096)
def reads(code: CodeType) -> tuple[Read, ...]:
    return tuple(dict.fromkeys(_reads(code, frozenset(code.co_freevars))))


def reads_of_first_argument(code: CodeType) -> list[Read]:
    """`super()` reads all of it, and so does a load that is fused with another."""
    if not code.co_argcount:
        return []
    name, steps = code.co_varnames[0], _instructions(code)
    found = [read for read in _reads(code, frozenset([name])) if not read.is_global or read.name == "super"]
    for at, step in enumerate(steps):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if "LOAD_FAST" in step.opname and name in names and name not in code.co_cellvars:
            if (path := _path(steps[at + 1 : at + 20]) if names[-1] == name else ()) is not None:
                found.append(Read(False, name, path))
    return found


def _reads(code: CodeType, closure: frozenset[str]) -> Iterator[Read]:
    steps = _instructions(code)
    for at, step in enumerate(steps):
        is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        if is_global or ("DEREF" in step.opname and "LOAD" in step.opname and step.argval in closure):
            if (path := _path(steps[at + 1 : at + 20])) is not None:
                yield Read(is_global, step.argval, path)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _reads(inner, closure.intersection(inner.co_freevars))


def _path(following: list[dis.Instruction]) -> tuple[tuple[str, str], ...] | None:
    """Return the steps that come straight after a variable; None if they only lead to an assignment."""
    path: list[tuple[str, str]] = []
    rest = iter(following)
    # Where a jump lands, the value may be another: `(a if x else b).lr`.
    for step in itertools.takewhile(lambda step: not step.is_jump_target, rest):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(("attribute", step.argval))
        elif step.opname == "STORE_ATTR":
            return None
        elif step.opname == "LOAD_CONST" and type(step.argval) is str and (use := next(rest, None)):
            if use.opname == "STORE_SUBSCR" and not use.is_jump_target:
                return None
            if use.is_jump_target or not (use.opname == "BINARY_SUBSCR" or use.argrepr == "[]"):
                break
            path.append(("item", step.argval))
        else:
            break
    return tuple(path)
