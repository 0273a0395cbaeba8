"""`directory=` and `resume=` on the caller's side: which rows are a point's, and whether it needs to run.

With both there are two stores of one kind, the folder's first. A result in either is used, and ends up in both.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from isolate._api.options import Options, as_typed
from isolate._engine.events import Failure, Outcome, Past
from isolate._errors import TrialCancelled, warn
from isolate._results.results import Trial
from isolate._store.inputs.changes import Changes, Comparison, mixed
from isolate._store.inputs.fingerprint import Reading
from isolate._store.inputs.points import Points, point_of
from isolate._store.inputs.sweep_inputs import SweepInputs
from isolate._text import count, one_line

from .change_notices import ChangeNotices, share
from .choosing import Choice, Chooser, Wanted
from .database import Location
from .ledger import Ledger, OpenTrial
from .names import folder_name
from .plain import Parameters, plain
from .records import NO_EXTRAS, Extras, Origin, Place, Records
from .rows import Entry, Form, Inputs
from .store import Store


class Kind(NamedTuple):
    """What sort of sweep it is."""

    name: str  # its function's; empty for a Pool
    total: int | None
    resumes: bool
    every_rank: bool
    concludes: bool


class _Plan(NamedTuple):
    given: Inputs
    choices: Sequence[Choice]  # one for each store

    @property
    def source(self) -> int | None:
        """Which store's result stands."""
        having = [at for at, choice in enumerate(self.choices) if choice.has_result]
        return min(having, key=lambda at: self.choices[at].is_kept, default=None)

    @property
    def decisive(self) -> Choice:
        if self.source is not None:
            return self.choices[self.source]
        return next((choice for choice in self.choices if choice.changes), self.choices[0])


