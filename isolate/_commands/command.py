"""`command`: a program as a function that any entry point can run."""

from __future__ import annotations

import itertools
import json
import os
import re
import shlex
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from isolate._external import External, Plan
from isolate._gpu.variables import VISIBLE
from isolate._notes import without_notes
from isolate._public import public
from isolate._system import conventions

from . import locating, placeholders
from . import metrics as metric_patterns
from .scripts import Head

if TYPE_CHECKING:
    from isolate._api.options import Options
    from isolate._backend import Backend
    from isolate._engine.events import Outcome

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=", re.ASCII)
# What each command's points have run. It is kept outside, since resuming compares a command's attributes.
_heads: weakref.WeakKeyDictionary[Command, dict[Head, None]] = weakref.WeakKeyDictionary()


def command(
    template: str | os.PathLike[str] | Sequence[object],
    metrics: Mapping[str, str | re.Pattern[str]] | None = None,
) -> Command:
    """Make a function that runs a program, with its keywords in the places of `{name}`.

    `template` is a list of arguments, or a string that is split as a shell would split it. No shell sees
    the values. `{*name}` is any number of arguments: a list's items, a text's words, or none for None.
    `{directory}`, `{index}` and `{seed}` are the trial's, unless a keyword has that name.

    The function returns a dict: the last match of each of `metrics` in the program's output, and what a
    Python script passed to `report`. An exit status other than 0 is a `TrialError` with `exit_code`.
    """
    return Command.of(template, metrics)


@public
@dataclass(frozen=True, eq=False, repr=False)
class Command(External):
    """What `command` returns."""

    words: tuple[str, ...]
    metrics: dict[str, re.Pattern[str]]

    @classmethod
    def of(cls, given: Any, metrics: Any) -> Command:
        made = cls(placeholders.split(given), metric_patterns.checked({} if metrics is None else metrics))
        check_assignments(made.words)
        return made

    def __call__(self, /, *refused: NoReturn, **params: Any) -> dict[str, Any]:
        from .running import CommandRun, of_the_trial  # a sweep's caller needs none of it

        if refused:
            raise TypeError(
                "a command takes its values as keywords. With Optuna, write "
                "`lambda trial: train(lr=trial.suggest_float(...))[metric]`."
            )
        self._check_names(params)
        return CommandRun(*self.arguments(params, of_the_trial), self.metrics).value()

    @property
    def __name__(self) -> str:
        """What messages and the sweep's record call it."""
        words = self.words[count_assignments(self.words) :]
        return os.path.basename(locating.head_of({}, words).words[-1]) if words else "commands"

    def __repr__(self) -> str:
        return f"isolate.command({shlex.join(self.words)!r})"

    def arguments(
        self, params: Mapping[str, Any], of_the_trial: Callable[[str], str]
    ) -> tuple[dict[str, str], list[str]]:
        """Return the variables that are assigned in front of the program, and the rest."""
        filled = [placeholders.fill(word, params, of_the_trial) for word in self.words]
        at = locating.shell_line_at(self.words)
        if at and self.words[at][1:-1] not in params:  # or the value is the whole line
            filled[at] = placeholders.fill_for_shell(self.words[at], params, of_the_trial)
        arguments = []
        for word, text in zip(self.words, filled, strict=True):
            spread = placeholders.spread(word, params)
            arguments += [text] if spread is None else spread
        variables, words = split_assignments(arguments, count_assignments(self.words))
        if not words:
            raise ValueError("with these values the command is empty")
        conventions.check_arguments(words)
        return variables, words

    def head(self, params: Mapping[str, Any]) -> Head | None:
        """Return what these values would run, unless that depends on more."""
        head = locating.head_of(*self.arguments(params, lambda name: f"{{{name}}}"))
        written = placeholders.in_braces([*head.words, *dict(head.variables).values()])
        return None if set(written) & set(placeholders.in_braces(self.words)) else head

    def first_program(self, params: Mapping[str, Any]) -> Head | None:
        """Return the head, or what it starts if that is a shell of ours."""
        return self.head(params)

    def heads(self) -> list[Head]:
        """Return what it runs, as far as the points that were checked show."""
        return list(_heads.get(self) or filter(None, [self.head({}) if self.words else None]))

    def check(self, params: Mapping[str, Any]) -> None:
        self._check_names(params)
        if head := self.first_program(params):
            _heads.setdefault(self, {})[head] = None

    def forget_points(self) -> None:
        _heads.pop(self, None)

    def as_input(self) -> tuple[Any, str]:
        patterns = {name: [pattern.pattern, pattern.flags] for name, pattern in self.metrics.items()}
        return (type(self).__name__, self.words), json.dumps(patterns)

    def reread(self, outcome: Outcome, log: str, old: str, new: str) -> Outcome | None:
        from .rereading import reread  # no worker needs it

        return reread(outcome, log, old, new)

    def new_plan(self, options: Options, frameworks: Sequence[Backend]) -> Plan:
        from .plan import CommandPlan  # no worker needs it

        return CommandPlan(options, frameworks)

    def _check_names(self, params: Mapping[str, Any]) -> None:
        placeholders.check(self.words, without_notes(params))


def count_assignments(words: Sequence[str]) -> int:
    return len(list(itertools.takewhile(_ASSIGNMENT.match, words)))


def split_assignments(words: list[str], count: int) -> tuple[dict[str, str], list[str]]:
    return {name: text for name, _, text in (word.partition("=") for word in words[:count])}, words[count:]


def check_assignments(words: Sequence[str]) -> None:
    if count_assignments(words) == len(words):
        raise ValueError("the command assigns a variable, but names no program")
    if any(word.startswith(f"{VISIBLE}=") for word in words):
        raise ValueError(
            f"the command sets {VISIBLE}, which pins each trial: remove that, and choose GPUs "
            "with devices= or --devices"
        )
