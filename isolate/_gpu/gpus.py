"""The GPUs of one sweep on this machine. A node reaches the driver and other sweeps through this alone."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable

from isolate._errors import DeviceError
from isolate._system import conventions
from isolate._text import Once

from . import mps, mps_clients, visibility
from .bookings import ANCESTORS_VARIABLE, UNSEEN, Booking, BookingFiles, SweepBookings
from .listing import lineage
from .queue import Queue
from .readings import LEEWAY, MPS_CLIENTS, NOISE, GpuReading, Reader


class Gpus:
    """Raises DeviceError if those that are `wanted` are not there. False if there are none."""

    def __init__(
        self, wanted: str | tuple[int | str, ...], warn: Callable[[str], None], with_mps: bool = False
    ) -> None:
        seen = visibility.Visible([]) if wanted == "cpu" else visibility.visible(os.environ)
        chosen = _select(seen, wanted, warn)
        self._ancestors = os.environ.get(ANCESTORS_VARIABLE, "").split()
        self._mps: mps.Daemon | None = None
        if with_mps and chosen and not self._ancestors:  # inside a trial, the outer sweep has decided
            self._mps = mps.Daemon([seen.gpus[i].uuid for i in chosen])
        self._by_number = seen.by_number and not self._mps
        self._only_free = wanted == "free" or with_mps
        self._warn, self._warned = warn, Once()
        self._bookings: dict[int, Booking] = {}
        self._claimed: list[str] = []  # for MPS
        self._queue = Queue()
        self._files: BookingFiles | None = None
        try:
            self._files = BookingFiles(warn) if chosen else None
        except OSError as error:
            warn(UNSEEN.format(error))
        self._scope, outer = self._find_outer()
        self._readers = {seen.gpus[i].uuid: Reader(i, seen.gpus[i], outer) for i in chosen}
        try:
            self._take_for_mps()
        except OSError as error:
            self.close()
            raise DeviceError(f"MPS cannot be started: {error}") from None

    def __bool__(self) -> bool:
        return bool(self._readers)

    def total(self, uuids: tuple[str, ...]) -> int:
        return max((self._readers[uuid].total for uuid in uuids), default=0)

    def usage(self, slot: int) -> int:
        """Return what the slot held on its fullest GPU at the last reading; 0 if the driver does not say."""
        return max((reader.usage.get(slot, 0) for reader in self._readers.values()), default=0)

    def visibility(self, uuids: tuple[str, ...]) -> dict[str, str | None]:
        """Return the variables that show a process these GPUs alone. Many libraries choke on UUIDs."""
        names = [str(self._readers[uuid].gpu.number) if self._by_number else uuid for uuid in uuids]
        order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if uuids else {}
        return {"CUDA_VISIBLE_DEVICES": ",".join(names) or conventions.NO_GPUS, **order, **self.mps_variables}

    @property
    def mps_variables(self) -> dict[str, str]:
        """Those that lead to the sweep's own MPS."""
        return self._mps.variables if self._mps else {}

    def outside_mps(self) -> set[int]:
        """Return the slots with a process that is on a GPU, and no client of the sweep's MPS."""
        if not self._mps:
            return set()
        slots = {pid: slot for reader in self._readers.values() for pid, slot in reader.slots.items()}
        self._mps.check(set(slots))
        return {slot for pid, slot in slots.items() if pid in self._mps.outsiders}

    def nesting(self, env: dict[str, str]) -> dict[str, str | None]:
        """Return the variables by which a sweep inside a trial finds that trial's booking."""
        name = self._files.name if self._files else ""
        return {ANCESTORS_VARIABLE: f"{env.get(ANCESTORS_VARIABLE, '')} {name}".strip() or None}

    def read(self) -> tuple[GpuReading, ...]:
        others, now = self._others(), time.monotonic()
        # Those in line may be waiting for the very trial that this sweep runs in.
        line = [] if self._ancestors and not self._scope else others
        gpus = tuple(
            reader.read(self._bookings, others)._replace(wanted=self._queue.must_yield(uuid, line, now))
            for uuid, reader in self._readers.items()
        )
        if self._queue.since:
            self._queue.review(gpus, now)
            self._publish()
        if mps_clients.refusals and self._warned.is_new(answer := mps_clients.refusals.pop()):
            self._warn(
                f"MPS refused terminate_client ({answer}), so a trial was ended without it. That can hang or "
                "corrupt the MPS server and its other clients."
            )
        if self._mps and self._claimed and not self._bookings and any(gpu.wanted for gpu in gpus):
            self._mps.stop()
            self._claimed = []
            self._publish()
        return tuple(map(self._under_mps, gpus)) if self._mps else gpus

    def _under_mps(self, gpu: GpuReading) -> GpuReading:
        # Exclusive mode binds the server only. While trials run, the daemon cannot take on another GPU.
        return gpu._replace(
            overlapping=MPS_CLIENTS,
            exclusive=gpu.exclusive and bool(gpu.caller),
            shared=gpu.shared or (bool(self._bookings) and not self._is_served((gpu.uuid,))),
        )

    def _is_served(self, uuids: Iterable[str]) -> bool:
        return not self._mps or (set(uuids) <= set(self._mps.gpus) and self._mps.works)

    def _take_for_mps(self) -> None:
        """While no trial runs, keep other sweeps off every GPU that is free, and have the daemon serve those."""
        if not self._mps or self._bookings:
            return
        with self._turn() as our_turn:
            if not our_turn:
                return
            others = self._others()
            gpus = (reader.read({}, others) for reader in self._readers.values())
            self._claimed = [gpu.uuid for gpu in gpus if not (gpu.shared or gpu.lost)]
            self._publish()
        if not self._claimed:
            self._mps.stop()
        elif self._mps.gpus != self._claimed or not self._mps.works:
            self._mps.start(self._claimed)

    def _turn(self) -> contextlib.AbstractContextManager[bool]:
        return self._files.turn() if self._files else contextlib.nullcontext(True)

    def book(
        self,
        slot: int,
        uuids: tuple[str, ...],
        size: int,
        *,
        solo: bool,
        capped: bool,
        replacing: int | None = None,
    ) -> bool:
        """Book `size` on each GPU if it still fits; with `solo`, only where no other sweep has booked.

        It takes the place of the booking `replacing`. Raises OSError if MPS cannot be started.
        """
        if not uuids:
            return True
        booking = Booking(list(uuids), size, [], whole=solo and not capped)
        self._take_for_mps()
        if not self._is_served(uuids):
            return False
        with self._turn() as our_turn:
            others = self._others()
            gpus = (self._readers[uuid].read(self._bookings, others) for uuid in uuids)
            kept = {number: each for number, each in self._bookings.items() if number != replacing}
            if not our_turn or not all(_fits(gpu, booking, kept.values(), solo) for gpu in gpus):
                return False
            self._bookings = kept | {slot: booking}
            self._publish()
        return True

    def overdrafts(self) -> dict[int, int]:
        """Return what each slot holds that was well above its booking at the last reading, the least first."""
        held = {slot: self.usage(slot) for slot, booking in self._bookings.items() if not booking.whole}
        excesses = sorted((size - self._bookings[slot].size, slot) for slot, size in held.items())
        return {slot: held[slot] for excess, slot in excesses if excess > LEEWAY}

    def grow(self, slot: int, size: int) -> bool | None:
        """Raise a booking if nobody has booked that room. Return None if it is another sweep's turn."""
        booking = self._bookings[slot]._replace(size=size)
        with self._turn() as our_turn:
            if not our_turn:
                return None
            others = self._others()
            gpus = [self._readers[uuid].read(self._bookings, others) for uuid in booking.gpus]
            # Any other overdraft will be booked in its turn, or ended.
            gpus = [gpu._replace(foreign=gpu.foreign - gpu.overdrawn) for gpu in gpus]
            kept = [each for number, each in self._bookings.items() if number != slot]
            if not all(_fits(gpu, booking, kept, solo=False) for gpu in gpus):
                return False
            self._bookings[slot] = booking
            self._publish()
        return True

    def book_within(self, slot: int, uuids: tuple[str, ...], size: int) -> None:
        """Book a part of GPUs that this sweep has whole."""
        self._bookings[slot] = Booking(list(uuids), size, [], whole=False)

    def attach(self, slot: int, pid: int) -> None:
        if slot in self._bookings:
            self._bookings[slot].pids.append(pid)
            self._publish()

    def release(self, slot: int) -> None:
        if self._bookings.pop(slot, None):
            self._publish()

    def set_waiting(self, waiting: bool) -> None:
        self._queue.set_waiting(waiting, time.monotonic())
        self._publish()

    def close(self) -> None:
        if self._mps:
            self._mps.close()
        if self._files:
            self._files.close()

    def _find_outer(self) -> tuple[str, Booking | None]:
        """Return the name and the booking of the trial that this sweep runs in, if any."""
        if self._files and self._ancestors:
            ours, parent = lineage(os.getpid()), self._ancestors[-1]
            for _ in range(200):  # a trial can get here before its sweep has written down its pid
                bookings = entry.bookings if (entry := self._files.others().get(parent)) else []
                for booking in bookings:
                    if ours.intersection(booking.pids):
                        return f"{parent}/{booking.pids[0]}", booking
                if all(booking.pids for booking in bookings):
                    break
                time.sleep(0.01)
        return "", None

    def _others(self) -> list[SweepBookings]:
        entries = self._files.others() if self._files else {}
        return [e for name, e in entries.items() if e.scope == self._scope and name not in self._ancestors]

    def _publish(self) -> None:
        if self._files:
            readers, queue = self._readers.items(), self._queue
            waiting = queue.awaited(u for u, reader in readers if not (self._only_free and reader.strangers))
            foreign = {uuid: reader.foreign or 0 for uuid, reader in readers}
            bookings = list(self._bookings.values())
            if self._claimed:  # it has no process, so it needs a pid that is nobody's ancestor
                bookings.append(Booking(self._claimed, 0, [0], whole=True))
            self._files.publish(
                SweepBookings(self._scope, bookings, foreign, waiting, queue.since, time.monotonic())
            )


