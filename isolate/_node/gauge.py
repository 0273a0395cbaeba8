"""The GPUs of one sweep on this machine: live readings combined with bookings."""

from __future__ import annotations

import contextlib
import os

from .._parts import devices, nvml
from .._parts.errors import DeviceError
from .._parts.text import MIB
from .interface import Card, Notice, Placement
from .reservations import Booking, Entry, Reservations

_NOISE = 32 * MIB  # readings move a little between a survey and the start it leads to
_IDLE_USE = 512 * MIB  # a desktop, say; more than this with no process listed means a hidden user


class Gauge:
    def __init__(self, wanted: str | tuple[int | str, ...]) -> None:
        seen = devices.Visible([]) if wanted == "cpu" else devices.visible(os.environ)
        self.notices: list[Notice] = []
        self.usage: dict[int, int] = {}  # bytes by seat, where the driver tells
        self._by_number = seen.by_number
        self._gpus = {seen.gpus[i].uuid: (i, seen.gpus[i]) for i in self._select(seen, wanted)}
        self._totals: dict[str, int] = {}
        self._foreign: dict[str, int] = {}
        self._bookings: dict[int, Booking] = {}
        self._waiting = False
        self._pids_match = False  # in a container NVML may list the host's pids, or none
        self._shared: Reservations | None = None
        if self._gpus:
            try:
                self._shared = Reservations()
            except OSError as error:
                text = f"Other sweeps cannot see this one's bookings ({error}). Set ISOLATE_STATE_DIR."
                self.notices.append(Notice(text, warning=True))

    def _select(self, seen: devices.Visible, wanted: str | tuple[int | str, ...]) -> list[int]:
        named = isinstance(wanted, tuple)
        chosen = devices.choose(seen.gpus, wanted, seen.problem) if named else list(range(len(seen.gpus)))
        problems = [seen.problem] if seen.problem else []
        for index in list(chosen):
            if seen.gpus[index].prohibited:
                chosen.remove(index)
                problems.append(f"GPU {index} is in prohibited compute mode")
                if named or not chosen:
                    raise DeviceError(f"{'; '.join(problems)}. Choose other GPUs, or devices='cpu'.")
        if problems:
            outcome = "Using the other GPUs" if chosen else "Trials run on the CPU"
            self.notices.append(Notice(f"{outcome}: {'; '.join(problems)}.", warning=True))
        return chosen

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

    def read(self) -> tuple[Card, ...]:
        others = self._shared.others() if self._shared else []
        self.usage = {}
        return tuple(self._read(uuid, others) for uuid in self._gpus)

    def book(self, placement: Placement) -> bool:
        if not placement.gpus:
            return True
        with self._shared.turn() if self._shared else contextlib.nullcontext(True) as our_turn:
            others = self._shared.others() if self._shared else []
            if not our_turn or not all(self._fits(self._read(u, others), placement) for u in placement.gpus):
                return False
            self._bookings[placement.seat] = Booking(list(placement.gpus), placement.booking, [])
            self._publish()
        return True

    def attach(self, seat: int, pid: int) -> None:
        if seat in self._bookings:
            self._bookings[seat].pids.append(pid)
            self._publish()

    def release(self, seat: int) -> None:
        if self._bookings.pop(seat, None):
            self._publish()

    def set_waiting(self, waiting: bool) -> None:
        self._waiting = waiting
        self._publish()

    def close(self) -> None:
        if self._shared:
            self._shared.close()

    def _publish(self) -> None:
        if self._shared:
            waiting = list(self._gpus) if self._waiting else []
            self._shared.publish(Entry(list(self._bookings.values()), self._foreign, waiting))

    def _fits(self, card: Card, placement: Placement) -> bool:
        if card.lost or (card.promised and (placement.solo or card.exclusive)):
            return False
        ours = sum(booking.size for booking in self._bookings.values() if card.uuid in booking.gpus)
        room = card.total - card.foreign - card.promised - ours
        return placement.cap is None or placement.booking <= room + _NOISE

    def _read(self, uuid: str, others: list[Entry]) -> Card:
        index, gpu = self._gpus[uuid]
        before, memory, after = nvml.processes(gpu), nvml.memory(gpu), nvml.processes(gpu)
        if memory is None:
            return Card(uuid, index, self._totals.get(uuid, 0), lost=True)
        self._totals[uuid] = memory.total
        ours = {seat: booking for seat, booking in self._bookings.items() if uuid in booking.gpus}
        theirs = [booking for entry in others for booking in entry.bookings if uuid in booking.gpus]
        # The lesser of two looks, so that memory freed meanwhile is not credited twice.
        held = {pid: min(size, before.get(pid, 0)) for pid, size in after.items()}
        groups = {pid: _group(pid) for pid in held}

        def usage(booking: Booking) -> int:
            return sum(
                size for pid, size in held.items() if pid in booking.pids or groups[pid] in booking.pids
            )

        everyone = [*ours.values(), *theirs]
        self._pids_match |= any(usage(booking) for booking in everyone)
        if self._pids_match or not everyone:
            foreign = memory.used - sum(min(usage(booking), booking.size) for booking in everyone)
            for seat, booking in ours.items():
                self.usage[seat] = max(self.usage.get(seat, 0), usage(booking))
        else:
            earlier = self._foreign.get(
                uuid, max((entry.foreign.get(uuid, 0) for entry in others), default=0)
            )
            foreign = max(min(earlier, memory.used), memory.used - sum(b.size for b in everyone))
        foreign = self._foreign[uuid] = max(0, foreign)
        caller = held.get(os.getpid(), 0)
        hidden = memory.measured and foreign - caller > max(_IDLE_USE, memory.total // 20)
        guests = len(held) - (os.getpid() in held and not gpu.exclusive)
        return Card(
            uuid,
            index,
            memory.total,
            foreign,
            promised=sum(booking.size for booking in theirs),
            caller=caller,
            shared=bool(theirs) or hidden or guests > len(ours),
            exclusive=gpu.exclusive,
            used=memory.used,
            wanted=any(uuid in entry.waiting for entry in others),
        )


def _group(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None
