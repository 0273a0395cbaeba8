"""What the scheduler keeps track of, what it is told, and what it decides."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .._node.interface import Card, Notice
from .packing import Share

Kind = Literal["ok", "failed", "start_failed", "gpu_memory", "hardware", "blameless", "stale", "cancelled"]


class Ending(NamedTuple):
    kind: Kind
    seconds: float = 0.0
    peak: int | None = None
    requested: int = 0


@dataclass(slots=True, eq=False)
class Ticket:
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
class Seat:
    """A place on a node, with a share of some GPUs. With `reuse` it outlives its trial."""

    number: int
    node: str
    cards: tuple[Card, ...]
    share: Share
    threads: int
    ticket: Ticket | None = None
    ready: bool = False
    gpus: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.gpus = tuple(card.uuid for card in self.cards)


class Start(NamedTuple):
    seat: Seat
    trial: int
    attempt: int
    new: bool  # false: the seat's process is there already


class Retire(NamedTuple):
    seat: int


class Evict(NamedTuple):
    """End the seat's trial, which is not to blame."""

    seat: int


class Abandon(NamedTuple):
    """These trials will never run, and neither will later ones."""

    trials: list[int]
    reason: str | None  # None: for the reason that the last worker gave when it failed to start


Decision = Start | Retire | Evict | Abandon | Notice
