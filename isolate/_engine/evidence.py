"""What was seen of an attempt, and what that says about its failure."""

from __future__ import annotations

import signal
from typing import Any

from isolate._api.options import Options
from isolate._backend import Fault
from isolate._engine.scheduler.memory_policy import free
from isolate._engine.scheduler.slots import AttemptOutcome, Kind, Slot
from isolate._errors import TrialCrashed, TrialError, TrialFailed, TrialOutOfMemory
from isolate._gpu import faults
from isolate._results.lines import Tail
from isolate._text import size
from isolate._workers.protocol import Exited, Output, Squeezed
from isolate._workers.wire.messages import Raised, Returned

from .events import Failure

_TAIL_BYTES = 8192
_TAIL_LINES = 20
_STEADY = 2  # equal samples in a row, after which a trial's memory counts as known
_RERUN_ADVICE = (
    "A launcher ran the script again to get more processes. Pass ranks=N, and isolate starts them."
)
_STAGES = {
    "starting": "could not start:",
    "loading": "could not load its arguments:",
    "running": "raised",
    "returning": "returned a value that cannot be sent back:",
}
_SIGNAL_ADVICE = {
    "SIGKILL": "isolate did not send it. Likely cause (a guess): the host ran out of RAM and its "
    "out-of-memory killer chose this trial. Try a smaller n_jobs or per_device.",
    "SIGTERM": "isolate did not send it.",
    "SIGBUS": "Likely cause (a guess): /dev/shm is full, or a memory-mapped file was cut short.",
}


