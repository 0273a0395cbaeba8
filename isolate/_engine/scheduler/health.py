"""Telling a GPU that is broken, or does not suit the sweep, from a broken trial.

A hardware error only makes a GPU suspect. It counts against the GPU once the same trial has
got past it on another one; a trial that fails that way everywhere clears every GPU it touched.
Other failures, such as running out of memory, only raise doubts. A GPU on which they come true rests,
twice as long each time, and is then tried again.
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
        self._failures: Counter[str] = Counter()  # in a row
        self._doubts: Counter[str] = Counter()
        self._confirmed: Counter[str] = Counter()
        self._rest: Counter[str] = Counter()  # trials that are to succeed elsewhere first
        self._free_when_doubted: dict[str, int] = {}

    def suspect(self, gpus: Iterable[str]) -> None:
        self._suspects.update(gpus)

    def doubt(self, gpus: Iterable[str], free: int) -> None:
        for gpu in gpus:
            self._doubts[gpu] += 1
            self._free_when_doubted[gpu] = free

    def failed(self, gpus: Iterable[str]) -> None:
        self._failures.update(gpus)

    def keeps_failing(self, gpus: Iterable[str]) -> bool:
        return any(self._failures[gpu] >= _STRIKES for gpu in gpus)

    def is_resting(self, gpu: str, free: int) -> bool:
        """A GPU that fails fast would eat the queue while its case is open."""
        if self._suspects[gpu] + self._strikes[gpu] >= _STRIKES:
            return True
        unchanged = 0.95 * free <= self._free_when_doubted.get(gpu, 0)
        doubted = self._doubts[gpu] + self._confirmed[gpu] >= _STRIKES
        return unchanged and doubted and bool(self._doubts[gpu] or self._rest[gpu])

    def worked(self, gpus: Iterable[str]) -> None:
        self._rest -= Counter(self._rest.keys())
        for gpu in gpus:
            del self._strikes[gpu], self._failures[gpu], self._confirmed[gpu]

    def settle_doubts(self, gpus: Iterable[str], confirmed: Container[str]) -> list[str]:
        """Close a trial's doubts about these GPUs. Return those that now rest."""
        resting = []
        for gpu in gpus:
            self._doubts[gpu] -= 1
            self._confirmed[gpu] += gpu in confirmed
            if gpu in confirmed and self._confirmed[gpu] >= _STRIKES:
                self._rest[gpu] = 2 ** self._confirmed[gpu]
                resting.append(gpu)
        return resting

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
