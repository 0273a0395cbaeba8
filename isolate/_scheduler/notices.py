"""What the scheduler tells the user. Each thing is said once."""

from __future__ import annotations

from .._node.protocol import Notice
from .._text import count, size
from .memory_policy import describe
from .placing import Placer
from .slots import Slot


class Notices:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._said: set[object] = set()
        self._notices: list[Notice] = []

    def take(self) -> list[Notice]:
        notices, self._notices = self._notices, []
        return notices

    def set_aside(self, uuid: str, why: str) -> None:
        for survey in self._placer.surveys.values():
            for card in survey.cards:
                if card.uuid == uuid and self._is_new(uuid):
                    text = f"GPU {card.index} ({uuid}) is set aside: {why}. Trials run on the GPUs that are left."
                    self._notices.append(Notice(text, warning=True))

    def waiting(self) -> None:
        if not self._is_new("waiting"):
            return
        options = self._placer.options
        cards = [card for survey in self._placer.surveys.values() for card in survey.cards]
        what = "a GPU that nobody else uses" if options.devices == "free" else "GPU memory"
        text = f"Waiting for {what}. {'; '.join(map(describe, cards))}."
        if any(card.promised for card in cards) and options.memory is None and options.devices != "free":
            text += " Sweeps take turns; two that both set memory= can share a card."
        self._notices.append(Notice(text))

    def chosen(self, slot: Slot) -> None:
        """Explain what per_device='auto' gave this slot."""
        policy, card = self._placer.policy, slot.cards[0]
        survey, cards = self._placer.surveys[slot.node], self._placer.usable[slot.node]
        slots, limit = policy.slots(card, survey, cards), policy.node_limit(survey, cards)
        limited = limit and policy.capacity(survey, cards) >= limit
        # Once for each count, or a sweep that hovers between two would never stop talking.
        if not self._is_new((slots, card.total, policy.guessing and not limited)):
            return
        if card.exclusive:
            why = "it is in exclusive mode"
        elif limited and survey.host_slots and survey.host_slots <= (limit or 0):
            why = f"the host's memory holds {count(survey.host_slots, 'trial')}"
        elif limited and policy.options.n_jobs:
            why = f"n_jobs is {policy.options.n_jobs}"
        elif limited:
            why = (
                f"this process may use {count(survey.cores, 'core')} (n_jobs= allows more trials than cores)"
            )
        elif policy.guessing:
            why = "a guess, until the first trials have been measured"
        else:
            why = ""
        if needs := policy.sizing.needs.values():
            span = " to ".join(dict.fromkeys((size(min(needs)), size(max(needs)))))
            why = f"trials have needed {span}{', and ' if why else ''}{why}"
        cap = f"capped at {size(slot.share.cap)}" if slot.share.cap else "uncapped"
        text = f"per_device='auto': {count(slots, 'trial')} per {size(card.total)} GPU, {cap}; {why}."
        self._notices.append(Notice(text))

    def _is_new(self, topic: object) -> bool:
        new = topic not in self._said
        self._said.add(topic)
        return new