class Evidence:
    def __init__(self, options: Options, slot: Slot, ready: bool) -> None:
        self.ranks = slot.request.processes
        self.unready = set() if ready else set(range(self.ranks))
        self.returned: dict[int, Returned] = {}  # by rank, like the exits
        self.exits: dict[int, Exited] = {}
        self.metrics: dict[str, Any] = {}
        self.squeezed: Squeezed | None = None
        self.stacks: tuple[str, ...] = ()
        place = f"GPU {','.join(str(gpu.index) for gpu in slot.readings)}" if slot.gpus else "the CPU"
        self.where = f"{place} of {slot.node}" if slot.node_has_peers else place
        self._options, self._slot = options, slot
        self._tail = Tail(_TAIL_BYTES)
        self._held = self._repeats = self._most_held = 0

    @property
    def ready(self) -> bool:
        return not self.unready

    @property
    def failed(self) -> bool:
        return bool(self._crashes() or self._errors())

    def printed(self, output: Output) -> None:
        self._tail.add((output.rank, output.stream), output.data)

    def holds_steady(self, held: int) -> bool:
        """Take a sample of its GPU memory. Tell whether that has stopped growing."""
        self._repeats = self._repeats + 1 if held <= self._held * 1.02 else 1
        self._held, self._most_held = held, max(self._most_held, held)
        return self._repeats >= _STEADY

    def past_booking(self, held: int) -> Failure:
        """Return the failure of a trial that holds room which others have booked."""
        booking, cap = self._slot.share
        cause = f"held {size(held)} of GPU memory, more than its booking of {size(booking)}"
        advice = "The rest of the GPU was booked or in use, so it was ended."
        if cap and self._slot.request.memory is not None:
            advice += (
                f" Its cap was {size(cap)}, set by memory=. Fix: raise memory=, or book what no cap covers, "
                "such as XGBoost and child processes, with context_overhead=."
            )
        return Failure(TrialOutOfMemory, cause, advice)

    def refusal_warning(self, trial: int) -> str | None:
        """Say so if a trial that caught an out-of-memory error did not have all of its booking."""
        if self.squeezed:
            how, fix = self.squeezed.how, "give memory="
        elif self._slot.shorted:
            how, fix = "another trial was above its booking", "book what no cap covers with context_overhead="
        else:
            return None
        return (
            f"Trial {trial} was refused GPU memory and went on, while {how}. "
            f"Alone it might have got it. Fix: {fix}."
        )

    def values(self) -> list[bytes]:
        """Return each rank's value, or that of the one which was pruned; none if the trial has failed."""
        good = [each for _, each in sorted(self.returned.items()) if each.value is not None]
        counting = [each for each in good if each.pruned][:1] or (good if len(good) == self.ranks else [])
        return [each.value for each in counting if each.value is not None]

    @property
    def is_pruned(self) -> bool:
        return any(each.pruned for each in self.returned.values())

    def outcome(self, kind: Kind, seconds: float) -> AttemptOutcome:
        peaks = [returned.peak for returned in self.returned.values() if returned.peak is not None]
        overhead = max((returned.overhead or 0 for returned in self.returned.values()), default=0)
        peak = max(peaks, default=self._most_held or None)
        fault = self._fault() or Fault("gpu_memory")
        nature = (fault.certain, fault.by_driver, fault.keeps_reserve)
        last_words = (
            [error.summary for _, error in self._errors()] + [self._output()[-1000:]] if self.failed else []
        )
        may_be_shared = any(map(faults.may_be_shared, last_words))
        return AttemptOutcome(
            kind, seconds, peak, fault.requested, overhead, *nature, self.squeezed is not None, may_be_shared
        )

    def _fault(self) -> Fault | None:
        """Return what the first cause says about the machine."""
        if crashes := self._crashes():
            return faults.of_text(self._output()[-1000:]) if crashes[0].code == -signal.SIGABRT else None
        return next((error.fault for _, error in self._errors()), None)

    def cause(self) -> tuple[Kind, Failure]:
        """Say why it failed. With several ranks that is the first cause, not the noise that followed."""
        if self._crashes() or not self._errors():
            end = (self._crashes() or list(self.exits.values()))[0]
            rank, failure, started = end.rank, crashed(end), self.ready
        else:
            rank, error = self._errors()[0]
            failure, started = self._raised(error), error.stage != "starting"
        if self.ranks > 1:
            failure = failure._replace(cause=f"(rank {rank}) {failure.cause}", rank=rank)
        if faults.UNCONFIRMED in failure.cause:  # the node starts its daemon again
            return "blameless", failure
        if (fault := self._fault()) and fault.kind != "host_memory" and self._slot.gpus:
            return fault.kind, failure
        return "failed" if started else "start_failed", failure

    def complete(self, kind: Kind, failure: Failure) -> Failure:
        """Add what is known only at the end."""
        ends = [end for _, end in sorted(self.exits.items())]
        if any(end.reran for end in ends):  # such a launcher then kills the trial, as if RAM had run out
            failure = failure._replace(advice=_RERUN_ADVICE)
        if not failure.stacks and not failure.traceback:  # on a busy host, stacks come with the exits
            failure = failure._replace(stacks=self.stacks or tuple(end.stacks for end in ends))
        return failure._replace(output=self._output(), at_start=kind in ("start_failed", "limit"))

    def _output(self) -> str:
        return "\n".join(self._tail.lines()[-_TAIL_LINES:])

    def _crashes(self) -> list[Exited]:
        return [end for rank, end in self.exits.items() if rank not in self.returned and not end.killed]

    def _errors(self) -> list[tuple[int, Raised]]:
        errors = [(rank, returned.error) for rank, returned in self.returned.items() if returned.error]
        return sorted(errors, key=lambda each: each[1].at)

    def _raised(self, error: Raised) -> Failure:
        kind: type[TrialError] = TrialFailed
        what, advice = _STAGES[error.stage], ""
        if error.code is not None:  # a command's, whose summary says how it ended
            kind, what = TrialCrashed if error.code < 0 else TrialFailed, ""
            advice = _SIGNAL_ADVICE.get(_signal_name(-error.code), "")
        if error.fault and error.fault.kind == "gpu_memory" and error.fault.certain:
            kind, what, advice = TrialOutOfMemory, "ran out of GPU memory:", self._cap_advice()
        elif error.fault and error.fault.kind == "gpu_memory":
            if cap := self._slot.share.cap:
                advice = f"Likely cause (a guess): its cap of {size(cap)} left too little GPU memory."
        elif error.fault and error.fault.kind == "host_memory":
            advice = "It was the host's memory (RAM) that ran out, not the GPU's."
        elif error.stage == "returning":
            advice = "Return numbers, arrays, models or paths: not locks, files or connections."
        advice = advice or faults.advice_on(error.summary)
        cause = f"{what} {error.summary}".lstrip()
        failure = Failure(kind, cause, advice, error.traceback, exception=error.exception, code=error.code)
        return failure._replace(raised_by_function=error.stage == "running")

    def _cap_advice(self) -> str:
        slot, (booking, cap) = self._slot, self._slot.share
        given = slot.request.memory is not None
        if cap is None or (not given and booking >= min(map(free, slot.readings))):
            taken = booking - slot.least_free
            others = f" Another process then took {size(taken)}." if taken * 20 > booking else ""
            return f"It had the GPU to itself, with {size(booking)} free.{others}" if slot.gpus else ""
        if slot.failed_below_cap(self.outcome("gpu_memory", 0)):
            return (
                f"Its cap of {size(cap)} was not the cause: the GPU itself had no room. Look for other "
                "processes on it, and for memory that no cap covers (context_overhead= books that)."
            )
        return f"Its cap was {size(cap)}, set by memory=. isolate never raises a cap that you give." * given


def crashed(end: Exited) -> Failure:
    if end.code is None:
        return Failure(TrialCrashed, f"lost its process. {end.note}".strip())
    exited = f"exited with code {end.code} before it returned a value"
    cause = f"died of {_signal_name(-end.code)}" if end.code < 0 else exited
    return Failure(
        TrialCrashed, cause, _SIGNAL_ADVICE.get(_signal_name(-end.code), ""), "", (end.stacks,), code=end.code
    )


def exit_warning(end: Exited, result_kept: bool, options: Options) -> str | None:
    """Say so if a process ended badly, where no trial's error will."""
    if end.stuck:
        return "A trial's process cannot be killed; it is stuck in the kernel. The sweep goes on without its slot."
    if result_kept and end.killed:
        return (
            f"A trial's process was still running {options.exit_timeout:g} s after the trial had "
            "ended, held by a thread, a child or an exit hook, and was killed. exit_timeout= allows longer."
        )
    if result_kept and end.code and end.code < 0:
        return (
            f"A trial's process died of {_signal_name(-end.code)} after the trial had ended. The result is "
            "kept, but files that it left open may be incomplete."
        )
    return None


def _signal_name(number: int) -> str:
    return next((member.name for member in signal.Signals if member == number), f"signal {number}")
