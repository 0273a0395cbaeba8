"""Which failed trials run again, and on what terms."""

from __future__ import annotations

from collections.abc import Set

from .placing import Placer
from .sizing import with_margin
from .slots import AttemptOutcome, QueuedTrial, Slot

_FREE_RETRIES = 5  # after losing a GPU or node; a trial that takes its machine down must end too
_MAX_SUSPECTS = 3  # slots that one trial may call broken
_GROWTH_STEPS = 3  # the last is to run alone
_EVERYTHING = 1 << 60


def is_excused(placer: Placer, slot: Slot, queued: QueuedTrial, outcome: AttemptOutcome) -> bool:
    """Tell whether a failure earns a retry on top of `retries`, and note the retry's terms."""
    if outcome.kind in ("stale", "limit"):
        queued.attempts -= 1
    if outcome.kind == "limit":
        others = placer.slots_on(slot.node) - 1
        placer.ceilings[slot.node] = max(1, min(others, placer.ceilings.get(slot.node, others)))
        if others:
            return True
    lost_gpu = not placer.health.set_aside.isdisjoint(slot.gpus)
    lacked_its_booking = (outcome.squeezed or slot.shorted) and not slot.overdraft
    # A child's refusal reaches the trial as any error at all.
    may_be_refused = outcome.kind == "gpu_memory" or (outcome.kind == "failed" and slot.shorted)
    ours = outcome.kind in ("stale", "limit", "blameless") or (may_be_refused and lacked_its_booking)
    if (ours or lost_gpu) and queued.mishaps < _FREE_RETRIES:
        queued.mishaps += 1
        return True
    had_fellow_clients = slot.had_neighbours and not placer.overlapping.isdisjoint(slot.gpus)
    if outcome.may_be_shared and had_fellow_clients and queued.mishaps < _FREE_RETRIES:
        # Only a run alone tells whose fault it was, and keeps the culprit from doing it again to others.
        queued.mishaps += 1
        if queued.request.memory is None:
            queued.floor = _EVERYTHING
        else:
            queued.slack = _EVERYTHING
        return True
    if outcome.kind == "hardware":
        return _move(placer, slot, queued)
    return outcome.kind == "gpu_memory" and _make_room(placer, slot, queued, outcome)


def steer_away(placer: Placer, slot: Slot, queued: QueuedTrial) -> None:
    """Send one of the user's `retries` to another GPU, if this one has been failing."""
    if placer.health.keeps_failing(slot.gpus) and _has_others(placer, queued, queued.doubts.union(slot.gpus)):
        _doubt(placer, slot, queued)


def _has_others(placer: Placer, queued: QueuedTrial, tried: Set[str]) -> bool:
    nodes = (placer.usable(node, queued.request) for node in placer.surveys)
    return any(sum(gpu.uuid not in tried for gpu in gpus) >= queued.request.width for gpus in nodes)


def _doubt(placer: Placer, slot: Slot, queued: QueuedTrial) -> None:
    placer.health.doubt(set(slot.gpus) - queued.doubts, slot.least_free)
    queued.doubts = queued.doubts.union(slot.gpus)


def _move(placer: Placer, slot: Slot, queued: QueuedTrial) -> bool:
    tried = queued.avoid.union(slot.gpus)
    too_many = len(tried) > _MAX_SUSPECTS * queued.request.width
    if tried == queued.avoid or too_many or not _has_others(placer, queued, tried):
        return False
    placer.health.suspect(tried - queued.avoid)
    queued.avoid = tried
    return True


def _make_room(placer: Placer, slot: Slot, queued: QueuedTrial, outcome: AttemptOutcome) -> bool:
    booking, cap = slot.share
    if not slot.gpus or queued.growth > _GROWTH_STEPS + 1:
        return False
    # A neighbour can pass its booking and be gone between two surveys. Only a run alone rules that out.
    suspects_neighbour = outcome.by_driver and slot.had_neighbours
    if queued.request.memory is not None:
        if slot.overdraft:
            return _may_be_its_context(placer, slot, queued) and _clear_around(placer, slot, queued)
        is_memory = outcome.certain or suspects_neighbour
        return is_memory and slot.failed_below_cap(outcome) and _clear_around(placer, slot, queued)
    always_capped = placer.policy.confined or queued.needs_cap
    alone = cap is None or (always_capped and booking >= 0.95 * placer.largest(queued.request))
    overhead = placer.policy.overhead(slot.readings[0])
    if not outcome.certain:
        if alone or (queued.had_benefit_of_doubt and not suspects_neighbour):
            return False
        queued.had_benefit_of_doubt = True
    elif placer.policy.auto and (slot.overdraft or not slot.crowded):
        need = slot.overdraft - overhead if slot.overdraft else max(cap or booking, outcome.need)
        placer.policy.sizing.observe(queued.trial, need)
        placer.policy.sizing.time(outcome.seconds, finished=False)
    queued.growth += 1
    if alone:
        return _find_roomier(placer, slot, queued, outcome) or _lift_reserve(slot, queued, outcome)
    had = cap or booking
    if queued.growth >= _GROWTH_STEPS:
        queued.floor = _EVERYTHING
    elif slot.overdraft or outcome.by_driver:
        # The room was missing outside the cap, and a framework might take all of a larger one.
        wanted = max(with_margin(slot.overdraft), int(1.5 * booking))
        queued.floor, queued.slack = had, max(0, wanted - had - overhead)
    else:
        # One large request says how much is missing; a small one says only that the cap was reached.
        queued.floor = max(with_margin(outcome.need), int(had * (1.3 if outcome.requested > had // 2 else 2)))
    return True


def _may_be_its_context(placer: Placer, slot: Slot, queued: QueuedTrial) -> bool:
    """The allowance for a context is isolate's guess, so a trial does not fail for up to as much again."""
    allowance = placer.policy.overhead(slot.readings[0])
    is_guessed = placer.options.context_overhead is None
    return is_guessed and not queued.slack and slot.overdraft <= (slot.share.cap or 0) + 2 * allowance


def _clear_around(placer: Placer, slot: Slot, queued: QueuedTrial) -> bool:
    """Keep the user's cap, and book more beside it: first a second context, and then the whole GPU."""
    if queued.slack == _EVERYTHING:
        return False
    queued.slack = _EVERYTHING if queued.slack else max(1, placer.policy.overhead(slot.readings[0]))
    return True


def _find_roomier(placer: Placer, slot: Slot, queued: QueuedTrial, outcome: AttemptOutcome) -> bool:
    """After a run alone only more free memory can help: another GPU's, or what a stranger gives back."""
    wants, request = int(slot.least_free / 0.95), queued.request
    hoped_for = placer.largest_without_strangers(request)
    if placer.largest(request) < wants and hoped_for < max(wants, outcome.need if outcome.requested else 0):
        return False
    if max(placer.largest(request), hoped_for) < slot.share.booking / 0.95:
        # Once only: a driver that is slow to free the trial's own memory looks like a stranger too.
        if queued.was_crowded_out:
            return False
        queued.was_crowded_out = True
    queued.floor, queued.wants = _EVERYTHING, wants
    _doubt(placer, slot, queued)
    return True


def _lift_reserve(slot: Slot, queued: QueuedTrial, outcome: AttemptOutcome) -> bool:
    """A cap of the whole GPU gives some frameworks more than they would take by themselves."""
    if not outcome.keeps_reserve or slot.share.cap is not None or outcome.need > slot.share.booking:
        return False
    queued.floor, queued.needs_cap = _EVERYTHING, True
    return True
