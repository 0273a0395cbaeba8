"""Where a trial fits, given the latest surveys and the slots that are taken.

A slot is booked when its processes start and given back only when they are gone. The bookings on a
GPU never add up to more than was free on it, and an uncapped slot has its GPUs to itself.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Set
from typing import NamedTuple

from .._node.protocol import GpuReading, Survey
from .health import Health
from .memory_policy import MemoryPolicy, Share, free
from .sizing import FIRST_GUESS
from .slots import QueuedTrial, Slot

_SURVEYS_PER_PROBE = 20  # about ten seconds


class Offer(NamedTuple):
    """What a trial would get on a GPU, once there is room."""

    gpu: GpuReading
    share: Share
    slots: int


class Placer:
    def __init__(self, policy: MemoryPolicy, health: Health) -> None:
        self.policy, self.health, self.options = policy, health, policy.options
        self.slots: dict[int, Slot] = {}
        self.surveys: dict[str, Survey] = {}
        self.ceilings: dict[str, float] = {}  # slots that a node's descriptors and processes allow
        self._threads: dict[str, int] = {}
        self._occupants: Counter[str] = Counter()  # slots by node and by GPU
        self._booked: Counter[str] = Counter()
        self._uncapped: Counter[str] = Counter()
        self._stuck: Counter[str] = Counter()
        self._unmeasured: Counter[str] = Counter()  # surveys of a node while trials ran and told nothing
        self._numbers = itertools.count()

    def surveyed(self, survey: Survey) -> None:
        node = survey.node
        if survey.host_slots is None and node in self.surveys:
            survey = survey._replace(host_slots=self.surveys[node].host_slots)
        self.surveys[node] = survey
        if node not in self._threads:  # fixed for the sweep, since results can depend on it
            self._threads[node] = self.policy.threads(survey, self.usable(node))
        if self.policy.guessing:
            self._unmeasured[node] += any(slot.ready and slot.node == node for slot in self.slots.values())

    def usable(self, node: str) -> list[GpuReading]:
        return self.policy.eligible(self._working(self.surveys[node]))

    def slots_on(self, node: str) -> int:
        return self._occupants[node] - self._stuck[node]

    def take(self, slot: Slot) -> None:
        slot.number = next(self._numbers)
        self.slots[slot.number] = slot
        self._count(slot, 1)

    def release(self, number: int, stuck: bool) -> None:
        slot = self.slots.pop(number)
        if stuck:
            self._stuck.update((slot.node, *slot.gpus))
        else:
            self._count(slot, -1)

    def find(self, queued: QueuedTrial, reserved: Set[str], lenient: bool = False) -> Slot | None:
        """Return the best new slot, not yet taken. `lenient` allows GPUs that are under suspicion."""
        if self.options.n_jobs and len(self.slots) >= self.options.n_jobs:
            return None
        found = [best for node in self.surveys if (best := self._best_on(node, queued, reserved, lenient))]
        return min(found, key=lambda best: best[0])[1] if found else None

    def suits(self, slot: Slot, queued: QueuedTrial, reserved: Set[str]) -> bool:
        """Tell whether an idle slot may take this trial."""
        if self.must_yield(slot) or not reserved.isdisjoint(slot.gpus):
            return False
        if not slot.gpus:
            return True
        offers = self._offers(slot.node, queued)
        if not all(uuid in offers for uuid in slot.gpus):
            return False
        wanted = _common([offers[uuid].share for uuid in slot.gpus])
        if slot.share.cap is None and wanted.cap is None:
            return True
        close = 0.9 * wanted.booking <= slot.share.booking <= 1.3 * wanted.booking
        return close and (slot.share.cap or slot.share.booking) >= queued.floor

    def must_yield(self, slot: Slot) -> bool:
        usable = self.usable(slot.node) if slot.node in self.surveys else None
        return usable is None or not {gpu.uuid for gpu in usable if not gpu.wanted}.issuperset(slot.gpus)

    def reserve(self, queued: QueuedTrial, reserved: Set[str]) -> set[str]:
        """Return the GPUs that a waiting retry will get soonest. Others must keep off, or it would starve."""
        best: list[GpuReading] = []
        for node in self.surveys:
            gpus = [offer.gpu for uuid, offer in self._offers(node, queued).items() if uuid not in reserved]
            gpus.sort(key=self._room, reverse=True)
            if len(gpus) >= self.options.width and (not best or self._room(gpus[0]) > self._room(best[0])):
                best = gpus[: self.options.width]
        return {gpu.uuid for gpu in best}

    def has_trusted_gpus(self, queued: QueuedTrial) -> bool:
        """Tell whether GPUs above suspicion will take the trial once other sweeps have left them."""
        return any(
            sum(not self._stuck[uuid] for uuid in self._offers(node, queued)) >= self.options.width
            for node in self.surveys
        )

    def largest(self) -> int:
        """Return the most memory that a trial could have on each of its GPUs."""
        sizes = (
            [free(c) for c in gpus if not self._stuck[c.uuid]] for gpus in map(self.usable, self.surveys)
        )
        width = self.options.width
        return max((sorted(node)[-width] for node in sizes if len(node) >= width), default=0)

    def capacity(self) -> int:
        total = sum(self.policy.capacity(survey, self.usable(node)) for node, survey in self.surveys.items())
        return max(1, min(total, self.options.n_jobs or total))

    def exhausted(self) -> bool:
        """Tell whether nothing is left that could ever run a trial."""
        for node, survey in self.surveys.items():
            limit = self.policy.node_limit(survey, self.usable(node))
            gpus = [c for c in self._working(survey) if not self._stuck[c.uuid] and self.policy.possible(c)]
            enough = len(gpus) >= self.options.width or not survey.gpus
            if enough and (limit is None or self._stuck[node] < limit):
                return False
        return True

    def _count(self, slot: Slot, sign: int) -> None:
        for key in (slot.node, *slot.gpus):
            self._occupants[key] += sign
            self._booked[key] += sign * slot.share.booking
            self._uncapped[key] += sign * (slot.share.cap is None)

    def _offers(self, node: str, queued: QueuedTrial, lenient: bool = False) -> dict[str, Offer]:
        survey, gpus = self.surveys[node], self.usable(node)
        largest = self.largest() if queued.floor else 0
        offers = {}
        for gpu in gpus:
            doubtful = gpu.uuid in queued.avoid if queued.avoid else self.health.is_resting(gpu.uuid)
            if lenient or not doubtful:
                slots = self.policy.slots(gpu, survey, gpus)
                if share := self.policy.share(gpu, slots, queued.floor, largest):
                    offers[gpu.uuid] = Offer(gpu, share, slots)
        return offers

    def _best_on(
        self, node: str, queued: QueuedTrial, reserved: Set[str], lenient: bool
    ) -> tuple[tuple[float, int], Slot] | None:
        survey, threads = self.surveys[node], self._threads[node]
        limit = self.policy.node_limit(survey, self.usable(node))
        full = limit is not None and self._occupants[node] >= limit
        if full or self.slots_on(node) + 1 > self.ceilings.get(node, math.inf):
            return None
        if not survey.gpus:
            return (self._occupants[node] / survey.cores, 0), Slot(-1, node, (), Share(0, None), threads)
        fits = [
            (offer.gpu, share)
            for uuid, offer in self._offers(node, queued, lenient).items()
            if uuid not in reserved and not self._held_back(node, offer.gpu) and (share := self._fit(*offer))
        ]
        if len(fits) < self.options.width:
            return None
        chosen = sorted(fits, key=lambda fit: self._load(fit[0]))[: self.options.width]
        gpus = tuple(sorted((gpu for gpu, _ in chosen), key=lambda gpu: gpu.index))
        return self._load(chosen[-1][0]), Slot(-1, node, gpus, _common([s for _, s in chosen]), threads)

    def _held_back(self, node: str, gpu: GpuReading) -> bool:
        """A cap cannot shrink, so guesses that filled a GPU would keep it for as long as their trials run."""
        if not self.policy.guessing:
            return False
        probes = 1 + self._unmeasured[node] // _SURVEYS_PER_PROBE
        may_outgrow = self.policy.most(gpu, self.surveys[node], self.usable(node)) > FIRST_GUESS
        return may_outgrow and self._occupants[gpu.uuid] - self._stuck[gpu.uuid] >= probes

    def _fit(self, gpu: GpuReading, share: Share, slots: int) -> Share | None:
        occupants, room = self._occupants[gpu.uuid], self._room(gpu)
        if gpu.wanted or self._uncapped[gpu.uuid] or (occupants >= slots and not self.policy.auto):
            return None
        if (share.cap is None or gpu.exclusive) and (occupants or gpu.promised):
            return None
        if share.booking <= room:
            return share
        # Shares worked out from slightly different readings must still add up to a full GPU.
        if share.cap and not isinstance(self.options.memory, int):
            missing = share.booking - room
            if missing <= min(0.03 * share.booking, share.cap / 2):
                return Share(room, share.cap - missing)
        return None

    def _load(self, gpu: GpuReading) -> tuple[float, int]:
        """Spread before stacking."""
        return self._occupants[gpu.uuid] + bool(gpu.promised), -(self._room(gpu) >> 28)

    def _room(self, gpu: GpuReading) -> int:
        return free(gpu) - gpu.promised - self._booked[gpu.uuid]

    def _working(self, survey: Survey) -> list[GpuReading]:
        return [gpu for gpu in survey.gpus if gpu.uuid not in self.health.set_aside]


def _common(shares: list[Share]) -> Share:
    """Return one share for all the GPUs of a trial."""
    booking = min(share.booking for share in shares)
    caps = [booking - (share.booking - share.cap) for share in shares if share.cap is not None]
    return Share(booking, min(caps, default=None))
