"""Trials' seeds when there is no `seed=`. They follow the caller's generators, which are only read.

So a script that seeds itself gets the same sweep on every run, and one that does not gets a new one.
"""

from __future__ import annotations

import ast
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from .._backend import Backend
from . import program
from .writes import spelling

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_sweeps: Counter[int] = Counter()  # by generator state: a loop would have advanced it, and we do not
_sites: set[tuple[str, int]] = set()  # lines that have led to a sweep


def _number(value: Any) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:8], "little")


def states(backends: Sequence[Backend]) -> dict[str, int]:
    found = {backend.name: backend.random_state() for backend in backends}
    return {name: _number((name, state)) for name, state in found.items() if state is not None}


def turns(backends: Sequence[Backend]) -> dict[str, int]:
    """Count a new sweep. Return how many have started from each generator's state since it was seeded."""
    now = states(backends)
    for package in _seeded_just_now():
        named = [name for name in now if name.partition(".")[0] == package]
        for name in named or now:  # any other package's helper seeds them all
            del _sweeps[now[name]]
    _sites.update((program.text_of(f.f_code.co_filename).name, f.f_lineno) for f in program.frames())
    _sweeps.update(now.values())
    return {name: _sweeps[state] for name, state in now.items()}


def for_sweep(backends: Sequence[Backend], turns: dict[str, int]) -> dict[str, int]:
    return {name: _number((state, turns.get(name, 1))) for name, state in states(backends).items()}


def _seeded_just_now() -> Iterator[str]:
    """Yield whose generators the program has seeded since its last sweep.

    Their state cannot tell: it is the same after seeding again as after a sweep, which draws nothing.
    """
    for frame in program.frames():
        text, scope = program.definition(frame.f_code)
        nodes: list[Any] = program.nodes(scope) if scope else []
        around = [
            n for n in nodes if isinstance(n, _LOOPS) and n.lineno <= frame.f_lineno <= (n.end_lineno or 0)
        ]
        start = max((loop.lineno for loop in around), default=0)
        earlier = [line for name, line in _sites if name == text.name and start <= line < frame.f_lineno]
        inner = {part for n in nodes[1:] if isinstance(n, program.FUNCTIONS) for part in program.nodes(n)}
        for node in nodes:
            if isinstance(node, ast.Call) and max(earlier, default=start) <= node.lineno <= frame.f_lineno:
                first, *rest = spelling(node.func).split(".")
                if "seed" in [first, *rest][-1].lower() and node not in inner:
                    module = program.variables(frame).get(first)
                    yield getattr(module, "__name__", "").partition(".")[0] if rest else ""
        if around or earlier:
            return
