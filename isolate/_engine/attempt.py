"""An attempt's life as a state machine: events in, instructions out. There is no I/O here and no clock.

An attempt gives `Ended` once and `Released` once, unless it is requeued or its process goes on to
the next trial. A value counts only once its processes have exited, by themselves or after
`exit_timeout`, or with `reuse` are idle: until then its files may be unfinished. It never counts after a
SIGTERM, whoever sent that.
"""

from __future__ import annotations

import math
import signal
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from isolate._api.options import Options
from isolate._engine.scheduler.slots import AttemptOutcome, Kind, Start
from isolate._errors import TrialCrashed, TrialFailed, TrialTimeout
from isolate._results.results import AttemptRecord
from isolate._workers import protocol as node
from isolate._workers.wire import messages
from isolate._workers.wire.sightings import Saw

from .deadlines import Deadlines, LifeSigns, Moment
from .events import Asked, Failure, Hung, Observed, Reported, Shown
from .evidence import Evidence, crashed, exit_warning


class State(Enum):
    FORKING = auto()  # it has no process yet; the template may be importing
    LOADING = auto()  # until every rank is past the initializer, and while it loads the trial's own values
    RUNNING = auto()
    INSPECTING = auto()  # out of time; it is killed once its stacks are in
    KILLING = auto()
    TERMINATED = auto()  # gone after another's SIGTERM; no failure yet, as the caller's may be on its way
    EXITING = auto()  # every rank has returned or raised
    IDLE = auto()  # ended; its process waits for another trial
    RETIRING = auto()  # ended; its process was told to exit
    GONE = auto()


STARTING = (State.FORKING, State.LOADING)
ENDED = (State.IDLE, State.RETIRING, State.GONE)
_WORKING = (State.LOADING, State.RUNNING)
_LEAVING = (State.EXITING, State.RETIRING)

_SPREAD = 1.0  # for a SIGTERM that a trial has had to reach the caller too
_TOLD_TO_STOP = Failure(
    TrialCrashed, "was stopped by SIGTERM", "isolate did not send it.", code=-signal.SIGTERM
)

Cue = Enum("Cue", "TICK ANSWERED RETIRE")
Do = Enum("Do", "INSPECT KILL DISMISS COUNT_READY REQUEUE")


class Interrupt(NamedTuple):
    kind: Kind
    failure: Failure
    last: bool = False  # nothing more will be heard of its processes


class Holding(NamedTuple):
    used: int


class TakingTurns(NamedTuple):
    """A notice that the trial waits for another's file."""

    text: str


class Ended(NamedTuple):
    outcome: AttemptOutcome
    record: AttemptRecord
    values: list[bytes]
    failure: Failure | None


class Released(NamedTuple):
    stuck: bool


Instruction = (
    Do | Holding | TakingTurns | Ended | Released | Asked | Hung | Observed | Reported | Shown | node.Notice
)


