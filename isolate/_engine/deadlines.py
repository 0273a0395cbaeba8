"""When an attempt has run out of time, and when it looks hung. Time arrives as an argument."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from isolate._api.options import Options
from isolate._text import duration

IDLE_AFTER = 60.0
_IDLE_CPU = 0.02  # of one core; heartbeat and polling threads stay below it
_SLOW_FACTOR = 10
_PATIENT_WAIT = 0.5  # a longer wait for the caller's answer is not the trial's own time
_FIRST_START = 60.0


class Moment(NamedTuple):
    watched: float  # for deadlines: a `Stopwatch` reading
    wall: float  # for the record


@dataclass(slots=True)
class LifeSigns:
    """An attempt's signs of life, in watched time."""

    since: float  # when it began to load, and later when it began to run
    heard: float  # output, a report or a question
    timeout: float | None = None  # its `trial_timeout`
    asked: float | None = None  # it waits for an answer, or for another trial
    credit: float = 0.0
    busy: float = 0.0  # last seen using the CPU
    cpu: tuple[float, float] | None = None  # the last sample, and when it was taken
    importing: set[int] = field(
        default_factory=set
    )  # ranks that load values, for which no earlier start is a measure

    def answered(self, now: float) -> None:
        if self.asked is not None and now - self.asked > _PATIENT_WAIT:
            self.credit += now - self.asked
        self.asked, self.heard = None, now

    def sampled(self, cpu: float, now: float) -> None:
        if self.cpu is None or abs(cpu - self.cpu[0]) > _IDLE_CPU * (now - self.cpu[1]):
            self.busy = now
        self.cpu = cpu, now


class Deadlines:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.slowest_start: float | None = None
        self.longest_trial: float | None = None  # it can be 0: a start and an end may be heard together

    def started(self, seconds: float) -> None:
        self.slowest_start = max(self.slowest_start or 0.0, seconds)

    def finished(self, seconds: float) -> None:
        self.longest_trial = max(self.longest_trial or 0.0, seconds)

    def overdue(self, signs: LifeSigns, now: float, loading: bool) -> str | None:
        """Return which limit the attempt has passed, in words."""
        o, timeout = self._options, signs.timeout
        if (shortest := min(filter(None, (timeout, o.stall_timeout)), default=None)) is None:
            return None
        if loading:
            # Start-up is not the trial's time, but a timeout must still end a hung import or initializer.
            allowed = _FIRST_START if self.slowest_start is None else 5 + 5 * self.slowest_start
            if signs.importing:
                allowed = max(allowed, _FIRST_START)
            if signs.asked is None and now - signs.since - signs.credit > max(allowed, shortest):
                return f"was still loading or in its initializer after {duration(now - signs.since)}"
        elif signs.asked is None or now - signs.asked <= _PATIENT_WAIT:
            if timeout and now - signs.since - signs.credit > timeout:
                return f"ran past trial_timeout={timeout:g} s"
            if o.stall_timeout and signs.asked is None and now - signs.heard > o.stall_timeout:
                return f"showed no progress for stall_timeout={o.stall_timeout:g} s"
        return None

    def suspicion(self, signs: LifeSigns, now: float) -> str | None:
        """Return why the attempt looks hung, in words."""
        if signs.asked is not None:
            return None
        silent = now - signs.heard
        if signs.cpu and (idle := min(silent, signs.cpu[1] - signs.busy)) >= IDLE_AFTER:
            return f"has been idle for {duration(idle)}"
        if self.longest_trial is not None and silent > max(IDLE_AFTER, _SLOW_FACTOR * self.longest_trial):
            took = duration(self.longest_trial)
            return f"has shown no progress for {duration(silent)}, while finished trials took at most {took}"
        return None
