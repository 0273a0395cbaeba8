"""Telling a broken GPU from a broken trial.

A hardware error only makes a GPU suspect. It counts against the GPU once the same trial has
got past it on another one; a trial that fails that way everywhere clears every GPU it touched.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable

_STRIKES = 2


class Health:
    def __init__(self) -> None:
        self.set_aside: set[str] = set()
        self._suspects: Counter[str] = Counter()
        self._strikes: Counter[str] = Counter()

    def suspect(self, gpus: Iterable[str]) -> None:
        self._suspects.update(gpus)

    def is_resting(self, gpu: str) -> bool:
        """A broken GPU fails fast, and would eat the queue while its case is open."""
        return self._suspects[gpu] + self._strikes[gpu] >= _STRIKES

    def worked(self, gpus: Iterable[str]) -> None:
        for gpu in gpus:
            del self._strikes[gpu]

    def settle(self, gpus: Iterable[str], guilty: Container[str]) -> list[str]:
        """Close a trial's case against these GPUs. Return those that are now set aside."""
        condemned = []
        for gpu in gpus:
            self._suspects[gpu] -= 1
            self._strikes[gpu] += gpu in guilty
            if self._strikes[gpu] >= _STRIKES and gpu not in self.set_aside:
                self.set_aside.add(gpu)
                condemned.append(gpu)
        return condemned
