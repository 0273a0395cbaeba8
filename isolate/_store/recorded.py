"""`directory=` and `resume=` on the caller's side: a trial's way through the stores.

- With both there are two stores of one kind, the folder's first. A result in either is used, and ends up in both.
- A trial is planned (`planning.py`), with its whole grid or alone, and then entered in each store's ledger.
  From there it is `skipped`, `refused`, or gets its `place` and runs.
- Once the supervisor may have heard of a trial, its rows belong to the recorder's thread, and changes are posted.
- A new row is saved before its trial can make a folder, or a kill would leave a folder that no row owns.
"""

from __future__ import annotations

import contextlib
import functools
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from isolate._api.options import Options
from isolate._engine.events import Failure, Outcome, Past
from isolate._errors import TrialCancelled
from isolate._results.results import Trial
from isolate._store.inputs.changes import Changes, mixed
from isolate._store.inputs.points import Points, point_of
from isolate._store.inputs.sweep_inputs import SweepInputs

from .choosing import Chooser
from .database import Location
from .ledger import Ledger, OpenTrial
from .notices import RecordNotices
from .plain import plain
from .planning import Plan, Planner
from .records import NO_EXTRAS, Extras, Origin, Place, Records
from .rows import Form
from .store import Store

_FLUSH_EVERY = 1000  # points of a grid, whose rows wait in memory until then


class Kind(NamedTuple):
    """What sort of sweep it is."""

    name: str  # its function's; empty for a Pool
    total: int | None
    resumes: bool  # a recorded result spares a trial its run
    every_rank: bool  # a trial's value is the list of its ranks'
    concludes: bool  # a value counts only once the caller has said what it means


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
        self._inputs, self._kind = inputs, kind
        self._planner = Planner(points, inputs, constants, self._packer, kind.name, kind.resumes)
        self._notices = RecordNotices(options, inputs.files, notice)
        self._plans: dict[int, Plan] = {}  # from `expect` or `enter`, until the trial is skipped or placed
        self._entered: dict[int, list[OpenTrial]] = {}  # one for each store
        self._reviewed: list[Changes] = []
        self._skipped = 0
        self._lock = threading.RLock()  # a Pool's calls come from any thread

    def open(self, undo: contextlib.ExitStack) -> None:
        options, kind, files = self._options, self._kind, self._inputs.files
        locations = []
        if options.directory:
            locations.append(Location.of_folder(options.directory))
        if options.resume:
            locations.append(Location(Path(options.resume), folder=None))
        unstarted = undo.enter_context(contextlib.ExitStack())
        for where in locations:
            store = Store(where, kind.name, kind.total, options.ranking, self._notice)
            unstarted.callback(store.close, "interrupted")
            ledger = Ledger(store, files, kind.concludes, is_remote=bool(options.cluster))
            self._planner.choosers.append(
                Chooser(ledger, files, kind.resumes, options, self._inputs.external)
            )
        self._start_recorder(undo, self._ledgers)
        unstarted.pop_all()  # the recorder closes them

    def review(self) -> None:
        if self._kind.name:  # a Pool has no function yet to compare with
            for chooser in self._planner.choosers:
                self._reviewed += chooser.review(self._inputs.shared, self._inputs.modules_now)

    @property
    def _ledgers(self) -> list[Ledger]:
        return [chooser.ledger for chooser in self._planner.choosers]

    # Entering

    def expect(self, points: Iterable[tuple[int, Any, Extras]], total: int | None) -> None:
        batch, plans = self._planner.new_batch(), []
        if total:
            for ledger in self._ledgers:
                ledger.store.set_total(total)
        with self._inputs.remembering():
            for index, params, extras in points:
                plan = self._plans[index] = self._planner.plan_point(index, params, extras, batch)
                plans.append(plan)
                if len(plans) % _FLUSH_EVERY == 0:
                    self.flush()
        self.flush()
        self._notices.found(self._planner.choosers)
        self._notices.planned_grid(plans)

    def expected_reports(self) -> Iterator[tuple[int, bytes]]:
        for index, plan in self._plans.items():
            if plan.source is not None:
                store = self._ledgers[plan.source].store
                yield index, store.past(store.row(plan.decisive.row)).reports

    def expect_unknown(self) -> None:
        self._notices.reviewed(self._reviewed)

    def enter(self, index: int, params: Any, extras: Extras) -> Outcome | None:
        if index not in self._plans:
            self._add_lone_plan(index, self._planner.plan_lone_point(index, params, extras))
        plan = self._plans[index]
        self._enter(index, "ranks" if self._kind.every_rank else "value", params, extras)
        if plan.source is None:
            return None
        return self._ledgers[plan.source].result(self._entered[index][plan.source].row, index)

    def enter_call(self, index: int, fn: Any, params: Any) -> None:
        form: Form = "value"
        if type(fn).__name__ == "BatchedCalls" and len(fn.items) == 1:  # how joblib submits a call
            fn, args, kwargs = fn.items[0]
            form, params = "batch", point_of(args, kwargs)
        given = self._inputs.of_call(fn, params)
        key = self._planner.key_of_call(index, fn, params)
        if isinstance(fn, functools.partial) and type(params) is dict and not params:
            params = point_of(fn.args, fn.keywords)
        with self._lock:
            self._add_lone_plan(index, self._planner.plan_call(index, key, params, given))
            self._enter(index, form, params, NO_EXTRAS)

    def _add_lone_plan(self, index: int, plan: Plan) -> None:
        self._plans[index] = plan
        if self._options.directory and plan.source is None:
            self.flush()  # before the trial makes its folder
        self._notices.found(self._planner.choosers)
        self._notices.planned_alone(index, plan)

    def _enter(self, index: int, form: Form, params: Any, extras: Extras) -> None:
        plan, named = self._plans[index], self._inputs.named_by(params, extras.given)
        self._entered[index] = []
        for ledger, choice in zip(self._ledgers, plan.choices, strict=True):
            row = ledger.store.row(choice.row)
            trial = ledger.trials[index] = OpenTrial(row, form, plan.given, named, extras.output_folder)
            self._entered[index].append(trial)

    # From there on

    def skipped(self, trial: Trial, outcome: Outcome) -> None:
        plan, entered = self._plans.pop(trial.index), self._entered[trial.index]
        choosers, source = self._planner.choosers, plan.source or 0
        for chooser, choice, own in zip(choosers, plan.choices, entered, strict=True):
            if not choice.has_result:
                chooser.copy_result(own.row, choosers[source], entered[source].row, outcome, trial.value)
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
        self._notices.skipped_in_all(self._skipped, self._kind.total)
