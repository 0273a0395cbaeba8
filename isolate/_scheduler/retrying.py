"""Which failed trials run again, and on what terms."""

from __future__ import annotations

from .placing import Placer
from .seats import Ending, Seat, Ticket
from .sizing import with_margin

_FREE_RETRIES = 5  # after losing a GPU or node; a trial that takes its machine down must end too
_MAX_SUSPECTS = 3  # seats that one trial may call broken
_GROWTH_STEPS = 3  # the last is to run alone
_EVERYTHING = 1 << 60


def is_excused(placer: Placer, seat: Seat, ticket: Ticket, ending: Ending) -> bool:
    """Tell whether a failure earns a retry on top of `retries`, and note its terms on the ticket."""
    if ending.kind == "stale":
        ticket.attempts -= 1
    lost_card = not placer.health.set_aside.isdisjoint(seat.gpus)
    if (ending.kind in ("stale", "blameless") or lost_card) and ticket.mishaps < _FREE_RETRIES:
        ticket.mishaps += 1
        return True
    if ending.kind == "hardware":
        return _move(placer, seat, ticket)
    return ending.kind == "gpu_memory" and _grow(placer, seat, ticket, ending)


def _move(placer: Placer, seat: Seat, ticket: Ticket) -> bool:
    width, tried = placer.options.width, ticket.avoid.union(seat.gpus)
    untried = [sum(card.uuid not in tried for card in cards) for cards in placer.usable.values()]
    if tried == ticket.avoid or max(untried, default=0) < width or len(tried) > _MAX_SUSPECTS * width:
        return False
    placer.health.suspect(tried - ticket.avoid)
    ticket.avoid = tried
    placer.review()
    return True


def _grow(placer: Placer, seat: Seat, ticket: Ticket, ending: Ending) -> bool:
    packing, (booking, cap) = placer.packing, seat.share
    if not seat.cards or placer.options.memory is not None or ticket.growth > _GROWTH_STEPS:
        return False
    need = max(cap or booking, (ending.peak or 0) + ending.requested)
    if cap is None or packing.confined:
        # After a run alone only a larger card can help, and only a sweep that packs looks for one.
        packs = cap or ticket.floor or packing.auto
        if not packs or booking >= 0.95 * placer.largest():
            return False
    if packing.auto:
        packing.sizing.observe(ticket.trial, need)
        packing.sizing.time(ending.seconds, finished=False)
    ticket.growth += 1
    # One large request says how much is missing; a small one says only that the cap was reached.
    had = cap or booking
    floor = max(with_margin(need), int(had * (1.3 if ending.requested > had // 2 else 2)))
    ticket.floor = floor if ticket.growth < _GROWTH_STEPS else _EVERYTHING
    return True
