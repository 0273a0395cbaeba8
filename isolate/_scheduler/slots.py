"""What the scheduler keeps track of, what it is told, and what it decides."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .._node.protocol import GpuReading, Notice
from .memory_policy import Share

Kind = Literal["ok", "failed", "start_failed", "gpu_memory", "hardware", "blameless", "stale", "cancelled"]


class AttemptOutcome(NamedTuple):
    kind: Kind
    seconds: float = 0.0
    peak: int | None = None
    requested: int = 0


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

    @property
    def plain(self) -> bool:
        return not (self.floor or self.avoid)


@dataclass(slots=True, eq=False)
class Slot:
    """A place on a node, with a share of some GPUs. With `reuse` it outlives its trial."""

    number: int
    node: str
    cards: tuple[GpuReading, ...]
    share: Share
    threads: int
    queued: QueuedTrial | None = None
    ready: bool = False
    gpus: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.gpus = tuple(card.uuid for card in self.cards)


class Start(NamedTuple):
    slot: Slot
    trial: int
    attempt: int
    failures: int
    new: bool  # false: the slot's process is there already


class Retire(NamedTuple):
    slot: int


class Evict(NamedTuple):
    """End the slot's trial, which is not to blame."""

    slot: int


class Abandon(NamedTuple):
    """These trials will never run, and neither will later ones."""

    trials: list[int]
    reason: str | None  # None: for the reason that the last worker gave when it failed to start


Decision = Start | Retire | Evict | Abandon | Notice