class Attempt:
    def __init__(
        self, start: Start, options: Options, deadlines: Deadlines, now: Moment, timeout: float | None
    ) -> None:
        self.trial, self.slot, self.number = start.trial, start.slot, start.attempt
        self.failures = start.failures
        self.state = State.FORKING if start.new else State.RUNNING
        self.began = now.wall
        self.was_told_to_stop = False  # by someone else
        self.evidence = Evidence(options, start.slot, ready=not start.new)
        self._options, self._deadlines = options, deadlines
        self._signs = LifeSigns(since=now.watched, heard=now.watched, timeout=timeout)
        self._cause: tuple[Kind, Failure] | None = None  # why we are ending it
        self._suspicion: str | None = None  # why it looks hung
        self._returned_at: float | None = None
        self._exit_deadline = math.inf

    def handle(self, event: node.Event | Cue | Interrupt, now: Moment) -> list[Instruction]:
        return [] if self.state is State.GONE else list(self._handle(event, now))

    def _handle(self, event: node.Event | Cue | Interrupt, now: Moment) -> Iterator[Instruction]:
        state, signs, evidence = self.state, self._signs, self.evidence
        match event:
            case node.Exited():
                yield from self._exited(event, now)
            case Interrupt(kind, failure, last):
                yield from self._interrupt(kind, failure, kill=not last)
                yield from self._finish(now) if last or state is State.TERMINATED else ()
            case Cue.TICK if state is State.TERMINATED and now.watched > self._exit_deadline:
                yield from self._finish(now)
            case node.Said(_, _, messages.Stopping()):
                self.was_told_to_stop = True
                yield from self._interrupt("failed", _TOLD_TO_STOP)
                yield from [self._dismiss(State.RETIRING, now)] if state is State.IDLE else ()
            case Cue.RETIRE if state is State.IDLE:
                yield self._dismiss(State.RETIRING, now)
            case Cue.TICK if state in _LEAVING and now.watched > self._exit_deadline:
                self._exit_deadline = math.inf
                yield Do.KILL
            case node.Said(_, _, node.Garbled()) if state is State.IDLE:  # it can take no further trial
                yield Do.KILL
            case _ if state in ENDED:
                pass
            case node.Refused():
                self.state = State.GONE
                yield Do.REQUEUE
            case node.Forked() if state in STARTING:
                self.state, signs.since, signs.heard = State.LOADING, now.watched, now.watched
            case node.Said(_, _, Saw(sightings)):  # which is no sign of progress
                yield Observed(self.trial, sightings)
            case node.Said(_, rank, message):
                signs.heard = now.watched
                yield from self._hear(rank, message, now)
            case node.Output():
                signs.heard = now.watched
                evidence.printed(event)
            case node.Sample(_, cpu, gpu):
                if cpu is not None:
                    signs.sampled(cpu, now.watched)
                if gpu and evidence.holds_steady(gpu):
                    yield Holding(gpu)
            case node.Overdraft(_, held, is_booked=False) if state in _WORKING:
                yield from self._interrupt("gpu_memory", evidence.past_booking(held))
            case node.Misplaced(_, cause, advice) if state in _WORKING:
                yield from self._interrupt("failed", Failure(TrialFailed, cause, advice))
            case node.Squeezed():
                evidence.squeezed = event
            case Cue.ANSWERED:
                signs.answered(now.watched)
            case Cue.TICK if state in _WORKING:
                if why := self._deadlines.overdue(signs, now.watched, loading=state is State.LOADING):
                    self._cause = "failed" if evidence.ready else "start_failed", Failure(TrialTimeout, why)
                    self.state = State.INSPECTING
                    yield Do.INSPECT
                elif not self._suspicion and (why := self._deadlines.suspicion(signs, now.watched)):
                    self._suspicion = why
                    yield Do.INSPECT
            case node.Stacks(_, stacks) if self._cause:
                evidence.stacks = stacks if any(stacks) else evidence.stacks
                yield from self._kill()
            case node.Stacks(_, stacks) if self._suspicion and state in _WORKING:
                yield Hung(self.trial, evidence.where, self._suspicion, stacks)

    def _hear(self, rank: int, message: object, now: Moment) -> Iterator[Instruction]:
        evidence = self.evidence
        match message:
            case messages.Ready():
                evidence.unready.discard(rank)
                self._signs.importing.discard(rank)
                if evidence.ready and not self._signs.importing and self.state is State.LOADING:
                    self._deadlines.started(now.watched - self._signs.since)
                    self.state, self._signs.since, self.began = State.RUNNING, now.watched, now.wall
                    self._signs.credit = 0.0
                    yield Do.COUNT_READY
            case messages.Loading():
                self._signs.importing.add(rank)
                if self.state is State.RUNNING:
                    self.state = State.LOADING
            case messages.Report(dict(metrics)):
                if rank == 0:
                    evidence.metrics = evidence.metrics | metrics  # a copy: the display reads the old one
                    yield Reported(self.trial, self.number, now.wall, metrics)
            case messages.Shown(dict(bundle)):
                yield Shown(self.trial, rank, bundle)
            case messages.Question(data, topic):
                if rank == 0:
                    self._signs.asked = now.watched
                yield Asked(self.trial, self.number, self.slot.number, rank, data, topic)
            case messages.Warn(str(text)):
                yield node.Notice(text, warning=True)
            case messages.Paused(is_waiting, notice):
                if is_waiting:
                    self._signs.asked = now.watched
                else:
                    self._signs.answered(now.watched)
                yield from [TakingTurns(notice)] if notice else ()
            case messages.StartAgain():
                failure = Failure(TrialCrashed, "kept picking the names of other trials' files")
                yield from self._interrupt("stale", failure)
            case messages.Stale(package):
                failure = Failure(TrialCrashed, f"could not get a fresh start of {package or 'CUDA'}")
                yield from self._interrupt("stale", failure)
            case messages.Returned(value, error) if (value is None) != (error is None):
                if not self._cause:  # or else our own signals may have cut it short
                    yield from self._returned(rank, message, now)
            case _:
                what = message.why if isinstance(message, node.Garbled) else type(message).__name__
                failure = Failure(TrialCrashed, f"sent a message that could not be read ({what})")
                yield from self._interrupt("failed", failure)

    def _returned(self, rank: int, returned: messages.Returned, now: Moment) -> Iterator[Instruction]:
        self.evidence.returned.setdefault(rank, returned)
        if returned.was_refused_memory and not returned.error:
            if warning := self.evidence.refusal_warning(self.trial):
                yield node.Notice(warning, warning=True)
        if len(self.evidence.returned) < self.evidence.ranks:
            yield from self._kill() if returned.error or returned.pruned else ()
        elif self.state in _WORKING:
            self._returned_at = now.wall
            if self._options.reuse and not (returned.error or returned.is_last):
                self.state = State.IDLE
                yield self._ended(now)
                self.evidence.returned[rank] = returned._replace(value=None)  # it may idle for long
            else:
                yield self._dismiss(State.EXITING, now)

    def _exited(self, end: node.Exited, now: Moment) -> Iterator[Instruction]:
        evidence = self.evidence
        returned, others = end.rank in evidence.returned, len(evidence.exits) + 1 < evidence.ranks
        if end.blameless or end.at_limit:
            yield from self._interrupt("limit" if end.at_limit else "blameless", crashed(end), kill=others)
        result_kept = returned and self.state in (*_WORKING, *_LEAVING) and not end.blameless
        if warning := exit_warning(end, result_kept, self._options):
            yield node.Notice(warning, warning=True)
        evidence.exits[end.rank] = end
        if not others and self._cause == ("failed", _TOLD_TO_STOP):
            self.state, self._exit_deadline = State.TERMINATED, now.watched + _SPREAD
        elif not others:
            yield from self._finish(now)
        elif not returned:
            yield from self._kill()

    def _interrupt(self, kind: Kind, failure: Failure, kill: bool = True) -> Iterator[Instruction]:
        if self.state in ENDED:
            return
        # The first cause stands. A cancellation only sees to it that the trial does not run again.
        first = self._cause or (self.evidence.cause() if self.evidence.failed else (kind, failure))
        if kind == "cancelled":
            is_faultless = first[0] in ("stale", "limit", "blameless") or first[1] is _TOLD_TO_STOP
            first = kind, failure if is_faultless else first[1]
        self._cause = first
        yield from self._kill() if kill else ()

    def _kill(self) -> Iterator[Instruction]:
        if self.state not in (State.KILLING, State.TERMINATED):
            self.state = State.KILLING
            yield Do.KILL

    def _dismiss(self, state: State, now: Moment) -> Do:
        self.state, self._exit_deadline = state, now.watched + self._options.exit_timeout
        return Do.DISMISS

    def _finish(self, now: Moment) -> Iterator[Instruction]:
        if self.state not in ENDED:
            yield self._ended(now)
        self.state = State.GONE
        yield Released(any(end.stuck for end in self.evidence.exits.values()))

    def _ended(self, now: Moment) -> Ended:
        evidence, slot = self.evidence, self.slot
        seconds = max(0.0, (self._returned_at or now.wall) - self.began) if evidence.ready else 0.0
        if values := [] if self._cause else evidence.values():
            outcome, failure = evidence.outcome("ok", seconds), None
            self._deadlines.finished(seconds)
        else:
            kind, failure = self._cause or evidence.cause()
            outcome, failure = evidence.outcome(kind, seconds), evidence.complete(kind, failure)
        indices, name = tuple(gpu.index for gpu in slot.readings), failure.kind.__name__ if failure else "ok"
        record = AttemptRecord(self.began, seconds, slot.node, slot.gpus, indices, name)
        return Ended(outcome, record, values, failure)
