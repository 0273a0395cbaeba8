"""Where a trial fits, given the latest surveys and the slots that are taken.

A slot is booked when its processes start and given back only when they are gone. The bookings on a
GPU never add up to more than was free on it, and an uncapped slot has its GPUs to itself.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Set
from typing import NamedTuple

from isolate._api.options import Request
from isolate._text import MIB
from isolate._workers.protocol import GpuReading, Survey

from .health import Health
from .memory_policy import MemoryPolicy, Share, free
from .pacing import WINDOW, Pace
from .sizing import FIRST_GUESS
from .slots import QueuedTrial, Slot

_SURVEYS_PER_PROBE = 20  # about ten seconds
_LONGEST_START = 60.0  # seconds, assumed where the driver gives no utilisation
_DRIFT = 64 * MIB  # between readings of a GPU on which nothing has changed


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
        self.paces: defaultdict[str, Pace] = defaultdict(Pace)
        self.overlapping: set[str] = set()  # GPUs seen under MPS; a site's server comes and goes
        self._threads: dict[tuple[str, Request], int] = {}
        self._first_surveys: dict[str, Survey] = {}
        self._occupants: Counter[str] = Counter()  # slots by node and by GPU
        self._processes: Counter[str] = Counter()
        self._booked: Counter[str] = Counter()
        self._uncapped: Counter[str] = Counter()
        self._stuck: Counter[str] = Counter()
        self._unmeasured: Counter[str] = Counter()  # surveys of a node while trials ran and told nothing
        self._staying: dict[str, int] = {}  # strangers' memory that was waited for in vain
        self._numbers = itertools.count()

    def surveyed(self, survey: Survey, now: float) -> None:
        node = survey.node
        if survey.host_slots is None and node in self.surveys:
            survey = survey._replace(host_slots=self.surveys[node].host_slots)
        self.surveys[node] = survey
        self._first_surveys.setdefault(node, survey)
        self.overlapping.update(gpu.uuid for gpu in survey.gpus if gpu.overlapping)
        if self.policy.guessing:
            self._unmeasured[node] += any(slot.ready and slot.node == node for slot in self.slots.values())
        for gpu in survey.gpus:
            slots = self.slots_on_gpu(gpu.uuid)
            for slot in slots:
                slot.least_free = min(slot.least_free, free(gpu))
                if self._room(gpu) < -_DRIFT:
                    slot.crowded = True
                    slot.shorted |= gpu.overdrawn > 0
                slot.had_neighbours |= gpu.promised > 0
            if self.policy.auto:
                self._pace(gpu, slots, now)

    def _pace(self, gpu: GpuReading, slots: list[Slot], now: float) -> None:
        """Judge the GPU's idle time, and which of its trials are past starting."""
        ages = {}
        for slot in (slot for slot in slots if slot.ready):
            slot.ready_since = now if slot.ready_since is None else slot.ready_since
            ages[slot] = now - slot.ready_since
        if gpu.utilization is None:
            trained = [slot for slot, age in ages.items() if age >= _LONGEST_START]
        else:
            have_reported = all(slot.has_reported for slot in slots)
            pace = self.paces[gpu.uuid]
            working = pace.observe(len(slots) if ages else 0, gpu.utilization, now, have_reported)
            oldest = sorted(ages, key=ages.__getitem__, reverse=True)[:working]
            # For a younger one, it was its forerunner's work.
            trained = [slot for slot in oldest if ages[slot] >= WINDOW]
        for slot in trained:
            slot.has_trained = True

    def forget(self, node: str) -> None:
        self.surveys.pop(node, None)
        self._first_surveys.pop(node, None)

    def usable(self, node: str, request: Request) -> list[GpuReading]:
        return self.policy.eligible(self._working(self.surveys[node]), request)

    def slots_on(self, place: str) -> int:
        """Count the slots on a node or a GPU."""
        return self._occupants[place] - self._stuck[place]

    def slots_on_gpu(self, uuid: str) -> list[Slot]:
        return [slot for slot in self.slots.values() if uuid in slot.gpus]

    def take(self, slot: Slot) -> None:
        slot.number = next(self._numbers)
        self.slots[slot.number] = slot
        self._count(slot, 1)

    def begin(self, slot: Slot, queued: QueuedTrial) -> None:
        gpus = [gpu for gpu in self.surveys[slot.node].gpus if gpu.uuid in slot.gpus]
        slot.queued, slot.crowded, slot.least_free = queued, False, min(map(free, gpus), default=0)
        slot.shorted = slot.has_trained = slot.has_reported = False
        slot.ready_since, slot.had_neighbours = None, any(gpu.promised for gpu in gpus)
        for other in (other for uuid in slot.gpus for other in self.slots_on_gpu(uuid) if other is not slot):
            slot.had_neighbours = other.had_neighbours = True

    def rebook(self, slot: Slot, booking: int) -> None:
        self._count(slot, -1)
        slot.share = slot.share._replace(booking=booking)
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
        if slot.request != queued.request or self.must_yield(slot):
            return False
        if not reserved.isdisjoint((slot.node, *slot.gpus)):
            return False
        if not slot.gpus:
            return True
        offers = self._offers(slot.node, queued)
        if not all(uuid in offers for uuid in slot.gpus):
            return False
        if any(self._is_busy_enough(offers[uuid].gpu, slot.request, leaving=1) for uuid in slot.gpus):
            return False
        wanted = _common([offers[uuid].share for uuid in slot.gpus])
        if slot.share.cap is None and wanted.cap is None:
            return True
        close = 0.9 * wanted.booking <= slot.share.booking <= 1.3 * wanted.booking
        return close and not queued.slack and (slot.share.cap or slot.share.booking) >= queued.floor

    def must_yield(self, slot: Slot) -> bool:
        if slot.overdraft:
            return True
        usable = self.usable(slot.node, slot.request) if slot.node in self.surveys else None
        return usable is None or not {gpu.uuid for gpu in usable if not gpu.wanted}.issuperset(slot.gpus)

    def reserve(self, queued: QueuedTrial, reserved: Set[str]) -> set[str]:
        """Return the GPUs, or the node, that a waiting trial will get soonest. Others must keep off.

        That is nothing if it is not this sweep's trials that are in its way.
        """
        width, choices = queued.request.width, []
        for node in (node for node in self.surveys if node not in reserved and self.slots_on(node)):
            offers = self._offers(node, queued).items()
            open_to_it = [offer for uuid, offer in offers if uuid not in reserved and not self._stuck[uuid]]
            gpus = [gpu for gpu, share, _ in open_to_it if 0.97 * share.booking <= free(gpu) - gpu.promised]
            gpus = sorted(gpus, key=self._room, reverse=True)[:width]
            if len(gpus) == width or not self.surveys[node].gpus:
                names = {gpu.uuid for gpu in gpus} | (
                    {node} if self._is_full(node, queued.request) else set()
                )
                choices.append((self._room(gpus[-1]) if gpus else -self._processes[node], names))
        return max(choices, key=lambda choice: choice[0])[1] if choices else set()

    def has_trusted_gpus(self, queued: QueuedTrial) -> bool:
        """Tell whether GPUs above suspicion will take the trial once other sweeps have left them."""
        return any(
            sum(not self._stuck[uuid] for uuid in self._offers(node, queued)) >= queued.request.width
            for node in self.surveys
        )

    def largest(self, request: Request) -> int:
        """Return the most memory that such a trial could have on each of its GPUs."""
        return self._on_each([self.usable(node, request) for node in self.surveys], free, request.width)

    def largest_without_strangers(self, request: Request) -> int:
        """Return what `largest` would become if those left who may yet."""

        def hoped_for(gpu: GpuReading) -> int:
            return gpu.total - max(gpu.caller, min(gpu.foreign, self._staying.get(gpu.uuid, 0)))

        return self._on_each(list(map(self._working, self.surveys.values())), hoped_for, request.width)

    def give_up_on_strangers(self) -> None:
        self._staying = {gpu.uuid: gpu.foreign for survey in self.surveys.values() for gpu in survey.gpus}

    def capacity(self, request: Request) -> int:
        surveys = self.surveys.items()
        total = sum(
            self.policy.capacity(survey, self.usable(node, request), request) for node, survey in surveys
        )
        return max(1, min(total, self.options.n_jobs or total))

    def exhausted(self, request: Request) -> bool:
        """Tell whether nothing is left that could ever run such a trial."""
        for node, survey in self.surveys.items():
            limit = self.policy.node_limit(survey, self.usable(node, request), request)
            gpus = [gpu for gpu in self._working(survey) if not self._stuck[gpu.uuid]]
            enough = (
                sum(self.policy.possible(gpu, request) for gpu in gpus) >= request.width or not survey.gpus
            )
            if enough and (limit is None or self._stuck[node] < limit):
                return False
        return True

    def _on_each(self, nodes: list[list[GpuReading]], room: Callable[[GpuReading], int], width: int) -> int:
        sizes = ([room(gpu) for gpu in gpus if not self._stuck[gpu.uuid]] for gpus in nodes)
        return max((sorted(node)[-width] for node in sizes if len(node) >= width), default=0)

    def _count(self, slot: Slot, sign: int) -> None:
        self._processes[slot.node] += sign * slot.request.processes
        for key in (slot.node, *slot.gpus):
            self._occupants[key] += sign
            self._booked[key] += sign * slot.share.booking
            self._uncapped[key] += sign * (slot.share.cap is None)

    def _offers(self, node: str, queued: QueuedTrial, lenient: bool = False) -> dict[str, Offer]:
        request, policy = queued.request, self.policy
        survey, gpus = self.surveys[node], self.usable(node, request)
        largest = self.largest(request) if queued.floor else 0
        offers = {}
        for gpu in gpus:
            if free(gpu) >= queued.wants and (lenient or not self._is_doubtful(gpu, queued)):
                slots = policy.slots(gpu, survey, gpus, request)
                if request.memory is None:
                    share = policy.share(gpu, slots, queued.floor, queued.slack, largest, queued.needs_cap)
                else:
                    share = policy.share_as_asked(gpu, request, queued.slack)
                if share:
                    offers[gpu.uuid] = Offer(gpu, share, slots)
        return offers

    def _is_doubtful(self, gpu: GpuReading, queued: QueuedTrial) -> bool:
        # After running out of memory, the same GPU with more of it free is as good as any.
        if queued.avoid or queued.doubts:
            return gpu.uuid in queued.avoid or (gpu.uuid in queued.doubts and not queued.wants)
        return self.health.is_resting(gpu.uuid, free(gpu))

    def _is_full(self, node: str, request: Request) -> bool:
        limit = self.policy.node_limit(self.surveys[node], self.usable(node, request), request)
        # n_jobs counts trials, and cores count their processes.
        by_trial = self.options.n_jobs and not self.surveys[node].has_peers
        taken = self._occupants[node] if by_trial else math.ceil(self._processes[node] / request.processes)
        return limit is not None and taken >= limit

    def _threads_for(self, node: str, request: Request) -> int:
        if (node, request) not in self._threads:  # fixed for the sweep, since results can depend on it
            survey = self._first_surveys[node]
            gpus = self.policy.eligible([gpu for gpu in survey.gpus if not gpu.lost], request)
            self._threads[node, request] = self.policy.threads(survey, gpus, request)
        return self._threads[node, request]

    def _best_on(
        self, node: str, queued: QueuedTrial, reserved: Set[str], lenient: bool
    ) -> tuple[tuple[float, int], Slot] | None:
        survey, request = self.surveys[node], queued.request
        at_ceiling = self.slots_on(node) + 1 > self.ceilings.get(node, math.inf)
        if at_ceiling or node in reserved or self._is_full(node, request):
            return None
        threads = self._threads_for(node, request)
        if not survey.gpus:
            slot = Slot(-1, node, (), Share(0, None), threads, request, survey.has_peers)
            return (self._occupants[node] / survey.cores, 0), slot
        fits = [
            (offer.gpu, share)
            for uuid, offer in self._offers(node, queued, lenient).items()
            if uuid not in reserved and not self._held_back(node, offer.gpu, request)
            if (share := self._fit(offer, request))
        ]
        if len(fits) < request.width:
            return None
        chosen = sorted(fits, key=lambda fit: self._load(fit[0]))[: request.width]
        gpus = tuple(sorted((gpu for gpu, _ in chosen), key=lambda gpu: gpu.index))
        share = _common([share for _, share in chosen])
        return self._load(chosen[-1][0]), Slot(-1, node, gpus, share, threads, request, survey.has_peers)

    def _held_back(self, node: str, gpu: GpuReading, request: Request) -> bool:
        """A cap cannot shrink, so guesses that filled a GPU would keep it for as long as their trials run."""
        if self._is_busy_enough(gpu, request):
            return True
        if not (self.policy.guessing and self.policy.chooses(request)):
            return False
        probes = 1 + self._unmeasured[node] // _SURVEYS_PER_PROBE
        may_outgrow = (
            self.policy.most(gpu, self.surveys[node], self.usable(node, request), request) > FIRST_GUESS
        )
        return (may_outgrow or gpu.utilization is not None) and self.slots_on(gpu.uuid) >= probes

    def _is_busy_enough(self, gpu: GpuReading, request: Request, leaving: int = 0) -> bool:
        if gpu.overlapping:  # one trial can keep it busy, and leave most of it unused
            return self.slots_on(gpu.uuid) - leaving >= gpu.overlapping
        if not self.policy.chooses(request) or gpu.utilization is None:
            return False
        pace = self.paces[gpu.uuid]
        return (pace.saturated or not self.policy.guessing) and self.slots_on(
            gpu.uuid
        ) - leaving >= pace.limit

    def _fit(self, offer: Offer, request: Request) -> Share | None:
        gpu, share, slots = offer
        occupants, room = self._occupants[gpu.uuid], self._room(gpu)
        # Otherwise room alone decides, since the GPU's trials may differ in size.
        counted = isinstance(self.options.per_device, int) or (
            request.memory is None and not self.policy.auto
        )
        if gpu.wanted or self._uncapped[gpu.uuid] or (counted and occupants >= slots):
            return None
        if (share.cap is None or gpu.exclusive) and (occupants or gpu.promised):
            return None
        if share.booking <= room:
            return share
        # Shares worked out from slightly different readings must still add up to a full GPU.
        if share.cap and not isinstance(request.memory, int):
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
