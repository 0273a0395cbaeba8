"""What the options mean for a node: which GPUs, how many trials on each, and with what cap."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._node.protocol import GpuReading, Survey
from .._options import Options
from .._text import MIB, count, size
from .sizing import Sizing

DEFAULT_OVERHEAD = 640 * MIB
_SMALLEST_CAP = 64 * MIB
_ALONE_FROM = 0.85  # a share this large leaves no room for a neighbour


class Share(NamedTuple):
    booking: int
    cap: int | None  # None: the trial has the GPU to itself


def free(gpu: GpuReading) -> int:
    return gpu.total - gpu.foreign


class MemoryPolicy:
    def __init__(self, options: Options, confined: bool) -> None:
        self.options = options
        self.auto = options.per_device == "auto"
        self.overhead = DEFAULT_OVERHEAD if options.context_overhead is None else options.context_overhead
        self.measurements = 0
        self.sizing = Sizing()
        # A sweep inside a capped trial has only that trial's share, so none of its own may go uncapped.
        self.confined = confined

    @property
    def guessing(self) -> bool:
        return self.auto and not self.sizing.needs

    def measured(self, overhead: int) -> None:
        if self.options.context_overhead is None:
            padded = overhead + overhead // 50
            self.overhead = max(self.overhead, padded) if self.measurements else padded
        self.measurements += 1

    def possible(self, gpu: GpuReading) -> bool:
        """Tell whether a trial would fit if others left. The caller will not, while it waits for us."""
        least = self.overhead + _SMALLEST_CAP
        asked = least if self.options.memory is None else self._asked(gpu)
        if isinstance(self.options.memory, float) and self.options.memory * gpu.total < least:
            return False
        return asked <= gpu.total - gpu.caller and not (gpu.exclusive and gpu.caller)

    def eligible(self, gpus: Sequence[GpuReading]) -> list[GpuReading]:
        """Return the GPUs that may be used now, of those that work."""
        o = self.options
        usable = [gpu for gpu in gpus if not (gpu.shared and (gpu.exclusive or o.devices == "free"))]
        usable = [gpu for gpu in usable if self.possible(gpu)]
        if o.devices != "auto" or len(usable) <= o.width:
            return usable
        # A GPU past half is passed over only while enough freer ones exist.
        bar = sorted(map(free, usable), reverse=True)[o.width - 1]
        return [gpu for gpu in usable if gpu.foreign * 2 <= gpu.total or free(gpu) >= 0.95 * bar]

    def node_limit(self, survey: Survey, gpus: Sequence[GpuReading]) -> int | None:
        """Return the most trials that a node runs at once, apart from what its GPUs allow."""
        o = self.options
        by_cores = max(1, survey.cores // max(1, o.ranks))
        if not survey.gpus:
            return by_cores if o.cluster else o.n_jobs or by_cores  # a cluster's nodes share n_jobs
        if not self.auto:
            return None
        return max(len(gpus) // o.width, min(o.n_jobs or by_cores, survey.host_slots or 1 << 30), 1)

    def slots(self, gpu: GpuReading, survey: Survey, gpus: Sequence[GpuReading]) -> int:
        """Return how many trials of the usual size share this GPU."""
        o = self.options
        if gpu.exclusive:
            return 1
        if isinstance(o.per_device, int):
            return o.per_device
        if o.memory is not None:
            return max(1, int(free(gpu) / self._asked(gpu) + (0.03 if isinstance(o.memory, float) else 0)))
        if self.auto:
            return self.sizing.per_device(free(gpu), self.overhead, self.most(gpu, survey, gpus))
        return math.ceil(o.n_jobs * o.width / len(gpus)) if o.n_jobs else 1

    def most(self, gpu: GpuReading, survey: Survey, gpus: Sequence[GpuReading]) -> int:
        """Return the GPU's part of the trials that the host can run."""
        portion = max(1, free(gpu)) / max(1, sum(map(free, gpus)))
        return max(1, math.ceil((self.node_limit(survey, gpus) or 1) * self.options.width * portion - 0.05))

    def capacity(self, survey: Survey, gpus: Sequence[GpuReading]) -> int:
        """Return how many trials the node would run at once."""
        limits = [self.options.n_jobs, self.node_limit(survey, gpus)]
        if survey.gpus:
            limits.append(sum(self.slots(gpu, survey, gpus) for gpu in gpus) // self.options.width)
        return min(limit for limit in limits if limit is not None)

    def threads(self, survey: Survey, gpus: Sequence[GpuReading]) -> int:
        gpus = gpus or survey.gpus
        trials = self.node_limit(survey, gpus) if self.auto else self.capacity(survey, gpus)
        return max(1, survey.cores // (max(1, trials or 1) * max(1, self.options.ranks)))

    def _asked(self, gpu: GpuReading) -> int:
        memory = self.options.memory
        if isinstance(memory, float):  # an idle GPU is never quite empty, and 0.5 must still fit two
            return max(1, int(memory * (free(gpu) if gpu.foreign * 20 < gpu.total else gpu.total)))
        return (memory or 0) + self.overhead

    def share(self, gpu: GpuReading, slots: int, floor: int, largest: int) -> Share | None:
        """Return what a trial that needs a cap of at least `floor` gets here; None if it does not belong."""
        if self.options.memory is not None:
            booking = self._asked(gpu)
        elif floor and floor + self.overhead > _ALONE_FROM * largest:
            return self._all_of(gpu) if free(gpu) >= 0.95 * largest else None
        elif floor + self.overhead > free(gpu):
            return None
        elif slots == 1:
            return self._all_of(gpu)
        else:
            # When GPUs are lost, n_jobs may ask the rest for more than they could ever hold.
            slots = max(1, min(slots, (gpu.total - gpu.caller) // (self.overhead + _SMALLEST_CAP)))
            booking = max(free(gpu) // slots, floor + self.overhead)
        cap = booking - self.overhead
        return Share(booking, cap) if cap >= _SMALLEST_CAP or isinstance(self.options.memory, int) else None

    def _all_of(self, gpu: GpuReading) -> Share | None:
        cap = free(gpu) - self.overhead
        return Share(free(gpu), cap if self.confined else None) if cap >= _SMALLEST_CAP else None

    def problem(self, survey: Survey) -> str:
        """Say why no amount of waiting would let the node run a trial, if that is so."""
        o, gpus = self.options, [gpu for gpu in survey.gpus if not gpu.lost]
        if not survey.gpus:
            return ""
        listing = "".join(f"\n  {describe(gpu)}" for gpu in survey.gpus)
        if len(gpus) < o.width:
            return (
                f"A trial needs {count(o.width, 'GPU')} on one machine, but {len(gpus)} can be used:{listing}"
            )
        if sum(not (gpu.exclusive and gpu.caller) for gpu in gpus) < o.width:
            return f"This process uses a GPU that admits one process at a time. Restart it:{listing}"
        overhead = f"{size(self.overhead)} for its CUDA context"
        fitting, least = sum(map(self.possible, gpus)), self.overhead + _SMALLEST_CAP
        if o.memory is not None:
            if isinstance(o.memory, float) and max(map(self._asked, gpus)) < least:
                return f"memory={o.memory} leaves a trial nothing beyond {overhead}. Give a larger share:{listing}"
            if fitting < o.width:
                share = isinstance(o.memory, float)
                wanted = f"{o.memory:.0%} of a GPU" if share else f"{size(o.memory)} plus {overhead}"
                return f"A trial cannot fit: it needs {wanted}.{listing}"
        elif fitting < o.width:
            if not any(gpu.caller for gpu in gpus):
                return f"A trial cannot fit: it needs more than {overhead}.{listing}"
            return f"This process has filled the GPUs itself, so no trial can start. Restart it:{listing}"
        usable = self.eligible(gpus)
        for gpu in usable if isinstance(o.per_device, int) or (o.n_jobs and o.memory is None) else ():
            slots = self.slots(gpu, survey, usable)
            each = self._asked(gpu) if o.memory is not None else least
            if slots > 1 and slots * each > free(gpu) * (1.03 if isinstance(o.memory, float) else 1):
                return (
                    f"{slots} trials at once cannot fit on GPU {gpu.index}: each needs at least {size(each)}, "
                    f"including {overhead}. At most {free(gpu) // each} would fit.{listing}"
                )
        return ""


def describe(gpu: GpuReading) -> str:
    if gpu.lost:
        return f"GPU {gpu.index}: lost"
    parts = [f"GPU {gpu.index}: {size(free(gpu))} free of {size(gpu.total)}"]
    if gpu.caller:
        parts.append(f"{size(gpu.caller)} held by this process")
    if gpu.promised:
        parts.append(f"{size(gpu.promised)} booked by another sweep")
    elif gpu.shared:
        parts.append("in use by another process")
    if gpu.wanted:
        parts.append("another sweep is first in line")
    if gpu.exclusive:
        parts.append("exclusive mode")
    return ", ".join(parts)
