"""The queue of trials: events in, decisions out. There is no I/O here and no clock.

Every trial that is added ends exactly once: `ended` returns False for it, `cancel` returns True,
or it is named by an `Abandon` or by `drain`.
"""

from __future__ import annotations

from collections import OrderedDict

from .._node.interface import Survey
from .._parts.options import Options
from . import retrying
from .explaining import Narrator
from .health import Health
from .packing import Packing
from .placing import Placer
from .seats import Abandon, Decision, Ending, Evict, Kind, Retire, Seat, Start, Ticket

__all__ = ["Abandon", "Decision", "Ending", "Evict", "Kind", "Retire", "Scheduler", "Seat", "Start"]

_START_FAILURES = 3  # in a row, if no worker has ever been ready
_LATE_START_FAILURES = 10


class Scheduler:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.packing = Packing(options)
        self.health = Health()
        self._placer = Placer(self.packing, self.health)
        self._narrator = Narrator(self._placer)
        self.seats = self._placer.seats
        self.surveys = self._placer.surveys
        self.blocked = False  # trials are waiting for memory that someone else has
        self._fresh: OrderedDict[int, Ticket] = OrderedDict()
        self._again: OrderedDict[int, Ticket] = OrderedDict()
        self._idle: dict[int, Seat] = {}
        self._decisions: list[Decision] = []
        self._start_failures = 0
        self._ever_ready = False

    # Events

    def add(self, trial: int) -> None:
        self._fresh[trial] = Ticket(trial)

    def cancel(self, trial: int) -> bool:
        """Drop a trial if it is waiting."""
        ticket = self._fresh.pop(trial, None) or self._again.pop(trial, None)
        if ticket and ticket.avoid:
            self._settle(ticket, guilty=frozenset())
        return ticket is not None

    def surveyed(self, survey: Survey) -> None:
        lost = [card.uuid for card in survey.cards if card.lost and card.uuid not in self.health.set_aside]
        self.health.set_aside.update(lost)
        self._placer.surveyed(survey)
        for uuid in lost:
            self._narrator.set_aside(uuid, "the driver reports it lost")
            self._decisions += [Evict(s.number) for s in self.seats.values() if uuid in s.gpus and s.ticket]
        self._retire_unwelcome()

    def node_lost(self, node: str) -> None:
        self._placer.forget(node)

    def ready(self, number: int) -> None:
        self.seats[number].ready = self._ever_ready = True
        self._start_failures = 0

    def holding(self, number: int, used: int) -> None:
        """A running trial's memory, context included, has stopped growing."""
        if self.packing.auto and (ticket := self.seats[number].ticket):
            self.packing.sizing.observe(ticket.trial, max(0, used - self.packing.overhead))

    def refused(self, number: int) -> None:
        """The node did not start the seat, since its room had been taken."""
        ticket = self.seats[number].ticket
        assert ticket
        ticket.attempts -= 1
        queue = self._again if ticket.attempts else self._fresh
        queue[ticket.trial] = ticket
        queue.move_to_end(ticket.trial, last=False)
        self.released(number)

    def ended(self, number: int, ending: Ending, keep_seat: bool = False) -> bool:
        """Take the end of an attempt. Return whether the trial will run again."""
        seat = self.seats[number]
        ticket, seat.ticket = seat.ticket, None
        assert ticket
        if keep_seat and self._placer.must_yield(seat):
            self._decisions.append(Retire(number))
        elif keep_seat:
            self._idle[number] = seat
        if ending.kind == "ok":
            self._learn(seat, ticket, ending)
        elif ending.kind != "cancelled" and self._earns_retry(seat, ticket, ending):
            self._again[ticket.trial] = ticket
            return True
        if ticket.avoid:
            self._settle(ticket, ticket.avoid.difference(seat.gpus) if ending.kind == "ok" else frozenset())
        return False

    def released(self, number: int, stuck: bool = False) -> None:
        """The seat's processes are gone; or they never will be, and its room is lost."""
        self._idle.pop(number, None)
        self._placer.release(number, stuck)

    # Questions

    def decide(self) -> list[Decision]:
        if self._again or self._fresh:
            if self._start_failures < (_LATE_START_FAILURES if self._ever_ready else _START_FAILURES):
                self._fill()
            elif all(seat.ready for seat in self.seats.values()):  # nobody is still trying
                self._decisions.append(Abandon(self.drain(), None))
        if waiting := bool(self._again or self._fresh):  # idle seats suit none of them, and hold their room
            self._decisions += map(Retire, self._idle)
            self._idle.clear()
        self.blocked = waiting and not self.seats and not self.hopeless()
        if self.blocked:
            self._narrator.waiting()
        decisions, self._decisions = self._decisions, []
        return [
            *self._narrator.take(),
            *(d for d in decisions if type(d) is not Retire or d.seat in self.seats),
        ]

    def drain(self) -> list[int]:
        trials = [*self._again, *self._fresh]
        for trial in trials:
            self.cancel(trial)
        return trials

    def has_vacancy(self) -> bool:
        """Tell whether a trial added now would start, or else be the first to wait for someone else."""
        if self._again or self._fresh:
            return False
        return not self.seats or bool(self._idle) or self._placer.find(Ticket(-1), set()) is not None

    def capacity(self) -> int:
        return self._placer.capacity()

    def hopeless(self) -> bool:
        """Tell whether trials are waiting although nothing is left that could ever run them."""
        return not self.seats and bool(self._again or self._fresh) and self._placer.exhausted()

    # The queue

    def _fill(self) -> None:
        claimed: set[str] = set()
        for ticket in list(self._again.values()):
            if self._place(ticket, claimed):
                del self._again[ticket.trial]
            else:
                claimed |= self._placer.claim(ticket, claimed)
        while self._fresh and self._place(next(iter(self._fresh.values())), claimed):
            self._fresh.popitem(last=False)

    def _place(self, ticket: Ticket, claimed: set[str]) -> bool:
        placer = self._placer
        # The latest first: its process is the warmest.
        if seat := next((s for s in reversed(self._idle.values()) if placer.suits(s, ticket, claimed)), None):
            del self._idle[seat.number]
            new = False
        else:
            # With nothing running and nothing better to wait for, a doubtful card beats none.
            lenient = not self.seats and not placer.has_trusted_cards(ticket)
            if not (spot := placer.find(ticket, claimed, lenient)):
                return False
            seat, new = placer.take(spot), True
            if self.packing.auto and seat.cards and not ticket.floor:
                self._narrator.chosen(seat)
        seat.ticket = ticket
        ticket.attempts += 1
        self._decisions.append(Start(seat, ticket.trial, ticket.attempts, new))
        return True

    def _retire_unwelcome(self) -> None:
        for seat in [seat for seat in self._idle.values() if self._placer.must_yield(seat)]:
            del self._idle[seat.number]
            self._decisions.append(Retire(seat.number))

    def _learn(self, seat: Seat, ticket: Ticket, ending: Ending) -> None:
        if self.health.worked(seat.gpus):
            self._placer.review()
        if self.packing.auto and seat.cards:
            self.packing.sizing.observe(ticket.trial, ending.peak or 0)
            self.packing.sizing.time(ending.seconds, finished=True)

    def _earns_retry(self, seat: Seat, ticket: Ticket, ending: Ending) -> bool:
        if retrying.is_excused(self._placer, seat, ticket, ending):
            return True
        self._start_failures += ending.kind == "start_failed"
        ticket.failures += 1
        return ticket.failures <= self.options.retries

    def _settle(self, ticket: Ticket, guilty: frozenset[str]) -> None:
        for uuid in self.health.settle(ticket.avoid, guilty):
            self._narrator.set_aside(uuid, "trials fail on it with hardware errors and succeed on other GPUs")
        self._placer.review()
        self._retire_unwelcome()
