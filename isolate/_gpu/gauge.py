"""The GPUs of one sweep on this machine: live readings combined with bookings.

Sweeps that want the same card take turns. One that cannot start anything says so; those behind it
in line start nothing new on its cards; and once it has started it is left alone for a moment.
A sweep inside a trial sees that trial's booking as its whole card, and stands in no outside line.
"""

from __future__ import annotations

import contextlib
import os
import time

import psutil

from .._errors import DeviceError
from .._node.protocol import GpuReading, Notice, Placement
from .._text import MIB
from . import nvml, visibility
from .bookings import ANCESTORS_VARIABLE, Booking, BookingFiles, Entry

_NOISE = 32 * MIB  # readings move a little between a survey and the start it leads to
_IDLE_USE = 512 * MIB  # a desktop, say; more than this with no process listed means a hidden user
_TURN = 3.0  # seconds; handing a card over after every quick trial would cost more than the trials
_SILENCE = 5.0  # a waiting sweep that has not written for this long is suspended
_CHANCE = 2.0  # one that leaves vacant cards unused for this long is waiting for something else


class Gauge:
    def __init__(self, wanted: str | tuple[int | str, ...]) -> None:
        seen = visibility.Visible([]) if wanted == "cpu" else visibility.visible(os.environ)
        self.notices: list[Notice] = []
        self.usage: dict[int, int] = {}  # bytes by slot, where the driver tells
        self._by_number = seen.by_number
        self._only_free = wanted == "free"
        self._gpus = {seen.gpus[i].uuid: (i, seen.gpus[i]) for i in self._select(seen, wanted)}
        self._totals: dict[str, int] = {}
        self._foreign: dict[str, int] = {}
        self._strangers: set[str] = set()  # cards on which someone computes outside any sweep
        self._traceable: set[str] = set()  # in a container NVML may list the host's pids, or none
        self._bookings: dict[int, Booking] = {}
        self._waiting_since = self._vacant_since = self._turn_ends = 0.0
        self._useless: dict[str, int] = {}  # cards we could not use when vacant, and the foreign use then
        self._ancestors = os.environ.get(ANCESTORS_VARIABLE, "").split()
        self._scope = ""
        self._outer: Booking | None = None
        self._shared: BookingFiles | None = None
        if self._gpus:
            try:
                self._shared = BookingFiles()
            except OSError as error:
                text = f"Other sweeps cannot see this one's bookings ({error}). Set ISOLATE_STATE_DIR."
                self.notices.append(Notice(text, warning=True))
            else:
                self._find_outer(self._shared)

    def _select(self, seen: visibility.Visible, wanted: str | tuple[int | str, ...]) -> list[int]:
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
            outcome = "Using the other GPUs" if chosen else "Trials run on the CPU"
            self.notices.append(Notice(f"{outcome}: {'; '.join(problems)}.", warning=True))
        return chosen

    def _find_outer(self, shared: BookingFiles) -> None:
        """Find the booking of the trial that this sweep runs in."""
        lineage, deadline = _lineage(os.getpid()), time.monotonic() + 2
        while self._ancestors and (entry := shared.others().get(self._ancestors[-1])):
            for booking in entry.bookings:
                if lineage.intersection(booking.pids):
                    self._outer, self._scope = booking, f"{self._ancestors[-1]}/{booking.pids[0]}"
                    return
            if all(booking.pids for booking in entry.bookings) or time.monotonic() > deadline:
                return
            time.sleep(0.01)  # a trial can get here before its sweep has written down its pid

    @property
    def name(self) -> str:
        return self._shared.name if self._shared else ""

    def __bool__(self) -> bool:
        return bool(self._gpus)

    def total(self, uuids: tuple[str, ...]) -> int:
        return max((self._totals[uuid] for uuid in uuids), default=0)

    def visibility(self, uuids: tuple[str, ...]) -> dict[str, str | None]:
        """Return the variables that show a process these GPUs alone. Many libraries choke on UUIDs."""
        names = [str(self._gpus[uuid][1].number) if self._by_number else uuid for uuid in uuids]
        order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if uuids else {}
        return {"CUDA_VISIBLE_DEVICES": ",".join(names), **order}

    def read(self) -> tuple[GpuReading, ...]:
        others = self._others()
        self.usage = {}
        cards = tuple(self._read(uuid, others) for uuid in self._gpus)
        if self._waiting_since:
            self._review_claim(cards)
            self._publish()
        return cards

    def book(self, placement: Placement) -> bool:
        if not placement.gpus:
            return True
        with self._shared.turn() if self._shared else contextlib.nullcontext(True) as our_turn:
            others = self._others()
            if not our_turn or not all(self._fits(self._read(u, others), placement) for u in placement.gpus):
                return False
            whole = placement.solo and placement.cap is None
            self._bookings[placement.slot] = Booking(list(placement.gpus), placement.booking, [], whole)
            self._publish()
        return True

    def attach(self, slot: int, pid: int) -> None:
        if slot in self._bookings:
            self._bookings[slot].pids.append(pid)
            self._publish()

    def release(self, slot: int) -> None:
        if self._bookings.pop(slot, None):
            self._publish()

    def set_waiting(self, waiting: bool) -> None:
        if waiting != bool(self._waiting_since):
            now = time.monotonic()
            self._waiting_since, self._turn_ends = (now, 0.0) if waiting else (0.0, now + _TURN)
            self._vacant_since, self._useless = 0.0, {}
            self._publish()

    def close(self) -> None:
        if self._shared:
            self._shared.close()

    # Taking turns

    def _others(self) -> list[Entry]:
        entries = self._shared.others() if self._shared else {}
        return [e for name, e in entries.items() if e.scope == self._scope and name not in self._ancestors]

    def _publish(self) -> None:
        if self._shared:
            spurned = self._useless.keys() | (self._strangers if self._only_free else set())
            waiting = [uuid for uuid in self._gpus if self._waiting_since and uuid not in spurned]
            bookings, now = list(self._bookings.values()), time.monotonic()
            self._shared.publish(
                Entry(self._scope, bookings, self._foreign, waiting, self._waiting_since, now)
            )

    def _review_claim(self, cards: tuple[GpuReading, ...]) -> None:
        """Leave the line if it is not other sweeps that are in the way, until someone else frees memory."""
        now = time.monotonic()
        claimed = [card for card in cards if card.foreign < self._useless.get(card.uuid, 1 << 62) - _NOISE]
        for card in claimed:
            self._useless.pop(card.uuid, None)
        if not claimed or any(card.promised or card.wanted for card in claimed):
            self._vacant_since = 0.0
        elif not self._vacant_since:
            self._vacant_since = now
        elif now - self._vacant_since > _CHANCE:
            self._useless = {card.uuid: card.foreign for card in cards}

    def _is_wanted(self, uuid: str, others: list[Entry]) -> bool:
        now = time.monotonic()
        if now < self._turn_ends or (
            self._ancestors and not self._outer
        ):  # they may be waiting for our trial
            return False
        ahead = (entry for entry in others if entry.since < (self._waiting_since or now))
        return any(uuid in entry.waiting and now - entry.written < _SILENCE for entry in ahead)

    # Reading

    def _fits(self, card: GpuReading, placement: Placement) -> bool:
        if card.lost or (card.promised and (placement.solo or card.exclusive)):
            return False
        if placement.solo and placement.cap is None:
            return True
        ours = sum(booking.size for booking in self._bookings.values() if card.uuid in booking.gpus)
        return placement.booking <= card.total - card.foreign - card.promised - ours + _NOISE

    def _read(self, uuid: str, others: list[Entry]) -> GpuReading:
        index, gpu = self._gpus[uuid]
        memory, held = _look(gpu)
        if memory is None:
            return GpuReading(uuid, index, self._totals.get(uuid, 0), lost=True)
        self._totals[uuid] = total = memory.total
        used, lineages = memory.used, {pid: _lineage(pid) for pid in held}
        if self._outer and not self._outer.whole:
            held = {pid: size for pid, size in held.items() if lineages[pid].intersection(self._outer.pids)}
            total, used = min(total, self._outer.size), sum(held.values())
        ours = {slot: booking for slot, booking in self._bookings.items() if uuid in booking.gpus}
        theirs = [booking for entry in others for booking in entry.bookings if uuid in booking.gpus]
        everyone = [*ours.values(), *theirs]

        def members(booking: Booking) -> list[int]:
            return [pid for pid in held if lineages[pid].intersection(booking.pids)]

        def usage(booking: Booking) -> int:
            return sum(held[pid] for pid in members(booking))

        def limit(booking: Booking) -> int:
            return total if booking.whole else booking.size

        if any(map(usage, everyone)):
            self._traceable.add(uuid)
        traceable = uuid in self._traceable or (held and all(held[pid] and lineages[pid] for pid in held))
        if traceable or not everyone:
            foreign = used - sum(min(usage(booking), limit(booking)) for booking in everyone)
            for slot, booking in ours.items():
                self.usage[slot] = max(self.usage.get(slot, 0), usage(booking))
        else:
            earlier = self._foreign.get(uuid, max((e.foreign.get(uuid, 0) for e in others), default=0))
            foreign = max(min(earlier, used), used - sum(map(limit, everyone)))
        foreign = self._foreign[uuid] = min(total, max(0, foreign))

        caller = held.get(os.getpid(), 0)
        guests = held.keys() - {pid for booking in everyone for pid in members(booking)}
        if not gpu.exclusive:
            guests.discard(os.getpid())
        hidden = memory.measured and foreign - caller > max(_IDLE_USE, total // 20)
        # Where pids mean nothing, each booking accounts for one of them.
        strangers = hidden or len(guests) > (0 if traceable else sum(not members(b) for b in everyone))
        (self._strangers.add if strangers else self._strangers.discard)(uuid)
        whole = any(booking.whole for booking in theirs)
        return GpuReading(
            uuid,
            index,
            total,
            foreign,
            promised=max(1, total - foreign) if whole else sum(booking.size for booking in theirs),
            caller=caller,
            shared=bool(theirs) or strangers,
            exclusive=gpu.exclusive,
            used=used,
            wanted=self._is_wanted(uuid, others),
        )


def _look(gpu: nvml.Gpu) -> tuple[nvml.Memory | None, dict[int, int]]:
    """Return the card's memory and who holds it. They are separate queries, so wait for them to agree."""
    after = nvml.processes(gpu)
    for _ in range(3):
        before, memory, after = after, nvml.memory(gpu), nvml.processes(gpu)
        if before == after:
            break
    # The lesser of two looks, so that memory freed meanwhile is not credited twice.
    return memory, {pid: min(size, before.get(pid, 0)) for pid, size in after.items()}


def _lineage(pid: int) -> set[int]:
    """Return the process and its ancestors; nothing for a pid of another namespace."""
    found: set[int] = set()
    with contextlib.suppress(psutil.Error, OverflowError):
        while pid > 1 and pid not in found:
            parent = psutil.Process(pid).ppid()
            found.add(pid)
            pid = parent
    return found
