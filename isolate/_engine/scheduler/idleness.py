"""Noticing a sweep that does not pack, and would gain by it."""

from __future__ import annotations

from isolate._api.options import Options
from isolate._workers.protocol import GpuReading

_LONG_ENOUGH = 6  # readings
_MOSTLY_UNUSED = 0.4


class Idleness:
    def __init__(self, options: Options) -> None:
        self.fullest = 0.0  # the largest share of a GPU's memory that a trial took
        self.had_to_wait = False  # some trial
        self._is_chosen = bool(options.per_device or options.n_jobs)
        self._total, self._readings = 0.0, 0

    def observe(self, gpu: GpuReading, is_capped: bool) -> None:
        """Take a reading of a GPU on which a trial runs."""
        self._is_chosen |= is_capped or gpu.exclusive
        if gpu.utilization is not None:
            self._total += gpu.utilization
            self._readings += 1

    def took(self, share: float) -> None:
        self.fullest = max(self.fullest, share)

    @property
    def busy(self) -> float:
        return self._total / self._readings

    @property
    def is_wasteful(self) -> bool:
        is_known = self._readings >= _LONG_ENOUGH and self.fullest > 0
        return (
            is_known
            and self.had_to_wait
            and not self._is_chosen
            and max(self.busy, self.fullest) < _MOSTLY_UNUSED
        )
