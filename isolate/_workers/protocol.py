"""The calls a supervisor makes on a node, and the events it gets back."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from isolate._gpu.readings import GpuReading as GpuReading
from isolate._workers.wire.messages import Run, StaticImports


class Placement(NamedTuple):
    """An order to start a slot: the processes of one trial, and their share of the machine."""

    slot: int
    node: str
    gpus: tuple[str, ...]
    booking: int  # bytes on each GPU: the cap plus the context
    cap: int | None
    solo: bool  # refuse if another sweep has booked one of the GPUs
    is_whole: bool  # it may take whatever its GPUs have free
    ranks: int  # 0: one process that is in no process group
    threads: int
    measure: bool  # whether the worker is to measure its context's overhead
    measuring: bool  # whether per_device="auto" has yet to learn what trials need
    imports: StaticImports
    run: Run


class Survey(NamedTuple):
    """The state of a node. One without GPUs offers CPU slots."""

    node: str
    cores: int
    gpus: tuple[GpuReading, ...] = ()
    host_slots: int | None = None  # how many trials the host's memory can hold, once known
    has_peers: bool = False  # the sweep may have other nodes: they share n_jobs, and messages name them
    may_widen: bool = False  # it gets more GPUs if a trial needs them, and `Node.expect` answers for that


class NodeLost(NamedTuple):
    node: str
    reason: str  # empty if we let it go


class Refused(NamedTuple):
    """The room was taken between the last survey and the start. Nothing was started."""

    slot: int


class Said(NamedTuple):
    slot: int
    rank: int
    message: Any


class Garbled(NamedTuple):
    """Said in place of a message that could not be read. Nothing follows it."""

    why: str


class Output(NamedTuple):
    slot: int
    rank: int
    stream: int  # 1 or 2
    data: bytes


class Forked(NamedTuple):
    slot: int
    rank: int
    pid: int


class Sample(NamedTuple):
    slot: int
    cpu: float | None  # seconds used so far by all its processes
    gpu: int | None  # bytes on its fullest GPU, context included


class Overdraft(NamedTuple):
    """The slot holds more than its booking, by means that no cap covers."""

    slot: int
    held: int  # bytes on its fullest GPU
    is_booked: bool  # there was room, and `held` is its booking now


class Squeezed(NamedTuple):
    """The node itself uses a part of this slot's booking."""

    slot: int
    how: str  # completes "The trial was refused GPU memory while ..."


class Misplaced(NamedTuple):
    """The slot does not use its GPU in the way that the sweep has asked for."""

    slot: int
    cause: str  # completes "Trial 3 ..."
    advice: str


class Stacks(NamedTuple):
    slot: int
    by_rank: tuple[str, ...]


class Exited(NamedTuple):
    """A rank's whole process tree is gone, unless it is `stuck`."""

    slot: int
    rank: int
    code: int | None  # negative for a signal; None if unknown
    stacks: str = ""
    killed: bool = False  # by us
    stuck: bool = False
    blameless: bool = False  # our machinery failed, not the trial
    note: str = ""  # why there is no code
    at_limit: bool = False  # it never started, for lack of descriptors, processes or memory
    reran: bool = False  # one of its processes ran the script again


class Notice(NamedTuple):
    text: str
    warning: bool = False


Event = (
    Survey
    | NodeLost
    | Refused
    | Said
    | Output
    | Forked
    | Sample
    | Overdraft
    | Squeezed
    | Misplaced
    | Stacks
    | Exited
    | Notice
)


class Node(Protocol):
    """One machine, or several behind one face. Only `wake` and `expect` may be called from another thread."""

    @property
    def patience(self) -> float:
        """Seconds to wait for new devices when none are left."""

    def open(self) -> list[Event]:
        """Return the first surveys and notices."""

    def expect(self, width: int) -> None:
        """Prepare for trials with that many GPUs. One that may widen raises DeviceError if it cannot."""

    def start(self, placement: Placement) -> None: ...

    def send(self, slot: int, rank: int, message: Any) -> None: ...

    def expect_successor(self, slot: int) -> None:
        """Another trial will follow this slot's. The node may prepare for it, or do nothing."""

    def inspect(self, slot: int) -> None:
        """Ask for a `Stacks` event."""

    def kill(self, slot: int) -> None:
        """Ask the slot's processes to end, then kill them. Every rank gets its `Exited` in bounded time."""

    def set_waiting(self, waiting: bool) -> None:
        """Tell other sweeps whether this one is waiting for room."""

    def poll(self, timeout: float) -> list[Event]: ...

    def wake(self) -> None: ...

    def close(self) -> None:
        """End whatever still runs, within about a second."""
