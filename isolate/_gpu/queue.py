"""Sweeps that want the same GPU take turns.

One that cannot start anything says so; those behind it in line start nothing new on its GPUs; and
once it has started it is left alone for a moment. Times are the machine's monotonic clock.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .bookings import SweepBookings
from .readings import NOISE, GpuReading

_TURN = 3.0  # seconds; handing a GPU over after every quick trial would cost more than the trials
_SILENCE = 5.0  # a waiting sweep that has not written for this long is suspended
_CHANCE = 2.0  # one that leaves vacant GPUs unused for this long is waiting for something else


class Queue:
    """One sweep's place in line."""

    def __init__(self) -> None:
        self.since = 0.0  # 0: it is not waiting
        self._vacant_since = self._turn_ends = 0.0
        self._useless: dict[str, int] = {}  # GPUs we could not use when vacant, and the foreign use then

    def set_waiting(self, waiting: bool, now: float) -> None:
        if waiting != bool(self.since):
            self.since, self._turn_ends = (now, 0.0) if waiting else (0.0, now + _TURN)
            self._vacant_since, self._useless = 0.0, {}

    def awaited(self, uuids: Iterable[str]) -> list[str]:
        return [uuid for uuid in uuids if self.since and uuid not in self._useless]

    def review(self, gpus: Sequence[GpuReading], now: float) -> None:
        """Leave the line if it is not other sweeps that are in the way, until someone else frees memory."""
        awaited = [gpu for gpu in gpus if gpu.foreign < self._useless.get(gpu.uuid, 1 << 62) - NOISE]
        for gpu in awaited:
            self._useless.pop(gpu.uuid, None)
        if not awaited or any(gpu.promised or gpu.wanted for gpu in awaited):
            self._vacant_since = 0.0
        elif not self._vacant_since:
            self._vacant_since = now
        elif now - self._vacant_since > _CHANCE:
            self._useless = {gpu.uuid: gpu.foreign for gpu in gpus}

    def must_yield(self, uuid: str, others: Iterable[SweepBookings], now: float) -> bool:
        """Tell whether another sweep is ahead of this one for the GPU."""
        ahead = (e for e in others if e.since < (self.since or now) and now - e.written < _SILENCE)
        return now >= self._turn_ends and any(uuid in entry.waiting for entry in ahead)