def _fits(gpu: GpuReading, booking: Booking, ours: Iterable[Booking], solo: bool) -> bool:
    if gpu.lost or (gpu.promised and (solo or gpu.exclusive)):
        return False
    booked = sum(each.size for each in ours if gpu.uuid in each.gpus)
    return booking.whole or booking.size <= gpu.total - gpu.foreign - gpu.promised - booked + NOISE


def _select(
    seen: visibility.Visible, wanted: str | tuple[int | str, ...], warn: Callable[[str], None]
) -> list[int]:
    named = isinstance(wanted, tuple)
    asked = visibility.choose(seen.gpus, wanted, seen.problem) if named else list(range(len(seen.gpus)))
    barred = [index for index in asked if seen.gpus[index].prohibited]
    chosen = [index for index in asked if index not in barred and seen.gpus[index].handle is not None]
    problems = [f"GPU {index} is in prohibited compute mode" for index in barred]
    if seen.problem and not (named and chosen == asked):
        problems.insert(0, seen.problem)
    if (named and barred) or (not chosen and (asked or seen.any_lost)):
        raise DeviceError(f"{'; '.join(problems)}. Choose other GPUs, or devices='cpu'.")
    if problems:
        instead = "Using the other GPUs" if chosen else "Trials run on the CPU"
        warn(f"{instead}: {'; '.join(problems)}.")
    return chosen
