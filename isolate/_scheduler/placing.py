"""Where a trial fits, given the latest surveys and the slots that are taken.

A slot is booked when its processes start and given back only when they are gone. The bookings on a
card never add up to more than was free on it, and an uncapped slot has its cards to itself.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Set
from typing import NamedTuple

from .._node.protocol import GpuReading, Survey
from .health import Health
from .memory_policy import MemoryPolicy, Share, free
from .slots import QueuedTrial, Slot

_SURVEYS_PER_PROBE = 20  # about ten seconds


class Offer(NamedTuple):
    """What a trial would get on a card, once there is room."""

    card: GpuReading
    share: Share
    slots: int


class Spot(NamedTuple):
    node: str
    cards: tuple[GpuReading, ...]
    share: Share


class Placer:
    def __init__(self, policy: MemoryPolicy, health: Health) -> None:
        self.policy, self.health, self.options = policy, health, policy.options
        self.slots: dict[int, Slot] = {}
        self.surveys: dict[str, Survey] = {}
        self.usable: dict[str, list[GpuReading]] = {}
        self._open: set[str] = set()  # usable cards that no other sweep is waiting for
        self._threads: dict[str, int] = {}
        self._occupants: Counter[str] = Counter()  # slots by node and by card
        self._booked: Counter[str] = Counter()
        self._uncapped: Counter[str] = Counter()
        self._stuck: Counter[str] = Counter()
        self._unmeasured: Counter[str] = Counter()  # surveys of a node while trials ran and told nothing
        self._numbers = itertools.count()
        # Plain trials all get the same answers. Keeping them makes a reused slot's next trial cheap.
        self._plain: dict[str, dict[str, Offer]] = {}
        self._full = False
        self._basis = (0, 0)

    def surveyed(self, survey: Survey) -> None:
        node = survey.node
        if survey.host_slots is None and node in self.surveys:
            survey = survey._replace(host_slots=self.surveys[node].host_slots)
        self.surveys[node] = survey
        self.review()
        if node not in self._threads:  # fixed for the sweep, since results can depend on it
            self._threads[node] = self.policy.threads(survey, self.usable[node])
        if self.policy.guessing:
            self._unmeasured[node] += any(slot.ready and slot.node == node for slot in self.slots.values())

    def forget(self, node: str) -> None:
        self.surveys.pop(node, None)
        self.review()

    def review(self) -> None:
        """Take in a change of the surveys or of the cards' health."""
        self.usable = {node: self.policy.eligible(self._working(s)) for node, s in self.surveys.items()}
        self._open = {card.uuid for cards in self.usable.values() for card in cards if not card.wanted}
        self._plain, self._full = {}, False

    def take(self, spot: Spot) -> Slot:
        slot = Slot(next(self._numbers), *spot, self._threads[spot.node])
        self.slots[slot.number] = slot
        self._count(slot, 1)
        return slot

    def release(self, number: int, stuck: bool) -> None:
        slot = self.slots.pop(number)
        if stuck:
            self._stuck.update((slot.node, *slot.gpus))
        else:
            self._count(slot, -1)
        self._full = False

    def find(self, queued: QueuedTrial, claimed: Set[str], lenient: bool = False) -> Spot | None:
        """Return the best place for a new slot. `lenient` allows cards that are under suspicion."""
        self._refresh()
        usual = queued.plain and not lenient
        if (usual and self._full) or (self.options.n_jobs and len(self.slots) >= self.options.n_jobs):
            return None
        found = [best for node in self.surveys if (best := self._best_on(node, queued, claimed, lenient))]
        self._full |= usual and not found and not claimed
        return min(found, key=lambda best: best[0])[1] if found else None

    def suits(self, slot: Slot, queued: QueuedTrial, claimed: Set[str]) -> bool:
        """Tell whether an idle slot may take this trial."""
        if self.must_yield(slot) or not claimed.isdisjoint(slot.gpus):
            return False
        if not slot.cards:
            return True
        self._refresh()
        offers = self._offers(slot.node, queued)
        if not all(uuid in offers for uuid in slot.gpus):
            return False
        wanted = _common([offers[uuid].share for uuid in slot.gpus])
        if slot.share.cap is None and wanted.cap is None:
            return True
        close = 0.9 * wanted.booking <= slot.share.booking <= 1.3 * wanted.booking
        return close and (slot.share.cap or slot.share.booking) >= queued.floor

    def must_yield(self, slot: Slot) -> bool:
        return slot.node not in self.surveys or not self._open.issuperset(slot.gpus)

    def claim(self, queued: QueuedTrial, claimed: Set[str]) -> set[str]:
        """Return the cards that a waiting retry will get soonest. Others must keep off, or it would starve."""
        best: list[GpuReading] = []
        for node in self.surveys:
            cards = [offer.card for uuid, offer in self._offers(node, queued).items() if uuid not in claimed]
            cards.sort(key=self._room, reverse=True)
            if len(cards) >= self.options.width and (not best or self._room(cards[0]) > self._room(best[0])):
                best = cards[: self.options.width]
        return {card.uuid for card in best}

    def has_trusted_cards(self, queued: QueuedTrial) -> bool:
        """Tell whether cards above suspicion will take the trial once other sweeps have left them."""
        return any(
            sum(not self._stuck[uuid] for uuid in self._offers(node, queued)) >= self.options.width
            for node in self.surveys
        )

    def largest(self) -> int:
        """Return the most memory that a trial could have on each of its GPUs."""
        sizes = ([free(c) for c in cards if not self._stuck[c.uuid]] for cards in self.usable.values())
        width = self.options.width
        return max((sorted(node)[-width] for node in sizes if len(node) >= width), default=0)

    def capacity(self) -> int:
        total = sum(self.policy.capacity(survey, self.usable[node]) for node, survey in self.surveys.items())
        return max(1, min(total, self.options.n_jobs or total))

    def exhausted(self) -> bool:
        """Tell whether nothing is left that could ever run a trial."""
        for node, survey in self.surveys.items():
            limit = self.policy.node_limit(survey, self.usable[node])
            cards = [c for c in self._working(survey) if not self._stuck[c.uuid] and self.policy.possible(c)]
            enough = len(cards) >= self.options.width or not survey.cards
            if enough and (limit is None or self._stuck[node] < limit):
                return False
        return True

    def _count(self, slot: Slot, sign: int) -> None:
        for key in (slot.node, *slot.gpus):
            self._occupants[key] += sign
            self._booked[key] += sign * slot.share.booking
            self._uncapped[key] += sign * (slot.share.cap is None)

    def _refresh(self) -> None:
        if (basis := (self.policy.overhead, self.policy.sizing.revision)) != self._basis:
            self._basis, self._plain, self._full = basis, {}, False

    def _offers(self, node: str, queued: QueuedTrial, lenient: bool = False) -> dict[str, Offer]:
        usual = queued.plain and not lenient
        if usual and node in self._plain:
            return self._plain[node]
        survey, cards = self.surveys[node], self.usable[node]
        largest = self.largest() if queued.floor else 0
        offers = {}
        for card in cards:
            doubtful = card.uuid in queued.avoid if queued.avoid else self.health.is_resting(card.uuid)
            if lenient or not doubtful:
                slots = self.policy.slots(card, survey, cards)
                if share := self.policy.share(card, slots, queued.floor, largest):
                    offers[card.uuid] = Offer(card, share, slots)
        if usual:
            self._plain[node] = offers
        return offers

    def _best_on(
        self, node: str, queued: QueuedTrial, claimed: Set[str], lenient: bool
    ) -> tuple[tuple[float, int], Spot] | None:
        survey = self.surveys[node]
        limit = self.policy.node_limit(survey, self.usable[node])
        if limit is not None and self._occupants[node] >= limit:
            return None
        if not survey.cards:
            return (self._occupants[node] / survey.cores, 0), Spot(node, (), Share(0, None))
        fits = [
            (offer.card, share)
            for uuid, offer in self._offers(node, queued, lenient).items()
            if uuid not in claimed and not self._held_back(node, offer.card) and (share := self._fit(*offer))
        ]
        if len(fits) < self.options.width:
            return None
        chosen = sorted(fits, key=lambda fit: self._load(fit[0]))[: self.options.width]
        cards = tuple(sorted((card for card, _ in chosen), key=lambda card: card.index))
        return self._load(chosen[-1][0]), Spot(node, cards, _common([share for _, share in chosen]))

    def _held_back(self, node: str, card: GpuReading) -> bool:
        """A cap cannot shrink, so guesses that filled a card would keep it for as long as their trials run."""
        if not self.policy.guessing:
            return False
        probes = 1 + self._unmeasured[node] // _SURVEYS_PER_PROBE
        return self._occupants[card.uuid] - self._stuck[
            card.uuid
        ] >= probes and self.policy.may_outgrow_guess(card, self.surveys[node], self.usable[node])

    def _fit(self, card: GpuReading, share: Share, slots: int) -> Share | None:
        occupants, room = self._occupants[card.uuid], self._room(card)
        if card.wanted or self._uncapped[card.uuid] or (occupants >= slots and not self.policy.auto):
            return None
        if (share.cap is None or card.exclusive) and (occupants or card.promised):
            return None
        if share.booking <= room:
            return share
        # Shares worked out from slightly different readings must still add up to a full card.
        if share.cap and not isinstance(self.options.memory, int):
            missing = share.booking - room
            if missing <= min(0.03 * share.booking, share.cap / 2):
                return Share(room, share.cap - missing)
        return None

    def _load(self, card: GpuReading) -> tuple[float, int]:
        """Spread before stacking."""
        return self._occupants[card.uuid] + bool(card.promised), -(self._room(card) >> 28)

    def _room(self, card: GpuReading) -> int:
        return free(card) - card.promised - self._booked[card.uuid]

    def _working(self, survey: Survey) -> list[GpuReading]:
        return [card for card in survey.cards if card.uuid not in self.health.set_aside]


def _common(shares: list[Share]) -> Share:
    """Return one share for all the GPUs of a trial."""
    booking = min(share.booking for share in shares)
    caps = [booking - (share.booking - share.cap) for share in shares if share.cap is not None]
    return Share(booking, min(caps, default=None))