class Recorded(Records):
    def __init__(
        self,
        options: Options,
        points: Points,
        inputs: SweepInputs,
        constants: Mapping[str, Any],
        kind: Kind,
        notice: Callable[[str], None],
    ) -> None:
        super().__init__(options, inputs.backends, constants, notice)
        self._points, self._inputs, self._kind = points, inputs, kind
        self._notices = ChangeNotices(inputs.files, notice, as_typed("on_change", "keep"))
        self._choosers: list[Chooser] = []
        self._plans: dict[int, _Plan] = {}  # from `expect` or `enter`, until the trial is skipped or placed
        self._entered: dict[int, list[OpenTrial]] = {}
        self._digests: dict[int, Any] = {}  # of the constants
        self._repeats: Counter[str] = Counter()
        self._reviewed: list[Changes] = []
        self._skipped = self._announced = 0
        self._said: set[str] = set()
        self._lock = threading.RLock()  # a Pool's calls come from any thread

    def open(self, undo: contextlib.ExitStack) -> None:
        o, kind, files = self._options, self._kind, self._inputs.files
        places = [Location.of_folder(o.directory)] if o.directory else []
        places += [Location(Path(o.resume), None)] if o.resume else []
        unstarted = undo.enter_context(contextlib.ExitStack())
        for where in places:
            store = Store(where, kind.name, kind.total, self._notice)
            unstarted.callback(store.close, "interrupted")
            ledger = Ledger(store, files, kind.concludes, is_remote=bool(o.cluster))
            self._choosers.append(
                Chooser(ledger, files, kind.resumes, o.on_change == "keep", self._inputs.external)
            )
        self._start_recorder(undo, self._ledgers)
        unstarted.pop_all()  # the recorder closes them

    def review(self) -> None:
        for chooser in self._choosers if self._kind.name else ():
            self._reviewed += chooser.review(self._inputs.shared, self._inputs.modules_now)

    @property
    def _ledgers(self) -> list[Ledger]:
        return [chooser.ledger for chooser in self._choosers]

    # Deciding

    def expect(self, points: Iterable[tuple[int, Any, Extras]], total: int | None) -> None:
        comparisons, digests, plans = self._comparisons(), dict[int, Any](), []
        for ledger in self._ledgers if total else ():
            ledger.store.set_total(total or 0)
        with self._inputs.remembering():
            for index, params, extras in points:
                plans.append(plan := self._plan_point(index, params, extras, comparisons, digests))
                self._plans[index] = plan
                if len(plans) % 1000 == 0:
                    self.flush()
        self.flush()
        self._say_what_was_found()
        self._say_changes(plans, lambda number: share(number, len(plans)))
        if skipped := sum(plan.source is not None for plan in plans):
            self._announced += skipped
            self._say_skipped(share(skipped, len(plans)))

    def expect_unknown(self) -> None:
        say = self._notices.kept if self._options.on_change == "keep" else self._notices.rerun
        say(self._reviewed, f"up to {count(len(self._reviewed), 'trial')}")

    def enter(self, index: int, params: Any, extras: Extras) -> Outcome | None:
        if index not in self._plans:
            plan = self._plan_point(
                index, params, extras, self._comparisons(), digests := dict(self._digests)
            )
            self._digests = {
                each: digests[each] for each in map(id, self._constants.values()) if each in digests
            }
            self._plan_alone(index, plan)
        plan = self._plans[index]
        self._enter(index, "ranks" if self._kind.every_rank else "value", params, extras)
        if plan.source is None:
            return None
        return self._ledgers[plan.source].result(self._entered[index][plan.source].row, index)

    def enter_call(self, index: int, fn: Any, params: Any) -> None:
        if batched := type(fn).__name__ == "BatchedCalls" and len(fn.items) == 1:  # how joblib submits a call
            fn, params = fn.items[0][0], point_of(*fn.items[0][1:])
        given = self._inputs.of_call(fn, params)
        key = _digest(self._key(index, fn, "names", None) + self._key(index, params, "whole", {}))
        if isinstance(fn, functools.partial) and type(params) is dict and not params:
            params = point_of(fn.args, fn.keywords)
        with self._lock:
            wanted = self._wanted(index, self._next(key), params, given)
            self._plan_alone(index, self._plan(wanted, self._comparisons()))
            self._enter(index, "batch" if batched else "value", params, NO_EXTRAS)

    def _plan_point(
        self, index: int, params: Any, extras: Extras, comparisons: list[Comparison], digests: dict[int, Any]
    ) -> _Plan:
        given = self._inputs.of_point(params, extras.given)
        if origin := extras.origin:
            wanted = self._wanted(index, (_digest(origin.identity), 0), {}, given, str(origin.number))
        else:
            key = self._key(index, params, "whole", digests)
            key = key if self._kind.resumes else _digest(f"{self._kind.name} {key}")
            wanted = self._wanted(index, self._next(key), params, given)
        return self._plan(wanted, comparisons)

    def _plan(self, wanted: Wanted, comparisons: list[Comparison]) -> _Plan:
        pairs = zip(self._choosers, comparisons, strict=True)
        return _Plan(wanted.given, [chooser.choose(wanted, comparison) for chooser, comparison in pairs])

    def _plan_alone(self, index: int, plan: _Plan) -> None:
        self._plans[index] = plan
        if self._options.directory and plan.source is None:
            self.flush()  # before the trial makes its folder, or a kill would leave one that no row owns
        self._say_what_was_found()
        self._say_changes([plan], lambda _: f"trial {index}, and any like it,")

    def _comparisons(self) -> list[Comparison]:
        return [chooser.comparison() for chooser in self._choosers]

    def _next(self, key: str) -> Entry:
        self._repeats[key] += 1
        return key, self._repeats[key] - 1

    def _key(self, index: int, value: Any, reading: Reading, digests: dict[int, Any] | None) -> str:
        sweep = self._ledgers[0].store.sweep
        return self._points.fingerprint(value, reading, digests) or _digest(f"{sweep.began} {index}")

    def _wanted(self, index: int, entry: Entry, params: Any, given: Inputs, number: str = "") -> Wanted:
        def describe() -> tuple[str, Parameters]:
            ending = "-".join(filter(None, (number, entry[0][:8], str(entry[1] + 1) if entry[1] else "")))
            return folder_name(params, ending, self._constants), self._packer.pack(params)

        under_old_key = functools.partial(self._points.under_old_key, index, params, entry[1])
        return Wanted(index, entry, given, describe, under_old_key)

    def _enter(self, index: int, form: Form, params: Any, extras: Extras) -> None:
        plan, named = self._plans[index], self._inputs.named_by(params, extras.given)
        self._entered[index] = []
        for ledger, choice in zip(self._ledgers, plan.choices, strict=True):
            row = ledger.store.row(choice.row)
            trial = ledger.trials[index] = OpenTrial(row, form, plan.given, named, extras.output_folder)
            self._entered[index].append(trial)

    # Saying so

    def _say_changes(self, plans: Sequence[_Plan], trials: Callable[[int], str]) -> None:
        choices = [plan.decisive for plan in plans if plan.decisive.changes]
        for say, is_kept in ((self._notices.rerun, False), (self._notices.kept, True)):
            changes = [choice.changes for choice in choices if choice.is_kept == is_kept]
            say(changes, trials(len(changes)))

    def _say_what_was_found(self) -> None:
        for chooser in self._choosers:
            where = one_line(str(chooser.ledger.store.where.path))
            if chooser.adopted_results and self._is_new("adopted"):
                self._notice(
                    f"{where} has {count(chooser.adopted_results, 'result')} from before isolate knew a result's "
                    "inputs. Those are kept. Their code and values are checked from now on, but not data files."
                )
            if chooser.reread_results and self._is_new("reread"):
                self._notice("The metrics have changed, and are read again from the logs of finished trials.")
            for name in sorted(filter(self._is_new, chooser.unmatched)):
                warn(
                    f"The metric {name!r} matches no line of a trial's log, so it is missing from its value."
                )
            if chooser.passed_over and self._is_new("passed over"):
                warn(
                    f"{where}/{chooser.passed_over} is not in the record, so it is left as it is, and its trial "
                    "starts afresh in a new folder. Others may too."
                )

    def _is_new(self, subject: str) -> bool:
        is_new = subject not in self._said
        self._said.add(subject)
        return is_new

    def _say_skipped(self, trials: str) -> None:
        if self._options.directory:
            self._notice(f"Skipped {trials}, already finished in {one_line(self._options.directory)}.")

    # A trial's way

    def skipped(self, trial: Trial, outcome: Outcome) -> None:
        plan, entered = self._plans.pop(trial.index), self._entered[trial.index]
        source = plan.source or 0
        for chooser, choice, own in zip(self._choosers, plan.choices, entered, strict=True):
            if not choice.has_result:
                chooser.copy_result(
                    own.row, self._choosers[source], entered[source].row, outcome, trial.value
                )
        self._skipped += 1
        self.forget(trial.index)

    def place(self, index: int, params: Any, origin: Origin | None = None) -> Place:
        plan, entered = self._plans.pop(index), self._entered[index]
        for ledger, trial in zip(self._ledgers, entered, strict=True):
            if trial.row.state == "ok":  # its value no longer loads
                trial.row = trial.row._replace(state="waiting", was="ok")
                ledger.store.put(trial.row)
        if not self._options.directory:
            return super().place(index, params, origin)
        ledger, row, choice = self._ledgers[0], entered[0].row, plan.choices[0]
        if goes_on := ledger.has_files(row):
            changes = choice.changes if choice.is_kept else Changes()
            for trial in entered:
                trial.given = mixed(trial.given, changes.given)
                trial.seen = mixed(ledger.store.inputs(row.seen), changes.seen)
                trial.is_mixed = bool(changes)
        # With no checkpoint, it goes on only as a retry does: unfinished, and with the same code.
        is_retry = row.was != "ok" and not choice.is_kept and Path(ledger.directory(row)).is_dir()
        past = ledger.store.past(row) if goes_on or is_retry else Past()
        return Place(ledger.directory(row), past, row.params)

    def log(self, index: int) -> str | None:
        if self._logs or not self._options.directory:
            return super().log(index)
        return self._ledgers[0].log(self._entered[index][0].row)

    def is_mixed(self, index: int) -> bool:
        return self._entered[index][0].is_mixed

    def chose(self, index: int, params: Any) -> None:
        self._post(Ledger.set_params, index, self._packer.pack(params))

    def ended(self, trial: Trial, amended: Outcome | None) -> None:
        if amended:
            self._post(Ledger.end, amended)
        if trial.ok:
            value = trial.value[0] if self._entered[trial.index][0].form == "batch" else trial.value
            self._post(Ledger.show_value, trial.index, json.dumps(plain(value)))
        if not self._options.directory:
            super().ended(trial, amended)

    def refused(self, trial: Trial) -> None:
        if trial.index not in self._entered:
            self.enter(trial.index, trial.params, NO_EXTRAS)
        plan = self._plans.pop(trial.index, None)
        # Only what this call asked for was refused: a result from an earlier one stays.
        if trial.error and (plan is None or plan.source is None):
            cause = trial.error.summary.removeprefix(f"Trial {trial.index} ")
            self._post(Ledger.end, Outcome(trial.index, [], Failure(type(trial.error), cause)))
        self.forget(trial.index)
        self.flush()

    def withdrawn(self, index: int) -> None:
        self._post(Ledger.end, Outcome(index, [], Failure(TrialCancelled, "was cancelled")))
        self.forget(index)

    def forget(self, index: int) -> None:
        self._entered.pop(index, None)
        self._post(Ledger.forget, index)

    def _post(self, method: Callable[..., None], *args: Any) -> None:
        assert self.recorder
        for ledger in self._ledgers:
            self.recorder.post(functools.partial(method, ledger, *args))

    def release(self, finished: bool) -> None:
        super().release(finished)
        if self._skipped > self._announced:
            self._announced = self._skipped
            self._say_skipped(share(self._skipped, self._kind.total))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
