"""Who runs where, and who runs again.

A seat is a booking: a place on a node, with a share of some GPUs. It is taken when its processes
start and given back only when they are gone. With `reuse` it outlives its trial and takes another.
Every trial that is added ends exactly once: `ended` returns False for it, `cancel` returns True,
or an `Abandon` names it.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .._node.interface import Card, Notice, Survey
from .._parts.options import Options
from .._parts.text import count, size
from .health import Health
from .packing import Packing, Share, describe, free
from .sizing import with_margin

_FREE_RETRIES = 5  # after losing a GPU or node; a trial that takes its machine down must end too
_MAX_GROWTH_STEPS = 3
_START_FAILURES = 3  # in a row, if no worker has ever been ready
_LATE_START_FAILURES = 10

Kind = Literal["ok", "failed", "start_failed", "gpu_memory", "hardware", "blameless", "stale", "cancelled"]


class Ending(NamedTuple):
    kind: Kind
    seconds: float = 0.0
    peak: int | None = None
    requested: int = 0


@dataclass(slots=True)
class Ticket:
    trial: int
    attempts: int = 0
    failures: int = 0
    mishaps: int = 0
    growth: int = 0
    floor: int = 0  # the smallest cap worth trying
    avoid: frozenset[str] = frozenset()


@dataclass(slots=True, eq=False)
class Seat:
    number: int
    node: str
    cards: tuple[Card, ...]
    share: Share
    threads: int
    ticket: Ticket | None = None
    ready: bool = False
    gpus: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.gpus = tuple(card.uuid for card in self.cards)


class Start(NamedTuple):
    seat: Seat
    trial: int
    attempt: int
    new: bool  # false: the seat's process is there already


class Retire(NamedTuple):
    seat: int


class Evict(NamedTuple):
    """End the seat's trial, which is not to blame."""

    seat: int


class Abandon(NamedTuple):
    """These trials will never run, and neither will later ones."""

    trials: list[int]
    reason: str | None  # None: for the reason that the last worker gave when it failed to start


Decision = Start | Retire | Evict | Abandon | Notice


