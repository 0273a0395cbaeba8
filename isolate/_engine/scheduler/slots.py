"""What the scheduler keeps track of, what it is told, and what it decides."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from isolate._api.options import Request
from isolate._workers.protocol import GpuReading, Notice

from .memory_policy import Share

Kind = Literal[
    "ok", "failed", "start_failed", "gpu_memory", "hardware", "blameless", "stale", "limit", "cancelled"
]


class AttemptOutcome(NamedTuple):
    kind: Kind
    seconds: float = 0.0
    peak: int | None = None
    requested: int = 0
    overhead: int = 0  # of its context, if that was measured
    certain: bool = True  # that it was memory that ran out
    by_driver: bool = False  # the allocation that failed was none that a cap counts
    keeps_reserve: bool = False  # uncapped, its framework leaves a part of the GPU unused
    squeezed: bool = False  # the node itself used a part of its booking
    may_be_shared: bool = False  # under MPS, its error can be another client's

    @property
    def need(self) -> int:
        return (self.peak or 0) + self.requested


@dataclass(slots=True, eq=False)
class QueuedTrial:
    """A trial that has not ended, and what its attempts have taught."""

    trial: int
    request: Request
    attempts: int = 0
    failures: int = 0
    mishaps: int = 0
    growth: int = 0
    floor: int = 0  # the smallest cap worth trying
    slack: int = 0  # to book beyond the cap and the context
    wants: int = 0  # the least free memory that a GPU worth trying has
    wanting_since: float | None = None  # no GPU has had that much
    avoid: frozenset[str] = frozenset()  # GPUs that it calls broken
    doubts: frozenset[str] = frozenset()  # GPUs that it failed on, and that may not suit this sweep
    needs_cap: bool = False  # even when it runs alone
    had_benefit_of_doubt: bool = False
    was_crowded_out: bool = False


@dataclass(slots=True, eq=False)
class Slot:
    """A place on a node, with a share of some GPUs. With `reuse` it outlives its trial."""

    number: int
    node: str
    readings: tuple[GpuReading, ...]  # of its GPUs, when it was taken
    share: Share
    threads: int
    request: Request
    node_has_peers: bool = False
    queued: QueuedTrial | None = None
    ready: bool = False
    followed: bool = False  # `ExpectSuccessor` has been decided for it
    measuring: bool = False  # its trial's memory must grow on demand, so that it can be seen
    least_free: int = 0  # outside any booking, during this attempt
    crowded: bool = False  # during this attempt a GPU of its had less room than was booked
    shorted: bool = False  # and then some trial was seen above its booking
    had_neighbours: bool = False  # during this attempt; one may have passed its booking between two surveys
    has_grown: bool = False  # its booking has, to what it was seen to hold
    overdraft: int = 0  # all that it held, when there was no room to book that
    ready_since: float | None = None  # the first survey at which this attempt was under way
    has_trained: bool = False  # as far as can be told, it is past starting and compiling
    has_reported: bool = False

    @property
    def gpus(self) -> tuple[str, ...]:
        return tuple(gpu.uuid for gpu in self.readings)

    def failed_below_cap(self, outcome: AttemptOutcome) -> bool:
        """Tell whether it was the GPU that was full, and not the cap."""
        booking, cap = self.share
        # Without a framework the peak is the driver's figure, which counts the context.
        if cap is None or (outcome.peak or 0) > (booking if outcome.by_driver else cap):
            return False
        return outcome.by_driver or (1.02 * outcome.need < cap if outcome.requested else self.crowded)


class Start(NamedTuple):
    slot: Slot
    trial: int
    attempt: int
    failures: int
    new: bool  # false: the slot's process is there already
    measure: bool = False  # the context's overhead is still to be learned


class ExpectSuccessor(NamedTuple):
    """A trial will follow this slot's, and the node may prepare for it."""

    slot: int


class Retire(NamedTuple):
    slot: int


class Evict(NamedTuple):
    """End the slot's trial, which is not to blame."""

    slot: int


class Abandon(NamedTuple):
    """These trials will never run, and neither will later ones."""

    trials: list[int]


class GiveUp(NamedTuple):
    """The room that a retry waited for has not come. The trial ends with its last error."""

    trial: int


Decision = Start | ExpectSuccessor | Retire | Evict | GiveUp | Abandon | Notice
