"""Deadlines and teardown: which processes are inspected, told to leave, or killed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from .._node.protocol import Exited, Node
from .._options import Options
from .._scheduler.clocks import Limits
from .._scheduler.scheduler import Kind
from .._wire import messages
from .attempt import Attempt, signal_name, timed_out
from .events import Failure, Hung


class Watchdog:
    def __init__(self, options: Options, node: Node, warn: Callable[[str], None]) -> None:
        self.limits = Limits(options)
        self.leaving: dict[int, float] = {}  # slots that were told to exit, each with its deadline
        self._options = options
        self._node = node
        self._warn = warn
        self._overstayed: set[int] = set()

    def tick(self, attempts: Iterable[Attempt], now: float) -> None:
        for attempt in attempts:
            slot = attempt.slot.number
            if attempt.verdict or attempt.killing or slot in self.leaving:
                continue
            if why := self.limits.overdue(attempt.clock, now):
                attempt.verdict = timed_out(why, started=attempt.clock.ready is not None)
                self._node.inspect(slot)  # it is killed once its stacks are in
            elif not attempt.suspected and (why := self.limits.suspicion(attempt.clock, now)):
                attempt.suspected = why
                self._node.inspect(slot)
        for slot, deadline in self.leaving.items():
            if now > deadline:
                self.leaving[slot] = math.inf
                self._overstayed.add(slot)
                self._node.kill(slot)

    def inspected(self, attempt: Attempt, by_rank: Sequence[str]) -> Hung | None:
        """Take the stacks that `tick` asked for. Return a warning if the trial is left running."""
        if attempt.verdict:
            attempt.stacks = attempt.joined(by_rank) or attempt.stacks
            self.kill(attempt)
        elif attempt.suspected and not attempt.killing and attempt.clock.returned is None:
            return Hung(attempt.task.trial, attempt.where, attempt.suspected, attempt.joined(by_rank))
        return None

    def retire(self, slot: int, now: float) -> None:
        self.leaving[slot] = now + self._options.exit_timeout
        if self._options.reuse or self._options.ranks:
            for rank in range(self._options.ranks or 1):
                self._node.send(slot, rank, messages.Leave())

    def end(self, attempt: Attempt, kind: Kind, failure: Failure) -> None:
        attempt.verdict = attempt.verdict or (kind, failure)
        self.kill(attempt)

    def kill(self, attempt: Attempt) -> None:
        if not attempt.killing:
            attempt.killing = True
            self._node.kill(attempt.slot.number)

    def exited(self, end: Exited) -> None:
        """Say so if the process ended badly, where no trial's error will."""
        if end.stuck:
            self._warn(
                "A trial's process cannot be killed; it is stuck in the kernel. The sweep goes on without its slot."
            )
        elif end.killed and end.slot in self._overstayed:
            self._warn(
                f"A trial's process was still running {self._options.exit_timeout:g} s after the trial had "
                "ended, held by a thread, a child or an exit hook, and was killed. exit_timeout= allows longer."
            )
        elif end.slot in self.leaving and not end.killed and end.code and end.code < 0:
            self._warn(
                f"A trial's process died of {signal_name(-end.code)} after the trial had ended. The result is "
                "kept, but files that it left open may be incomplete."
            )

    def forget(self, slot: int) -> None:
        self.leaving.pop(slot, None)
        self._overstayed.discard(slot)
