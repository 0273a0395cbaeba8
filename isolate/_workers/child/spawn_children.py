"""Processes that a trial starts with multiprocessing's spawn or forkserver.

In a loop they would run the script's top level again. A script here needs no main guard, so they must not:
they get the caller's state, as the trial did.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from isolate._backend import Backend
from isolate._state.pickles import parcel
from isolate._workers.wire.messages import Sources, State
from isolate._workers.wire.pieces import Parcel, Pieces

from . import patches
from .carried import Carried
from .imports import ImportHook
from .repeated_import import sparing_files

_CHANGES_VALUES = re.compile(r"set_default_\w+|set_floatx|set_config|seterr")


class Inheritance:
    """Is pickled with each spawned process, and applies the state as it is unpickled there."""

    def __init__(
        self,
        carried: Carried,
        sources: Sources,
        backends: Parcel,
        environment: Mapping[str, str],
        warn: Callable[[str], None],
    ) -> None:
        self._carried, self._sources, self._backends = carried, sources, backends
        self._environment, self._warn = environment, warn

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.context import get_spawning_popen

        if not type(get_spawning_popen()).__module__.startswith("multiprocessing."):
            return tuple, ()  # loky's processes run no script in a loop either
        state = self._carried.state
        if change := next(_set_under_guard("".join(state.texts[:1]), self._sources.modules), None):
            self._warn(
                f"Line {change[0]} of the script changes {change[1]} under the main guard. Processes that a trial "
                "starts with spawn see that change, and in a loop they would not. Fix: make it above the guard, "
                "or pass the value to them."
            )
        return _inherit, (
            state._replace(pieces=_inline(state.pieces)),
            self._sources._replace(texts=_inline(self._sources.texts)),
            self._backends,
            self._environment,
            self._carried.answers,
        )


def _inline(pieces: Pieces) -> Pieces:
    return Pieces.of([memoryview(piece) for piece in pieces.open()], sys.maxsize)


def _inherit(
    state: State,
    sources: Sources,
    packed: Parcel,
    environment: Mapping[str, str],
    answers: Mapping[Any, int | None],
) -> Inheritance:
    def silent(text: object) -> None:
        """The trial has said it."""

    imports = ImportHook(sources)
    imports.around_repeated = sparing_files
    patches.serve_spawned_children(imports.when_imported)
    backends: Sequence[Backend] = parcel.unpack(packed)[0]
    carried = Carried(state, imports, backends, environment, lambda doubt: None, silent)
    carried.answers.update(answers)
    carried.begin()
    carried.loaded()
    return Inheritance(carried, sources, packed, environment, silent)


def _set_under_guard(script: str, users_modules: Collection[str]) -> Iterator[tuple[int, str]]:
    """Find where a guarded script changes what a second run of its top level would leave otherwise."""
    from isolate._state.text import program  # few workers need it

    body = program.parse(script).body
    guards = [n for n in body if isinstance(n, ast.If) and ast.unparse(n.test) == "__name__ == '__main__'"]
    names = {name for node in body for name in _names_bound(node, users_modules)}
    called = {ast.unparse(n.func) for guard in guards for n in ast.walk(guard) if isinstance(n, ast.Call)}
    mains = [n for n in body if isinstance(n, ast.FunctionDef) and n.name in called]
    for block in (*guards, *mains):
        nodes = list(ast.walk(block))
        own = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        own -= {name for n in nodes if isinstance(n, ast.Global) for name in n.names}
        shared = names if block in guards else names - own
        for node in nodes:
            if isinstance(node, ast.Call) and _CHANGES_VALUES.fullmatch(getattr(node.func, "attr", "")):
                yield node.lineno, f"a setting with {ast.unparse(node.func)}()"
            elif isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) and type(node.ctx) is ast.Store:
                if re.split(r"\W", target := ast.unparse(node))[0] in shared:
                    yield node.lineno, target


def _names_bound(node: ast.stmt, users_modules: Collection[str]) -> list[str]:
    match node:
        case ast.Import(names):
            return [
                name.asname or name.name.partition(".")[0] for name in names if name.name in users_modules
            ]
        case ast.ImportFrom(module, names) if module in users_modules:
            return [name.asname or name.name for name in names]
        case ast.Assign([ast.Name(name), *_]) | ast.AnnAssign(ast.Name(name)) | ast.ClassDef(name):
            return [name]
    return []
