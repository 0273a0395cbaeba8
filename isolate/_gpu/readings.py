"""What a GPU holds, and whose it is: the driver's figures set against the bookings."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from isolate._text import GIB, MIB

from . import driver, nvml
from .bookings import Booking, SweepBookings
from .listing import Listing

NOISE = 32 * MIB  # readings move a little between a survey and the start it leads to
LEEWAY = 192 * MIB  # above a booking, since a context may be somewhat larger than its first allowance
_IDLE_USE = 512 * MIB  # a desktop, say; more than this with no process listed means a hidden user
_USUAL_CONTEXT = 640 * MIB
MPS_CLIENTS = 48


class GpuReading(NamedTuple):
    """A reading of one GPU. Sizes are bytes."""

    uuid: str
    index: int  # type: ignore[assignment]
    total: int
    foreign: int = 0  # used outside any sweep's booking
    promised: int = 0  # booked by other sweeps
    caller: int = 0  # the part of `foreign` that the calling process holds
    shared: bool = False  # someone else computes here
    exclusive: bool = False
    lost: bool = False
    wanted: bool = False  # another sweep is waiting for it
    used: int = 0  # by everyone
    utilization: float | None = None  # the busy share of the last moments, if the driver tells
    context: int = _USUAL_CONTEXT  # to book for a trial's context, until that has been measured
    caller_unsized: bool = False  # the caller holds some of `foreign`, and the driver does not say how much
    overdrawn: int = 0  # the part of `foreign` that trials, of any sweep, hold well above their bookings
    overlapping: int = 0  # under MPS, the most processes that it serves


class Reader:
    """Reads one GPU. A sweep inside a trial sees that trial's booking, `outer`, as the whole of it."""

    def __init__(self, index: int, gpu: nvml.Gpu, outer: Booking | None) -> None:
        self.gpu = gpu
        self.total = 0
        self.foreign: int | None = None
        self.strangers = False  # someone computes here outside any sweep
        self.usage: dict[int, int] = {}  # bytes by slot, where the driver tells
        self.slots: dict[int, int] = {}  # by the pid of each process that is on the GPU, likewise
        self._index, self._outer = index, outer
        self._generation = nvml.generation(gpu) if gpu.handle else None
        self._listing = Listing()

    def read(self, bookings: Mapping[int, Booking], others: Sequence[SweepBookings]) -> GpuReading:
        gpu, uuid, index, self.usage = self.gpu, self.gpu.uuid, self._index, {}
        memory, listed = _look(gpu)
        if memory is None:
            return GpuReading(uuid, index, self.total, lost=True)
        self.total = total = memory.total
        # Windows lists every program on the desktop as computing, and gives no sizes.
        desktop = nvml.drawing(gpu).intersection(listed) if listed and not any(listed.values()) else set()
        (listing := self._listing).update({pid: size for pid, size in listed.items() if pid not in desktop})
        used, held, lineages = memory.used, listing.held, listing.lineages
        exclusive = gpu.exclusive and not listing.has_mps  # under MPS that binds the server only
        if self._outer and not self._outer.whole:
            held = {pid: size for pid, size in held.items() if lineages[pid].intersection(self._outer.pids)}
            total, used = min(total, self._outer.size), sum(held.values())
        ours = {slot: booking for slot, booking in bookings.items() if uuid in booking.gpus}
        theirs = [booking for entry in others for booking in entry.bookings if uuid in booking.gpus]
        everyone = [*ours.values(), *theirs]

        def members(booking: Booking) -> list[int]:
            return [pid for pid in held if lineages[pid].intersection(booking.pids)]

        def usage(booking: Booking) -> int:
            return sum(held[pid] for pid in members(booking))

        def limit(booking: Booking) -> int:
            return total if booking.whole else booking.size

        self.slots = {pid: slot for slot, booking in ours.items() for pid in members(booking)}
        traceable = listing.is_reliable or (bool(everyone) and all(map(usage, everyone)))
        overdrawn = 0
        if traceable or not everyone:
            excesses = (usage(booking) - limit(booking) for booking in everyone)
            overdrawn = sum(excess for excess in excesses if excess > LEEWAY)
            foreign = used - sum(min(usage(booking), limit(booking)) for booking in everyone)
            self.usage = {slot: usage(booking) for slot, booking in ours.items()}
        else:
            earlier = self.foreign
            if earlier is None:
                earlier = max((entry.foreign.get(uuid, 0) for entry in others), default=0)
            foreign = max(min(earlier, used), used - sum(map(limit, everyone)))
        foreign = self.foreign = min(total, max(0, foreign))

        caller = held.get(os.getpid(), 0)
        guests = held.keys() - {pid for booking in everyone for pid in members(booking)}
        unexplained = 0 if traceable else sum(not members(b) for b in everyone)  # each accounts for one pid
        unsized = not caller and not self._outer and driver.has_context_on(uuid)
        if unsized and len(guests) == 1:
            caller, unsized = foreign, False
        if not exclusive:
            unexplained += os.getpid() in guests or bool(caller or unsized)
        idle_use = max(_IDLE_USE, total // (4 if desktop else 20))
        hidden = memory.measured and foreign - overdrawn - caller > idle_use
        self.strangers = hidden or len(guests) > unexplained
        whole = any(booking.whole for booking in theirs)
        return GpuReading(
            uuid,
            index,
            total,
            foreign,
            promised=max(1, total - foreign) if whole else sum(booking.size for booking in theirs),
            caller=caller,
            shared=bool(theirs) or self.strangers,
            exclusive=exclusive,
            used=used,
            utilization=nvml.utilization(gpu),
            context=_first_allowance(self._generation, memory.total),
            caller_unsized=unsized,
            overdrawn=overdrawn,
            overlapping=MPS_CLIENTS * listing.has_mps,
        )


def _first_allowance(generation: int | None, total: int) -> int:
    """By published figures, training holds up to 748 MiB outside the allocator on an H100, and 142 on a T4."""
    if (generation or 0) >= 9 or total >= 64 * GIB:
        return 800 * MIB
    return 448 * MIB if generation and generation < 8 else _USUAL_CONTEXT


def _look(gpu: nvml.Gpu) -> tuple[nvml.Memory | None, dict[int, int]]:
    """Return the GPU's memory and who holds it. They are separate queries, so wait for them to agree."""
    after = nvml.processes(gpu)
    for _ in range(3):
        before, memory, after = after, nvml.memory(gpu), nvml.processes(gpu)
        if before == after:
            break
    # The lesser of two looks, so that memory freed meanwhile is not credited twice.
    return memory, {pid: min(size, before.get(pid, 0)) for pid, size in after.items()}
