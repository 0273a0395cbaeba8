"""Which failed trials run again, and on what terms."""

from __future__ import annotations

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
    if (outcome.kind in ("stale", "limit", "blameless") or lost_gpu) and queued.mishaps < _FREE_RETRIES:
        queued.mishaps += 1
        return True
    if outcome.kind == "hardware":
        return _move(placer, slot, queued)
    return outcome.kind == "gpu_memory" and _grow(placer, slot, queued, outcome)


def _move(placer: Placer, slot: Slot, queued: QueuedTrial) -> bool:
    width, tried = placer.options.width, queued.avoid.union(slot.gpus)
    untried = [sum(gpu.uuid not in tried for gpu in gpus) for gpus in map(placer.usable, placer.surveys)]
    if tried == queued.avoid or max(untried, default=0) < width or len(tried) > _MAX_SUSPECTS * width:
        return False
    placer.health.suspect(tried - queued.avoid)
    queued.avoid = tried
    return True


def _grow(placer: Placer, slot: Slot, queued: QueuedTrial, outcome: AttemptOutcome) -> bool:
    policy, (booking, cap) = placer.policy, slot.share
    if not slot.gpus or placer.options.memory is not None or queued.growth > _GROWTH_STEPS:
        return False
    need = max(cap or booking, (outcome.peak or 0) + outcome.requested)
    if cap is None or policy.confined:
        # After a run alone only a larger GPU can help, and only a sweep that packs looks for one.
        packs = cap or queued.floor or policy.auto
        if not packs or booking >= 0.95 * placer.largest():
            return False
    if policy.auto:
        policy.sizing.observe(queued.trial, need)
        policy.sizing.time(outcome.seconds, finished=False)
    queued.growth += 1
    # One large request says how much is missing; a small one says only that the cap was reached.
    had = cap or booking
    floor = max(with_margin(need), int(had * (1.3 if outcome.requested > had // 2 else 2)))
    queued.floor = floor if queued.growth < _GROWTH_STEPS else _EVERYTHING
    return True
