"""Telling a broken card from a broken trial.

A hardware error only makes a card suspect. It counts against the card once the same trial has
got past it on another one; a trial that fails that way everywhere clears every card it touched.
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

    def suspect(self, cards: Iterable[str]) -> None:
        self._suspects.update(cards)

    def is_resting(self, card: str) -> bool:
        """A broken card fails fast, and would eat the queue while the verdict is out."""
        return self._suspects[card] + self._strikes[card] >= _STRIKES

    def worked(self, cards: Iterable[str]) -> bool:
        """Clear the strikes of cards on which a trial has succeeded. Return whether there were any."""
        return sum(self._strikes.pop(card, 0) for card in cards) > 0

    def settle(self, cards: Iterable[str], guilty: Container[str]) -> list[str]:
        """Close a trial's case against these cards. Return those that are now set aside."""
        condemned = []
        for card in cards:
            self._suspects[card] -= 1
            self._strikes[card] += card in guilty
            if self._strikes[card] >= _STRIKES and card not in self.set_aside:
                self.set_aside.add(card)
                condemned.append(card)
        return condemned
