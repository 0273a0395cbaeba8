"""Inputs that no variable leads to: what the calling program has set in other modules, and its seeds."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from isolate._backend import Backend
from isolate._state.snapshot import places
from isolate._state.snapshot.capture import Capture
from isolate._state.text import code, program
from isolate._state.writes.stores import spelling
from isolate._system import origins

from .given import Given
from .input_digest import is_users_function

_SEEDS = re.compile(r"(?:manual_|set_|set_random_)?seed(?:_all|_everything)?")
_READS_ARGUMENTS = {"argv", "parse_args", "parse_known_args"}


def add_settings(given: Given, capture: Capture, backends: Sequence[Backend]) -> None:
    for backend in backends:
        for name, value in sorted(backend.inputs(given.names).items()):
            given.add(f"{backend.name}'s {name}", value)
    carried = {entry[0][:2] for entries in capture.assigned.values() for entry in entries}
    assigned = {}
    for module, steps in capture.set_up.assignments:
        is_used = origins.top(module) in capture.packages()
        if is_used and (
            (module, steps) in carried or (origins.is_users(module) and steps[0][1] in given.names)
        ):
            with contextlib.suppress(Exception):  # that line has not run
                value = functools.reduce(places.follow, steps, sys.modules[module])
                assigned[".".join([module, *(str(key) for _, key in steps)])] = value
    given.add_values("what the script assigns in other modules", assigned)
    if given.names & _READS_ARGUMENTS and not program.is_interactive():
        given.add("the command line", sys.argv[1:])


def add_seeds(given: Given) -> None:
    """Trials' streams follow the caller's generators, whose state does not tell whether they were seeded."""
    main, frames = vars(sys.modules["__main__"]), program.frames()
    running = [(*program.definition(frame.f_code), frame) for frame in reversed(frames)]
    names = {text.name for text, node, _ in running if isinstance(node, ast.Module)}
    seeds: dict[str, list[int]] = {}  # a later call of one function takes the place of an earlier one
    for text in program.texts():
        if text.name not in names:
            seeds.update(_seeding(text.tree, main))
    for _, node, frame in running:
        if node:
            seeds.update(_seeding(node, program.variables(frame), before=frame.f_lineno))
    for name, numbers in seeds.items():
        given.add(f"the seed in {name}()", numbers)


def _seeding(
    scope: ast.AST, variables: Mapping[str, Any], before: int = sys.maxsize, depth: int = 2
) -> Iterator[tuple[str, list[int]]]:
    """Yield each call that seeds, itself or as a helper of the user's, with its numbers."""
    for call in _calls(scope):
        if (call.end_lineno or 0) >= before:
            continue
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        values = [program.value_of(argument, variables) for argument in arguments]
        called = program.value_of(call.func, variables)
        if is_users_function(called):
            if depth and any(map(_SEEDS.fullmatch, code.names(called.__code__))):
                node = program.definition(called.__code__)[1]
                inner = _seeding(node, called.__globals__, depth=depth - 1) if node else ()
                values += [*(called.__defaults__ or ()), *(n for _, numbers in inner for n in numbers)]
                yield spelling(call.func), _numbers(values)
        elif _SEEDS.fullmatch(spelling(call.func).rpartition(".")[2]):
            yield spelling(call.func), _numbers(values)


def _calls(scope: ast.AST) -> Iterator[ast.Call]:
    for node in ast.iter_child_nodes(scope):
        if not isinstance(node, (*program.FUNCTIONS, ast.ClassDef)):
            yield from _calls(node)
            yield from [node] if isinstance(node, ast.Call) else ()


def _numbers(values: Iterable[Any]) -> list[int]:
    return [value for value in values if type(value) is int]
