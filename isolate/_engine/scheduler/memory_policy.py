"""What the options mean for a node: which GPUs, how many trials on each, and with what cap."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from isolate._api.options import Options, Request
from isolate._text import MIB, count, size
from isolate._workers.protocol import GpuReading, Survey

from .sizing import Sizing

_SMALLEST_CAP = 64 * MIB
_MEASUREMENTS = 3
_ALONE_FROM = 0.85  # a share this large leaves no room for a neighbour


class Share(NamedTuple):
    booking: int
    cap: int | None  # None: the trial has the GPU to itself


def free(gpu: GpuReading) -> int:
    return gpu.total - gpu.foreign


class MemoryPolicy:
    def __init__(self, options: Options, confined: bool) -> None:
        self.options = options
        self.auto: bool = options.per_device == "auto"
        self.sizing = Sizing()
        # A sweep inside a capped trial has only that trial's share, so none of its own may go uncapped.
        self.confined = confined
        self._overheads: dict[int, int] = {}  # by the GPU's size, which stands for its model
        self._measurements: Counter[int] = Counter()

    @property
    def guessing(self) -> bool:
        return self.auto and not self.sizing.needs

    def chooses(self, request: Request) -> bool:
        """Tell whether per_device='auto' sizes such a trial."""
        return self.auto and request.memory is None

    def overhead(self, gpu: GpuReading) -> int:
        given: int | None = self.options.context_overhead
        return self._overheads.get(gpu.total, gpu.context) if given is None else given

    def is_measured(self, gpu: GpuReading) -> bool:
        return self._measurements[gpu.total] >= _MEASUREMENTS

    def measured(self, gpu: GpuReading, overhead: int) -> None:
        self._overheads[gpu.total] = max(self._overheads.get(gpu.total, 0), overhead + overhead // 50)
        self._measurements[gpu.total] += 1

    def possible(self, gpu: GpuReading, request: Request) -> bool:
        """Tell whether a trial would fit if others left. The caller will not, while it waits for us."""
        least = self.overhead(gpu) + _SMALLEST_CAP
        asked = least if request.memory is None else self._asked(gpu, request)
        if isinstance(request.memory, float) and request.memory * gpu.total < least:
            return False
        return asked <= gpu.total - gpu.caller and not (gpu.exclusive and gpu.caller)

    def eligible(self, gpus: Sequence[GpuReading], request: Request) -> list[GpuReading]:
        """Return the GPUs that may be used now, of those that work."""
        o = self.options
        usable = [gpu for gpu in gpus if not (gpu.shared and (gpu.exclusive or o.shuns_others))]
        usable = [gpu for gpu in usable if self.possible(gpu, request)]
        if o.devices != "auto" or len(usable) <= request.width:
            return usable
        # A GPU past half is passed over only while enough freer ones exist.
        bar = sorted(map(free, usable), reverse=True)[request.width - 1]
        return [gpu for gpu in usable if gpu.foreign * 2 <= gpu.total or free(gpu) >= 0.95 * bar]

    def node_limit(self, survey: Survey, gpus: Sequence[GpuReading], request: Request) -> int | None:
        """Return the most such trials that a node runs at once, apart from what its GPUs allow."""
        n_jobs: int | None = self.options.n_jobs
        by_cores = max(1, survey.cores // request.processes)
        if not survey.gpus:
            return n_jobs if n_jobs and not survey.has_peers else by_cores  # peers share n_jobs
        if not self.auto:
            return None
        return max(len(gpus) // request.width, min(n_jobs or by_cores, survey.host_slots or 1 << 30), 1)

    def slots(self, gpu: GpuReading, survey: Survey, gpus: Sequence[GpuReading], request: Request) -> int:
        """Return how many such trials share this GPU."""
        o = self.options
        if gpu.exclusive:
            return 1
        if isinstance(o.per_device, int):
            return o.per_device
        if request.memory is not None:
            leeway = 0.03 if isinstance(request.memory, float) else 0
            return max(1, int(free(gpu) / self._asked(gpu, request) + leeway))
        if self.auto:
            return self.sizing.per_device(
                free(gpu), self.overhead(gpu), self.most(gpu, survey, gpus, request)
            )
        return math.ceil(o.n_jobs * request.width / len(gpus)) if o.n_jobs else 1

    def most(self, gpu: GpuReading, survey: Survey, gpus: Sequence[GpuReading], request: Request) -> int:
        """Return the GPU's part of the trials that the host can run."""
        portion = max(1, free(gpu)) / max(1, sum(map(free, gpus)))
        return max(
            1, math.ceil((self.node_limit(survey, gpus, request) or 1) * request.width * portion - 0.05)
        )

    def capacity(self, survey: Survey, gpus: Sequence[GpuReading], request: Request) -> int:
        """Return how many such trials the node would run at once."""
        limits: list[int | None] = [self.options.n_jobs, self.node_limit(survey, gpus, request)]
        if survey.gpus:
            limits.append(sum(self.slots(gpu, survey, gpus, request) for gpu in gpus) // request.width)
        return min(limit for limit in limits if limit is not None)

    def threads(self, survey: Survey, gpus: Sequence[GpuReading], request: Request) -> int:
        gpus = gpus or survey.gpus
        trials = (self.node_limit if self.chooses(request) else self.capacity)(survey, gpus, request)
        threads = max(1, survey.cores // (max(1, trials or 1) * request.processes))
        # Each count needs a template of its own, so other sizes get few different ones.
        return threads if request == self.options.request else 1 << (threads.bit_length() - 1)

    def _asked(self, gpu: GpuReading, request: Request) -> int:
        memory = request.memory
        if isinstance(memory, float):  # an idle GPU is never quite empty, and 0.5 must still fit two
            return max(1, int(memory * (free(gpu) if gpu.foreign * 20 < gpu.total else gpu.total)))
        return (memory or 0) + self.overhead(gpu)

    def share_as_asked(self, gpu: GpuReading, request: Request, slack: int) -> Share | None:
        """Return what a trial with `memory=` gets here, with up to `slack` more booked around it."""
        asked = self._asked(gpu, request)
        cap = asked - self.overhead(gpu)
        is_enough = cap >= _SMALLEST_CAP or isinstance(request.memory, int)
        return Share(max(asked, min(asked + slack, free(gpu))), cap) if is_enough else None

    def share(
        self, gpu: GpuReading, slots: int, floor: int, slack: int, largest: int, needs_cap: bool
    ) -> Share | None:
        """Return the share for a cap of at least `floor` and `slack` around it; None if it does not belong here."""
        overhead = self.overhead(gpu) + slack
        if floor and floor + overhead > _ALONE_FROM * largest:
            return self._all_of(gpu, needs_cap) if free(gpu) >= 0.95 * largest else None
        if floor + overhead > free(gpu):
            return None
        if slots == 1:
            return self._all_of(gpu, needs_cap)
        # When GPUs are lost, n_jobs may ask the rest for more than they could ever hold.
        slots = max(1, min(slots, (gpu.total - gpu.caller) // (overhead + _SMALLEST_CAP)))
        booking = max(free(gpu) // slots, floor + overhead)
        return Share(booking, booking - overhead) if booking - overhead >= _SMALLEST_CAP else None

    def _all_of(self, gpu: GpuReading, needs_cap: bool) -> Share | None:
        cap = free(gpu) - self.overhead(gpu)
        return Share(free(gpu), cap if self.confined or needs_cap else None) if cap >= _SMALLEST_CAP else None

    def problem(self, survey: Survey, request: Request) -> str:
        """Say why no amount of waiting would let the node run such a trial, if that is so."""
        gpus, memory, width = [gpu for gpu in survey.gpus if not gpu.lost], request.memory, request.width
        if not survey.gpus:
            return ""
        listing = _listing(survey)
        if len(gpus) < width:
            return (
                f"A trial needs {count(width, 'GPU')} on one machine, but {len(gpus)} can be used:{listing}"
            )
        if sum(not (gpu.exclusive and gpu.caller) for gpu in gpus) < width:
            return f"This process uses a GPU that admits one process at a time. Restart it:{listing}"
        overhead = min(map(self.overhead, gpus))
        context = f"{size(overhead)} for its CUDA context"
        if (
            isinstance(memory, float)
            and max(self._asked(g, request) for g in gpus) < overhead + _SMALLEST_CAP
        ):
            return f"memory={memory} leaves a trial nothing beyond {context}. Give a larger share:{listing}"
        if sum(self.possible(gpu, request) for gpu in gpus) >= width:
            return ""
        if memory is not None:
            wanted = (
                f"{memory:.0%} of a GPU" if isinstance(memory, float) else f"{size(memory)} plus {context}"
            )
            return f"A trial cannot fit: it needs {wanted}.{listing}"
        if not any(gpu.caller for gpu in gpus):
            return f"A trial cannot fit: it needs more than {context}.{listing}"
        return f"This process has filled the GPUs itself, so no trial can start. Restart it:{listing}"

    def count_problem(self, survey: Survey) -> str:
        """Say why the node cannot hold as many trials at once as the options ask for, if that is so."""
        o, request = self.options, self.options.request
        if not isinstance(o.per_device, int) and not (o.n_jobs and request.memory is None):
            return ""
        usable = self.eligible([gpu for gpu in survey.gpus if not gpu.lost], request)
        for gpu in usable:
            slots, overhead = self.slots(gpu, survey, usable, request), self.overhead(gpu)
            each = overhead + _SMALLEST_CAP if request.memory is None else self._asked(gpu, request)
            if slots > 1 and slots * each > free(gpu) * (1.03 if isinstance(request.memory, float) else 1):
                return (
                    f"{slots} trials at once cannot fit on GPU {gpu.index}: each needs at least {size(each)}, "
                    f"including {size(overhead)} for its CUDA context. At most {free(gpu) // each} would fit."
                    f"{_listing(survey)}"
                )
        return ""


def _listing(survey: Survey) -> str:
    return "".join(f"\n  {describe(gpu)}" for gpu in survey.gpus)


def describe(gpu: GpuReading) -> str:
    if gpu.lost:
        return f"GPU {gpu.index}: lost"
    parts = [f"GPU {gpu.index}: {size(free(gpu))} free of {size(gpu.total)}"]
    if gpu.caller:
        parts.append(f"{size(gpu.caller)} held by this process")
    elif gpu.caller_unsized:
        parts.append("an unknown part held by this process, which only a restart frees")
    if gpu.promised:
        parts.append(f"{size(gpu.promised)} booked by another sweep")
    elif gpu.shared:
        parts.append("in use by another process")
    if gpu.wanted:
        parts.append("another sweep is first in line")
    if gpu.exclusive:
        parts.append("exclusive mode")
    return ", ".join(parts)
