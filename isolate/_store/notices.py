"""The lines that tell what a sweep does with its recorded trials. Most are notices, which no filter hides."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from isolate._api.options import Options, as_typed
from isolate._errors import warn
from isolate._store.inputs import given
from isolate._store.inputs.changes import Changes
from isolate._store.inputs.files import Files
from isolate._text import Once, count, one_line, shorten

from .choosing import Chooser
from .planning import Plan

_MOST_NAMES = 8


class RecordNotices:
    """Names each change, and each finding, once."""

    def __init__(self, options: Options, files: Files, notice: Callable[[str], None]) -> None:
        self._options, self._files, self._notice = options, files, notice
        self._keep = as_typed("on_change", "keep")
        self._changes, self._findings = Once(), Once()
        self._skips_announced = 0

    def planned_grid(self, plans: Sequence[Plan]) -> None:
        self._changes_in(plans, lambda number: _share(number, len(plans)))
        if skipped := sum(plan.source is not None for plan in plans):
            self._skips_announced += skipped
            self._skipped(_share(skipped, len(plans)))

    def planned_alone(self, index: int, plan: Plan) -> None:
        self._changes_in([plan], lambda _: f"trial {index}, and any like it,")

    def reviewed(self, changes: Sequence[Changes]) -> None:
        """For a grid that cannot be read ahead, and so may leave out some of the recorded trials."""
        say = self._kept if self._options.on_change == "keep" else self._rerun
        say(changes, f"up to {count(len(changes), 'trial')}")

    def skipped_in_all(self, skipped: int, total: int | None) -> None:
        if skipped > self._skips_announced:
            self._skips_announced = skipped
            self._skipped(_share(skipped, total))

    def found(self, choosers: Sequence[Chooser]) -> None:
        """Tell what they have come across so far."""
        is_new = self._findings.is_new
        for chooser in choosers:
            where = one_line(str(chooser.ledger.store.where.path))
            if chooser.adopted_results and is_new("adopted"):
                self._notice(
                    f"{where} has {count(chooser.adopted_results, 'result')} from before isolate knew a result's "
                    "inputs. Those are kept. Their code and values are checked from now on, but not data files."
                )
            if chooser.reread_results and is_new("reread"):
                self._notice("The metrics have changed, and are read again from the logs of finished trials.")
            for name in sorted(filter(is_new, chooser.unmatched)):
                warn(
                    f"The metric {name!r} matches no line of a trial's log, so it is missing from its value."
                )
            if chooser.passed_over and is_new("passed over"):
                warn(
                    f"{where}/{chooser.passed_over} is not in the record, so it is left as it is, and its trial "
                    "starts afresh in a new folder. Others may too."
                )

    def _skipped(self, trials: str) -> None:
        if self._options.directory:
            self._notice(f"Skipped {trials}, already finished in {one_line(self._options.directory)}.")

    def _changes_in(self, plans: Sequence[Plan], name_trials: Callable[[int], str]) -> None:
        choices = [plan.decisive for plan in plans if plan.decisive.changes]
        rerun = [choice.changes for choice in choices if not choice.is_kept]
        kept = [choice.changes for choice in choices if choice.is_kept]
        self._rerun(rerun, name_trials(len(rerun)))
        self._kept(kept, name_trials(len(kept)))

    def _rerun(self, changes: Sequence[Changes], trials: str) -> None:
        if what := self._news(changes):
            verb = "runs again, in a new folder" if len(changes) == 1 else "run again, in new folders"
            self._notice(
                f"{what}, so {trials} {verb}. Nothing is deleted: {self._keep} keeps what was recorded."
            )

    def _kept(self, changes: Sequence[Changes], trials: str) -> None:
        if what := self._news(changes):
            self._notice(
                f"{what}. As {self._keep} asks, what was recorded of {trials} is used, and marked outdated."
            )

    def _news(self, changes: Sequence[Changes]) -> str:
        """Say what has changed, unless all of it has been named before."""
        distinct = dict.fromkeys(changes)
        names = [self._files.shown(key) for each in distinct for key in each.seen]
        names = [given.shown(label) for each in distinct for label in each.given] + names
        names = [shorten(one_line(name), 200) for name in dict.fromkeys(names)]
        new_names = [name for name in names if self._changes.is_new(name)]
        if not new_names:
            return ""
        if len(names) > _MOST_NAMES:
            names[_MOST_NAMES - 1 :] = [count(len(names) - _MOST_NAMES + 1, "other input")]
        if len(names) == 1:
            return f"{names[0]} has changed"
        return f"{', '.join(names[:-1])} and {names[-1]} have changed"


def _share(number: int, total: int | None) -> str:
    return f"{number} of {count(total, 'trial')}" if total else count(number, "trial")