class Scheduler:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.packing = Packing(options)
        self.health = Health()
        self.seats: dict[int, Seat] = {}
        self.surveys: dict[str, Survey] = {}
        self.blocked = False  # trials are waiting for memory that someone else has
        self._usable: dict[str, list[Card]] = {}
        self._threads: dict[str, int] = {}
        self._fresh: deque[Ticket] = deque()
        self._again: list[Ticket] = []
        self._idle: list[Seat] = []
        self._occupants: Counter[str] = Counter()  # seats by node and by card
        self._booked: Counter[str] = Counter()
        self._stuck: Counter[str] = Counter()
        self._numbers = itertools.count()
        self._decisions: list[Decision] = []
        self._start_failures = 0
        self._ever_ready = False
        self._lenient = False
        self._said: set[str] = set()

    # Events

    def add(self, trial: int) -> None:
        self._fresh.append(Ticket(trial))

    def cancel(self, trial: int) -> bool:
        """Drop a trial if it is waiting."""
        for queue in (self._fresh, self._again):
            for ticket in queue:
                if ticket.trial == trial:
                    queue.remove(ticket)
                    self.health.settle(ticket.avoid, guilty=False)
                    return True
        return False

    def surveyed(self, survey: Survey) -> None:
        if survey.host_slots is None and survey.node in self.surveys:
            survey = survey._replace(host_slots=self.surveys[survey.node].host_slots)
        self.surveys[survey.node] = survey
        for card in survey.cards:
            if card.lost and card.uuid not in self.health.set_aside:
                self.health.set_aside.add(card.uuid)
                self._announce_loss(card.uuid, "the driver reports it lost")
                hit = [seat for seat in self.seats.values() if card.uuid in seat.gpus and seat.ticket]
                self._decisions += [Evict(seat.number) for seat in hit]
        self._review(survey.node)
        if survey.node not in self._threads:  # fixed for the sweep, since results can depend on it
            self._threads[survey.node] = self.packing.threads(survey, self._usable[survey.node])

    def node_lost(self, node: str) -> None:
        self.surveys.pop(node, None)
        self._usable.pop(node, None)

    def ready(self, number: int) -> None:
        self.seats[number].ready = self._ever_ready = True
        self._start_failures = 0

    def holding(self, number: int, used: int) -> None:
        """A running trial's memory, context included, has stopped growing."""
        if self.packing.auto and (ticket := self.seats[number].ticket):
            self.packing.sizing.observe(ticket.trial, max(0, used - self.packing.overhead))

    def refused(self, number: int) -> None:
        seat = self.seats[number]
        assert seat.ticket
        seat.ticket.attempts -= 1
        (self._again if seat.ticket.attempts else self._fresh).insert(0, seat.ticket)
        self.released(number)

    def ended(self, number: int, ending: Ending, keep_seat: bool = False) -> bool:
        """Take the end of an attempt. Return whether the trial will run again."""
        seat = self.seats[number]
        ticket, seat.ticket = seat.ticket, None
        assert ticket
        if keep_seat:
            self._idle.append(seat)
        if ending.kind == "ok" and seat.cards:
            self.health.worked(seat.gpus)
            if self.packing.auto:
                self.packing.sizing.observe(ticket.trial, max(ending.peak or 0, ticket.floor // 2))
                self.packing.sizing.time(ending.seconds, finished=True)
        if ending.kind not in ("ok", "cancelled") and self._earns_retry(seat, ticket, ending):
            self._again.append(ticket)
            return True
        if ticket.avoid:
            for uuid in self.health.settle(ticket.avoid, guilty=ending.kind == "ok"):
                self._announce_loss(uuid, "trials fail on it with hardware errors and succeed on other GPUs")
            for node in self.surveys:
                self._review(node)
        return False

    def released(self, number: int, stuck: bool = False) -> None:
        """The seat's processes are gone; or they never will be, and its room is lost."""
        seat = self.seats.pop(number)
        if seat in self._idle:
            self._idle.remove(seat)
        for key in (seat.node, *seat.gpus):
            if stuck:
                self._stuck[key] += 1
            else:
                self._occupants[key] -= 1
                self._booked[key] -= seat.share.booking

    # Questions

    def decide(self) -> list[Decision]:
        if self._again or self._fresh:
            if self._start_failures < (_LATE_START_FAILURES if self._ever_ready else _START_FAILURES):
                self._fill()
                if not self.seats:  # with nothing running, a doubtful card beats none
                    self._lenient = True
                    self._fill()
                    self._lenient = False
            elif all(seat.ready for seat in self.seats.values()):  # nobody is still trying
                self._decisions.append(Abandon(self.drain(), None))
        waiting = bool(self._again or self._fresh)
        for seat in [seat for seat in self._idle if waiting or self._must_yield(seat)]:
            self._idle.remove(seat)
            self._decisions.append(Retire(seat.number))
        self.blocked = waiting and not self.seats and not self.hopeless()
        if self.blocked:
            self._say_why_waiting()
        decisions, self._decisions = self._decisions, []
        return decisions

    def drain(self) -> list[int]:
        trials = [ticket.trial for ticket in (*self._again, *self._fresh)]
        self._again.clear()
        self._fresh.clear()
        return trials

    def has_vacancy(self) -> bool:
        """Tell whether a trial added now would start, or else be the first to wait for someone else."""
        if self._again or self._fresh:
            return False
        return not self.seats or bool(self._idle) or self._find(Ticket(-1), set()) is not None

    def capacity(self) -> int:
        total = sum(
            self.packing.capacity(survey, self._usable[node]) for node, survey in self.surveys.items()
        )
        return max(1, min(total, self.options.n_jobs or total))

    def hopeless(self) -> bool:
        """Tell whether trials are waiting although nothing is left that could ever run them."""
        if self.seats or not (self._again or self._fresh):
            return False
        for node, survey in self.surveys.items():
            limit = self.packing.node_limit(survey, self._usable[node])
            cards = [card for card in self._working(survey) if not self._stuck[card.uuid]]
            if isinstance(self.options.memory, int):
                cards = [card for card in cards if self.options.memory + self.packing.overhead <= card.total]
            if (limit is None or self._stuck[node] < limit) and (
                len(cards) >= self.options.width or not survey.cards
            ):
                return False
        return True

    # Placing

    def _fill(self) -> None:
        claimed: set[str] = set()
        for ticket in list(self._again):
            if self._place(ticket, claimed):
                self._again.remove(ticket)
            else:
                claimed |= self._claim(ticket, claimed)
        while self._fresh and self._place(self._fresh[0], claimed):
            self._fresh.popleft()

    def _place(self, ticket: Ticket, claimed: set[str]) -> bool:
        seat = next((seat for seat in self._idle if self._suits(seat, ticket, claimed)), None)
        if new := seat is None:
            if not (found := self._find(ticket, claimed)):
                return False
            node, cards, share = found
            seat = Seat(next(self._numbers), node, cards, share, self._threads[node])
            self.seats[seat.number] = seat
            for key in (node, *seat.gpus):
                self._occupants[key] += 1
                self._booked[key] += share.booking
            if self.packing.auto and cards and not ticket.floor:
                self._say_what_was_chosen(node, cards[0], share)
        assert seat
        if not new:
            self._idle.remove(seat)
        seat.ticket = ticket
        ticket.attempts += 1
        self._decisions.append(Start(seat, ticket.trial, ticket.attempts, new))
        return True

    def _offers(self, node: str, ticket: Ticket, claimed: set[str]) -> list[tuple[Card, Share, int]]:
        """Return the cards that suit the trial, full or not, each with its share and its slot count."""
        survey, cards = self.surveys[node], self._usable[node]
        largest = self._largest() if ticket.floor else 0
        offers = []
        for card in cards:
            if card.uuid not in claimed and (self._lenient or self._is_trusted(card, ticket)):
                slots = self.packing.slots(card, survey, cards)
                if share := self.packing.share(card, slots, ticket.floor, largest):
                    offers.append((card, share, slots))
        return offers

    def _is_trusted(self, card: Card, ticket: Ticket) -> bool:
        if ticket.avoid:
            return card.uuid not in ticket.avoid
        return not self.health.is_resting(card.uuid)

    def _find(self, ticket: Ticket, claimed: set[str]) -> tuple[str, tuple[Card, ...], Share] | None:
        if self.options.n_jobs and len(self.seats) >= self.options.n_jobs:
            return None
        options: list[tuple[tuple[float, int], str, tuple[Card, ...], Share]] = []
        for node, survey in self.surveys.items():
            limit = self.packing.node_limit(survey, self._usable[node])
            if limit is not None and self._occupants[node] >= limit:
                continue
            if not survey.cards:
                options.append(((self._occupants[node] / survey.cores, 0), node, (), Share(0, None)))
                continue
            offers = self._offers(node, ticket, claimed)
            fits = [(card, fit) for card, share, slots in offers if (fit := self._fit(card, share, slots))]
            fits.sort(key=lambda pair: self._load(pair[0]))  # spread before stacking
            if len(chosen := fits[: self.options.width]) == self.options.width:
                shares = [share for _, share in chosen]
                booking = min(share.booking for share in shares)
                uncapped = all(share.cap is None for share in shares)
                share = (
                    max(shares, key=lambda s: s.booking)
                    if uncapped
                    else Share(booking, booking - self.packing.overhead)
                )
                cards = tuple(sorted((card for card, _ in chosen), key=lambda card: card.index))
                options.append((self._load(chosen[-1][0]), node, cards, share))
        return min(options, key=lambda option: option[0])[1:] if options else None

    def _load(self, card: Card) -> tuple[float, int]:
        return self._occupants[card.uuid] + bool(card.promised), -(self._room(card) >> 28)

    def _room(self, card: Card) -> int:
        return free(card) - card.promised - self._booked[card.uuid]

    def _fit(self, card: Card, share: Share, slots: int) -> Share | None:
        occupants, room = self._occupants[card.uuid], self._room(card)
        if share.cap is None or card.exclusive:
            if occupants or card.promised:
                return None
        elif occupants >= slots and not self.packing.auto:
            return None
        if share.booking <= room:
            return share
        # Shares worked out from slightly different readings must still add up to a full card.
        if room >= 0.97 * share.booking and not isinstance(self.options.memory, int):
            return Share(room, room - self.packing.overhead)
        return None

    def _suits(self, seat: Seat, ticket: Ticket, claimed: set[str]) -> bool:
        if not seat.cards:
            return seat.node in self.surveys
        if self._must_yield(seat):
            return False
        offered = {card.uuid: share for card, share, _ in self._offers(seat.node, ticket, claimed)}
        if not all(uuid in offered for uuid in seat.gpus):
            return False
        wanted = min(offered[uuid].booking for uuid in seat.gpus)
        if seat.share.cap is None and offered[seat.gpus[0]].cap is None:
            return True
        return (
            0.9 * wanted <= seat.share.booking <= 1.3 * wanted and (seat.share.cap or wanted) >= ticket.floor
        )

    def _must_yield(self, seat: Seat) -> bool:
        cards = {card.uuid: card for card in self._usable.get(seat.node, ())}
        return any(uuid not in cards or cards[uuid].wanted for uuid in seat.gpus)

    def _claim(self, ticket: Ticket, claimed: set[str]) -> set[str]:
        """Keep smaller trials off the cards that a waiting retry will get soonest, or it would starve."""
        best: list[Card] = []
        for node in self.surveys:
            cards = sorted(
                (offer[0] for offer in self._offers(node, ticket, claimed)), key=self._room, reverse=True
            )
            if len(cards) >= self.options.width and (not best or self._room(cards[0]) > self._room(best[0])):
                best = cards[: self.options.width]
        return {card.uuid for card in best}

    def _largest(self) -> int:
        """Return the most memory that the trial could have on each of its GPUs."""
        sizes = ([free(c) for c in cards if not self._stuck[c.uuid]] for cards in self._usable.values())
        width = self.options.width
        return max((sorted(node)[-width] for node in sizes if len(node) >= width), default=0)

    def _working(self, survey: Survey) -> list[Card]:
        return [card for card in survey.cards if card.uuid not in self.health.set_aside]

    def _review(self, node: str) -> None:
        self._usable[node] = self.packing.eligible(self._working(self.surveys[node]))

    # Retrying

    def _earns_retry(self, seat: Seat, ticket: Ticket, ending: Ending) -> bool:
        if ending.kind == "stale":
            ticket.attempts -= 1
        lost_card = not self.health.set_aside.isdisjoint(seat.gpus)
        if (ending.kind in ("stale", "blameless") or lost_card) and ticket.mishaps < _FREE_RETRIES:
            ticket.mishaps += 1
            return True
        if ending.kind == "hardware" and self._try_elsewhere(seat, ticket):
            return True
        if ending.kind == "gpu_memory" and self._grow(seat, ticket, ending):
            return True
        self._start_failures += ending.kind == "start_failed"
        ticket.failures += 1
        return ticket.failures <= self.options.retries

    def _try_elsewhere(self, seat: Seat, ticket: Ticket) -> bool:
        tried = ticket.avoid.union(seat.gpus)
        untried = [sum(card.uuid not in tried for card in cards) for cards in self._usable.values()]
        if tried == ticket.avoid or max(untried, default=0) < self.options.width or ticket.mishaps >= 3:
            return False
        self.health.suspect(tried - ticket.avoid)
        ticket.avoid = tried
        ticket.mishaps += 1
        return True

    def _grow(self, seat: Seat, ticket: Ticket, ending: Ending) -> bool:
        if not seat.cards or self.options.memory is not None:
            return False
        cap, largest = seat.share.cap, self._largest()
        if (
            cap is None
        ):  # it was alone, so only a larger card can help, and only a packing sweep looks for one
            packed = self.packing.auto or ticket.floor
            if not packed or seat.share.booking >= 0.95 * largest or ticket.growth > _MAX_GROWTH_STEPS:
                return False
            cap = seat.share.booking
        need = max(cap, (ending.peak or 0) + ending.requested)
        if self.packing.auto:
            self.packing.sizing.observe(ticket.trial, need)
            self.packing.sizing.time(ending.seconds, finished=False)
        ticket.growth += 1
        # One large request says how much is missing; a small one says only that the cap was reached.
        floor = max(with_margin(need), int(cap * (1.3 if ending.requested > cap // 2 else 2)))
        ticket.floor = floor if ticket.growth < _MAX_GROWTH_STEPS else 1 << 60
        return True

    # Explaining

    def _say(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._decisions.append(Notice(text))

    def _announce_loss(self, uuid: str, why: str) -> None:
        for survey in self.surveys.values():
            for card in survey.cards:
                if card.uuid == uuid:
                    text = f"GPU {card.index} ({uuid}) is set aside: {why}. Its trials run elsewhere."
                    self._decisions.append(Notice(text, warning=True))

    def _say_why_waiting(self) -> None:
        cards = [card for survey in self.surveys.values() for card in survey.cards]
        what = "a GPU that nobody else uses" if self.options.devices == "free" else "GPU memory"
        text = f"Waiting for {what}. {'; '.join(map(describe, cards))}."
        if any(card.promised for card in cards) and self.options.memory is None:
            text += " Sweeps that both set memory= can share a card."
        self._say("waiting", text)

    def _say_what_was_chosen(self, node: str, card: Card, share: Share) -> None:
        survey, cards, needs = self.surveys[node], self._usable[node], self.packing.sizing.needs
        slots, limit = self.packing.slots(card, survey, cards), self.packing.node_limit(survey, cards)
        if limit and self.packing.capacity(survey, cards) >= limit:
            why = f"the host's memory holds {limit}" if survey.host_slots == limit else None
            why = why or (
                f"n_jobs is {limit}" if self.options.n_jobs else f"there are {count(survey.cores, 'core')}"
            )
        elif needs:
            why = f"trials have needed {size(min(needs.values()))} to {size(max(needs.values()))}"
        else:
            why = "nothing is measured yet"
        cap = f"capped at {size(share.cap)}" if share.cap else "uncapped"
        # Once for each count, or a sweep that hovers between two would never stop talking.
        self._say(
            f"{slots} on {card.total}",
            f"per_device='auto': {count(slots, 'trial')} per {size(card.total)} GPU, {cap}; {why}.",
        )
