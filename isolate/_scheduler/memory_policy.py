"""What the options mean for a node: which cards, how many trials on each, and with what cap."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .. import _context
from .._errors import DeviceError
from .._node.protocol import GpuReading, Survey
from .._options import Options
from .._text import MIB, count, size
from .sizing import FIRST_GUESS, Sizing

DEFAULT_OVERHEAD = 640 * MIB
_SMALLEST_CAP = 64 * MIB
_ALONE_FROM = 0.85  # a share this large leaves no room for a neighbour


class Share(NamedTuple):
    booking: int
    cap: int | None  # None: the trial has the card to itself


def free(card: GpuReading) -> int:
    return card.total - card.foreign


class MemoryPolicy:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.auto = options.per_device == "auto"
        self.overhead = DEFAULT_OVERHEAD if options.context_overhead is None else options.context_overhead
        self.measurements = 0
        self.sizing = Sizing()
        # A sweep inside a capped trial has only that trial's share, so none of its own may go uncapped.
        self.confined = _context.current().memory_limit is not None

    @property
    def guessing(self) -> bool:
        return self.auto and not self.sizing.needs

    def measured(self, overhead: int) -> None:
        if self.options.context_overhead is None:
            padded = overhead + overhead // 50
            self.overhead = max(self.overhead, padded) if self.measurements else padded
        self.measurements += 1

    def possible(self, card: GpuReading) -> bool:
        """Tell whether a trial would fit if others left. The caller will not, while it waits for us."""
        least = self.overhead + _SMALLEST_CAP
        asked = least if self.options.memory is None else self._asked(card)
        if isinstance(self.options.memory, float) and self.options.memory * card.total < least:
            return False
        return asked <= card.total - card.caller and not (card.exclusive and card.caller)

    def eligible(self, cards: Sequence[GpuReading]) -> list[GpuReading]:
        """Return the cards that may be used now, of those that work."""
        o = self.options
        usable = [card for card in cards if not (card.shared and (card.exclusive or o.devices == "free"))]
        usable = [card for card in usable if self.possible(card)]
        if o.devices != "auto" or len(usable) <= o.width:
            return usable
        # A card past half is passed over only while enough freer ones exist.
        bar = sorted(map(free, usable), reverse=True)[o.width - 1]
        return [card for card in usable if card.foreign * 2 <= card.total or free(card) >= 0.95 * bar]

    def node_limit(self, survey: Survey, cards: Sequence[GpuReading]) -> int | None:
        """Return the most trials that a node runs at once, apart from what its cards allow."""
        o = self.options
        by_cores = max(1, survey.cores // max(1, o.ranks))
        if not survey.cards:
            return by_cores if o.cluster else o.n_jobs or by_cores  # a cluster's nodes share n_jobs
        if not self.auto:
            return None
        return max(len(cards) // o.width, min(o.n_jobs or by_cores, survey.host_slots or 1 << 30), 1)

    def slots(self, card: GpuReading, survey: Survey, cards: Sequence[GpuReading]) -> int:
        """Return how many trials of the usual size share this card."""
        o = self.options
        if card.exclusive:
            return 1
        if isinstance(o.per_device, int):
            return o.per_device
        if o.memory is not None:
            return max(1, int(free(card) / self._asked(card) + (0.03 if isinstance(o.memory, float) else 0)))
        if self.auto:
            return self.sizing.per_card(free(card), self.overhead, self._most(card, survey, cards))
        return math.ceil(o.n_jobs * o.width / len(cards)) if o.n_jobs else 1

    def may_outgrow_guess(self, card: GpuReading, survey: Survey, cards: Sequence[GpuReading]) -> bool:
        return self._most(card, survey, cards) > FIRST_GUESS

    def _most(self, card: GpuReading, survey: Survey, cards: Sequence[GpuReading]) -> int:
        """Return the card's part of the trials that the host can run."""
        portion = max(1, free(card)) / max(1, sum(map(free, cards)))
        return max(1, math.ceil((self.node_limit(survey, cards) or 1) * self.options.width * portion - 0.05))

    def capacity(self, survey: Survey, cards: Sequence[GpuReading]) -> int:
        """Return how many trials the node would run at once."""
        limits = [self.options.n_jobs, self.node_limit(survey, cards)]
        if survey.cards:
            limits.append(sum(self.slots(card, survey, cards) for card in cards) // self.options.width)
        return min(limit for limit in limits if limit is not None)

    def threads(self, survey: Survey, cards: Sequence[GpuReading]) -> int:
        cards = cards or survey.cards
        trials = self.node_limit(survey, cards) if self.auto else self.capacity(survey, cards)
        return max(1, survey.cores // (max(1, trials or 1) * max(1, self.options.ranks)))

    def _asked(self, card: GpuReading) -> int:
        memory = self.options.memory
        if isinstance(memory, float):  # an idle card is never quite empty, and 0.5 must still fit two
            return max(1, int(memory * (free(card) if card.foreign * 20 < card.total else card.total)))
        return (memory or 0) + self.overhead

    def share(self, card: GpuReading, slots: int, floor: int, largest: int) -> Share | None:
        """Return what a trial that needs a cap of at least `floor` gets here; None if it does not belong."""
        if self.options.memory is not None:
            booking = self._asked(card)
        elif floor and floor + self.overhead > _ALONE_FROM * largest:
            return self._all_of(card) if free(card) >= 0.95 * largest else None
        elif floor + self.overhead > free(card):
            return None
        elif slots == 1:
            return self._all_of(card)
        else:
            # When cards are lost, n_jobs may ask the rest for more than they could ever hold.
            slots = max(1, min(slots, (card.total - card.caller) // (self.overhead + _SMALLEST_CAP)))
            booking = max(free(card) // slots, floor + self.overhead)
        cap = booking - self.overhead
        return Share(booking, cap) if cap >= _SMALLEST_CAP or isinstance(self.options.memory, int) else None

    def _all_of(self, card: GpuReading) -> Share | None:
        cap = free(card) - self.overhead
        return Share(free(card), cap if self.confined else None) if cap >= _SMALLEST_CAP else None

    def check(self, surveys: Sequence[Survey]) -> None:
        """Raise DeviceError for a request that no amount of waiting would satisfy."""
        problems = [self._problem(survey) for survey in surveys]
        if problems and all(problems):
            raise DeviceError(problems[0])

    def _problem(self, survey: Survey) -> str:
        o, cards = self.options, [card for card in survey.cards if not card.lost]
        if not survey.cards:
            return ""
        listing = "".join(f"\n  {describe(card)}" for card in survey.cards)
        if len(cards) < o.width:
            return f"A trial needs {count(o.width, 'GPU')} on one machine, but {len(cards)} can be used:{listing}"
        if sum(not (card.exclusive and card.caller) for card in cards) < o.width:
            return f"This process uses a GPU that admits one process at a time. Restart it:{listing}"
        overhead = f"{size(self.overhead)} for its CUDA context"
        fitting = sum(map(self.possible, cards))
        if o.memory is not None:
            if isinstance(o.memory, float) and all(
                self._asked(c) < self.overhead + _SMALLEST_CAP for c in cards
            ):
                return f"memory={o.memory} leaves a trial nothing beyond {overhead}. Give a larger share:{listing}"
            if fitting < o.width:
                wanted = (
                    f"{size(o.memory)} plus {overhead}"
                    if isinstance(o.memory, int)
                    else f"{o.memory:.0%} of a GPU"
                )
                return f"A trial cannot fit: it needs {wanted}.{listing}"
        elif fitting < o.width:
            if not any(card.caller for card in cards):
                return f"A trial cannot fit: it needs more than {overhead}.{listing}"
            return f"This process has filled the GPUs itself, so no trial can start. Restart it:{listing}"
        usable = self.eligible(cards)
        for card in usable if isinstance(o.per_device, int) or (o.n_jobs and o.memory is None) else ():
            slots = self.slots(card, survey, usable)
            each = self._asked(card) if o.memory is not None else self.overhead + _SMALLEST_CAP
            if slots > 1 and slots * each > free(card) * (1.03 if isinstance(o.memory, float) else 1):
                return (
                    f"{slots} trials at once cannot fit on GPU {card.index}: each needs at least {size(each)}, "
                    f"including {overhead}. At most {free(card) // each} would fit.{listing}"
                )
        return ""


def describe(card: GpuReading) -> str:
    if card.lost:
        return f"GPU {card.index}: lost"
    parts = [f"GPU {card.index}: {size(free(card))} free of {size(card.total)}"]
    if card.caller:
        parts.append(f"{size(card.caller)} held by this process")
    if card.promised:
        parts.append(f"{size(card.promised)} booked by another sweep")
    elif card.shared:
        parts.append("in use by another process")
    if card.wanted:
        parts.append("another sweep is first in line")
    if card.exclusive:
        parts.append("exclusive mode")
    return ", ".join(parts)
