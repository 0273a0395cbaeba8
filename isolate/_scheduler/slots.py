"""What the scheduler keeps track of, what it is told, and what it decides."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from .._node.protocol import GpuReading, Notice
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


@dataclass(slots=True, eq=False)
class QueuedTrial:
    """A trial that has not ended, and what its attempts have taught."""

    trial: int
    attempts: int = 0
    failures: int = 0
    mishaps: int = 0
    growth: int = 0
    floor: int = 0  # the smallest cap worth trying
    avoid: frozenset[str] = frozenset()


@dataclass(slots=True, eq=False)
class Slot:
    """A place on a node, with a share of some GPUs. With `reuse` it outlives its trial."""

    number: int
    node: str
    readings: tuple[GpuReading, ...]  # of its GPUs, when it was taken
    share: Share
    threads: int
    queued: QueuedTrial | None = None
    ready: bool = False

    @property
    def gpus(self) -> tuple[str, ...]:
        return tuple(gpu.uuid for gpu in self.readings)


class Start(NamedTuple):
    slot: Slot
    trial: int
    attempt: int
    failures: int
    new: bool  # false: the slot's process is there already
    measure: bool = False  # the context's overhead is still to be learned


class Retire(NamedTuple):
    slot: int


class Evict(NamedTuple):
    """End the slot's trial, which is not to blame."""

    slot: int


class Abandon(NamedTuple):
    """These trials will never run, and neither will later ones."""

    trials: list[int]


Decision = Start | Retire | Evict | Abandon | Notice
