"""One attempt at a trial: what was seen of it, and what that adds up to."""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence
from typing import Any

from .._backend import Fault
from .._errors import TrialCancelled, TrialCrashed, TrialFailed, TrialOutOfMemory, TrialTimeout
from .._gpu import faults
from .._node.protocol import Exited
from .._options import Options
from .._results.results import AttemptRecord
from .._scheduler.clocks import Clock
from .._scheduler.scheduler import AttemptOutcome, Kind, Slot
from .._text import printable, size
from .._wire.messages import Raised, Returned
from .events import Failure, Task

_TAIL_BYTES = 8192
_TAIL_LINES = 20
_REFUSED_RERUN = b"was run again from inside one of its own trials"
_RERUN_ADVICE = (
    "A launcher ran the script again to get more processes. Pass ranks=N, and isolate starts them."
)
_STAGES = {
    "starting": "could not start:",
    "loading": "could not load its arguments:",
    "running": "raised",
    "returning": "returned a value that cannot be sent back:",
}
_SIGNAL_ADVICE: dict[int, str] = {
    signal.SIGKILL: "isolate did not send it. Likely cause (a guess): the host ran out of RAM and its "
    "out-of-memory killer chose this trial. Try a smaller n_jobs or per_device.",
    signal.SIGTERM: "isolate did not send it.",
    signal.SIGBUS: "Likely cause (a guess): /dev/shm is full, or a memory-mapped file was cut short.",
}


class Attempt:
    def __init__(self, task: Task, number: int, slot: Slot, ranks: int, remote: bool = False) -> None:
        self.task, self.number, self.slot, self.ranks = task, number, slot, ranks
        self._remote = remote
        self.clock = Clock()
        self.began = time.time()
        self.ready = 0
        self.done: dict[int, Returned] = {}
        self.exits: dict[int, Exited] = {}
        self.metrics: dict[str, Any] = {}
        self.tail = b""
        self.stacks = ""
        self.gpu_samples = (0, 0, 0)  # the latest, how often it has been seen in a row, the largest
        self.verdict: tuple[Kind, Failure] | None = None  # set when we decide to end it
        self.killing = False
        self.suspected: str | None = None  # why it looks hung

    @property
    def where(self) -> str:
        cards = self.slot.cards
        place = f"GPU {','.join(str(card.index) for card in cards)}" if cards else "the CPU"
        return f"{place} of {self.slot.node}" if self._remote else place

    def joined(self, stacks: Sequence[str]) -> str:
        """Return the stacks of all ranks as one text."""
        if self.ranks == 1 or not any(stacks):
            return "".join(stacks)
        return "\n".join(f"Rank {rank}:\n{text}" for rank, text in enumerate(stacks))

    def printed(self, data: bytes) -> None:
        self.tail = (self.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]

    def values(self) -> list[bytes] | None:
        """Return each rank's value, if the trial has succeeded."""
        for done in self.done.values():
            if done.concluded and done.value is not None:
                return [done.value]
        values = [done.value for _, done in sorted(self.done.items()) if done.value is not None]
        return values if len(values) == self.ranks else None

    def peak(self) -> int | None:
        peaks = [done.peak for done in self.done.values() if done.peak is not None]
        return max(peaks) if peaks else self.gpu_samples[2] or None

    def span(self, now: float, outcome: str) -> AttemptRecord:
        clock = self.clock
        seconds = (clock.returned or now) - clock.ready if clock.ready else 0.0
        indices = tuple(card.index for card in self.slot.cards)
        return AttemptRecord(self.began, seconds, self.slot.node, self.slot.gpus, indices, outcome)

    def judge(self, options: Options) -> tuple[AttemptOutcome, Failure]:
        """Say why the trial failed. With several ranks that is the first cause, not the noise that followed."""
        fault = None
        output = "\n".join(printable(self.tail.decode(errors="replace")).splitlines()[-_TAIL_LINES:])
        raised = sorted((done.error.at, rank) for rank, done in self.done.items() if done.error)
        crashes = [end for rank, end in self.exits.items() if rank not in self.done and not end.killed]
        if self.verdict:
            kind, failure = self.verdict
            late = self.joined([end.stacks for _, end in sorted(self.exits.items())])  # on a busy host
            failure = failure._replace(stacks=self.stacks or late)
        elif crashes or not raised:
            crash = (crashes or list(self.exits.values()))[0]
            kind = "blameless" if crash.blameless else "failed" if self.clock.ready else "start_failed"
            failure = self._of_rank(crash.rank, _crashed(crash))
            fault = faults.of_text(output[-1000:]) if crash.code == -signal.SIGABRT else None
        else:
            error = self.done[raised[0][1]].error
            assert error
            kind, fault = "start_failed" if error.stage == "starting" else "failed", error.fault
            failure = self._of_rank(raised[0][1], self._raised(error, options))
        if _REFUSED_RERUN in self.tail:  # such a launcher then kills the trial, which looks like lack of RAM
            failure = failure._replace(advice=_RERUN_ADVICE)
        if fault and fault.kind != "host_memory" and self.slot.cards:
            kind = fault.kind
        failure = failure._replace(output=output, at_start=kind == "start_failed")
        return AttemptOutcome(kind, 0.0, self.peak(), fault.requested if fault else 0), failure

    def _of_rank(self, rank: int, failure: Failure) -> Failure:
        return failure._replace(cause=f"(rank {rank}) {failure.cause}") if self.ranks > 1 else failure

    def _raised(self, error: Raised, options: Options) -> Failure:
        cause = f"{_STAGES[error.stage]} {error.summary}"
        failure = Failure(TrialFailed, cause, traceback=error.traceback, exception=error.exception)
        match error.fault:
            case Fault("gpu_memory"):
                cause = f"ran out of GPU memory: {error.summary}"
                return failure._replace(kind=TrialOutOfMemory, cause=cause, advice=self._room(options))
            case Fault("host_memory"):
                return failure._replace(advice="It was the host's memory (RAM) that ran out, not the GPU's.")
        if error.stage == "returning":
            return failure._replace(
                advice="Return numbers, arrays, models or paths: not locks, files or connections."
            )
        return failure

    def _room(self, options: Options) -> str:
        booking, cap = self.slot.share
        if options.memory is not None and cap:
            return f"Its cap was {size(cap)}, set by memory=. isolate never raises a cap that you give."
        return f"It had the GPU to itself, with {size(booking)} free." if self.slot.cards and not cap else ""


def _crashed(end: Exited) -> Failure:
    code, advice = end.code, ""
    if code is None:
        return Failure(TrialCrashed, f"lost its process. {end.stacks}".strip())
    if code >= 0:
        cause = f"exited with code {code} before it returned a value"
    else:
        cause, advice = f"died of {signal_name(-code)}", _SIGNAL_ADVICE.get(-code, "")
    return Failure(TrialCrashed, cause, advice, stacks=end.stacks, code=code)


def signal_name(number: int) -> str:
    return next((member.name for member in signal.Signals if member == number), f"signal {number}")


def timed_out(why: str, started: bool) -> tuple[Kind, Failure]:
    return "failed" if started else "start_failed", Failure(TrialTimeout, why)


def cancelled(why: str) -> Failure:
    return Failure(TrialCancelled, why)
