"""Trials' seeds when there is no `seed=`. They follow the caller's generators, from which each sweep draws once.

So a script that seeds itself gets the same sweeps on every run, and seeding again repeats a sweep.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

from isolate._backend import Backend


class Draw:
    def __init__(self, backends: Sequence[Backend], advance: bool) -> None:
        self._before = _states(backends)
        for backend in backends if advance else ():
            if backend.name in self._before:
                backend.advance_random()
        self._after = _states(backends)

    def numbers(self, backends: Sequence[Backend]) -> dict[str, int]:
        """Return what stands for each generator. A Pool's caller may have used one since."""
        now = _states(backends)
        drawn = {name: self._before[name] for name in now if now[name] == self._after.get(name)}
        return {name: _number((state, 1)) for name, state in (now | drawn).items()}


def _number(value: Any) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:8], "little")


def _states(backends: Sequence[Backend]) -> dict[str, int]:
    found = {backend.name: backend.random_state() for backend in backends}
    return {name: _number((name, state)) for name, state in found.items() if state is not None}
