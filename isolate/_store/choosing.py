"""Which row of a store is a point's in this call. Each change of code or inputs may have left one.

1. The latest with a result whose inputs are unchanged; so undoing an edit brings its results back.
2. With on_change="keep", the latest with any result.
3. The latest unfinished one whose inputs are unchanged, or with "keep" any. The trial goes on in its folder.
4. A new one, with a new folder.

A sweep that runs every call again, as a Pool does, leaves out the first two. A pruned trial has a result only
for a sweep that prunes by the same goal; for any other it is unfinished.
"""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from isolate._api.options import Options
from isolate._engine.events import Outcome
from isolate._external import External
from isolate._results.reports import numbered
from isolate._store.inputs.changes import FOR_GOOD, Changes, Comparison
from isolate._store.inputs.files import OTHER, Files
from isolate._store.inputs.given import METRICS
from isolate._store.migrations.resume_file import PREFIX, OldRows

from . import rows
from .ledger import Ledger
from .plain import NOTE, Parameters, plain
from .rows import Inputs, Occurrence, TrialRow


class Wanted(NamedTuple):
    position: int
    occurrence: Occurrence
    given: Inputs
    describe: Callable[[], tuple[str, Parameters]]  # its folder's name and its parameters, if it is new
    under_old_key: Callable[[OldRows], TrialRow | None]
    has_notes: bool


class Choice(NamedTuple):
    row: int  # its id
    has_result: bool
    changes: Changes  # since that row was made; if the row is new, since the one that it replaces
    is_kept: bool = False  # in spite of those


class Chooser:
    def __init__(
        self, ledger: Ledger, files: Files, resumes: bool, options: Options, external: External | None
    ) -> None:
        self._external = external
        self.ledger, self._store = ledger, ledger.store
        self._files, self._resumes = files, resumes
        self._keeps, self._prunes = options.on_change == "keep", bool(options.prune)
        self._old_rows = OldRows(self._store.rows("point > ? AND point < ?", PREFIX, f"{PREFIX}~"))
        self._adopted: set[int] = set()
        self.adopted_results = self.reread_results = 0
        self.unmatched: set[str] = set()  # metrics that a log which was read again does not have
        self.passed_over: str | None = None  # a folder that had a new trial's name, and is not in the store

    def comparison(self) -> Comparison:
        return Comparison(self._store, self._files)

    def review(self, given: Inputs, seen_so_far: Callable[[], Inputs]) -> list[Changes]:
        """Mark every result as outdated or not, in this call's grid or outside it.

        Returns the changes of each trial whose latest result has some. Rows from before inputs were known are
        given the present ones, with `seen_so_far` for their files.
        """
        for row in self._store.rows("given IS NULL"):
            self._store.put(self._adopt(row, given, seen_so_far))
        comparison, latest = self.comparison(), {}
        for row in sorted(self._store.rows("state='ok'"), key=rows.age):
            changes = latest[row.point, row.repeat] = comparison.changes(row, given)
            # Its point may bring code of its own, which only the point can tell.
            is_sure = changes or self._store.inputs(row.given).keys() <= given.keys()
            if is_sure and row.outdated != bool(changes):
                self._store.put(row._replace(outdated=bool(changes)))
        return [changes for changes in latest.values() if changes]

    def _adopt(self, row: TrialRow, given: Inputs, seen_so_far: Callable[[], Inputs]) -> TrialRow:
        self._adopted.add(row.id)
        self.adopted_results += row.state == "ok"
        if row.outdated:  # a result stays as it was; a checkpoint is of other code
            given = given | ({FOR_GOOD: OTHER} if row.state == "ok" else {"the function": OTHER})
        return row._replace(given=self._store.put_inputs(given), seen=self._store.put_inputs(seen_so_far()))

    def choose(self, wanted: Wanted, comparison: Comparison) -> Choice:
        versions = [self._completed(row, wanted) for row in self._store.versions(wanted.occurrence)]
        if not versions and self._old_rows and (old := wanted.under_old_key(self._old_rows)):
            versions = [self._completed(self._with_point(self._store.row(old.id), wanted), wanted)]
        compared = [self._compared(row, wanted, comparison) for row in versions]
        # A later version may have written over what an earlier one made outside its folder.
        compared[1:] = [(row, changes or comparison.overwritten(row)) for row, changes in compared[1:]]
        for row, changes in compared:
            outdated = bool(changes) or FOR_GOOD in self._store.inputs(row.given)
            if row.outdated != outdated:
                self._store.put(row._replace(outdated=outdated))
        usable = [(row, changes) for row, changes in compared if self._keeps or not changes]
        if not usable:
            # A Pool's call runs anyway, so a change matters only if it loses a checkpoint by it.
            lost = [changes for row, changes in compared[:1] if self._resumes or self.ledger.has_files(row)]
            version = max((row.version for row in versions), default=-1) + 1
            return Choice(self._new_row(wanted, version).id, False, lost[0] if lost else Changes())
        row, changes = min(usable, key=lambda each: (not self._is_result(each[0]), bool(each[1])))
        row = self._store.row(row.id)._replace(sweep=self._store.sweep.number, position=wanted.position)
        if wanted.has_notes or json.dumps(NOTE) in row.exact:  # they may have been edited, or removed
            row = self._with_point(row, wanted)
        if row.state != "waiting" and not self._is_result(row):
            row = row._replace(state="waiting", was=row.state)
        self._store.put(row)
        return Choice(row.id, self._is_result(row), changes, is_kept=bool(changes))

    def _is_result(self, row: TrialRow) -> bool:
        if row.pruned and not (self._prunes and rows.pruned_for(row) == self._store.sweep.goal):
            return False
        return self._resumes and row.state == "ok"

    def _completed(self, row: TrialRow, wanted: Wanted) -> TrialRow:
        """Give a row that this call adopts what only its point can tell."""
        if row.given is None:  # a Pool's, whose function is known only now
            row = self._adopt(row._replace(outdated=False), wanted.given, dict)
        if row.id in self._adopted:
            row = row._replace(given=self._store.put_inputs(wanted.given | self._store.inputs(row.given)))
            self._store.put(row)
        return row

    def _with_point(self, row: TrialRow, wanted: Wanted) -> TrialRow:
        _, params = wanted.describe()
        row = row._replace(
            point=wanted.occurrence.point,
            repeat=wanted.occurrence.repeat,
            params=params.shown,
            exact=params.exact,
        )
        self._store.put(row, params.pickles)
        return row

    def _compared(self, row: TrialRow, wanted: Wanted, comparison: Comparison) -> tuple[TrialRow, Changes]:
        """Other metrics change nothing that a command does, so its output is read again."""
        changes = comparison.changes(row, wanted.given)
        others = changes._replace(given=tuple(name for name in changes.given if name != METRICS))
        if others == changes or not self._is_result(row):
            return row, others
        recorded = self._store.inputs(row.given)
        if self._external and row.folder and (self._keeps or not others):
            old = self._store.outcome(row, wanted.position)
            if new := self._external.reread(
                old, self.ledger.log(row), recorded[METRICS], wanted.given[METRICS]
            ):
                self.reread_results += 1
                self.unmatched.update(json.loads(wanted.given[METRICS]).keys() - (new.metrics or {}).keys())
                given = recorded | {METRICS: wanted.given[METRICS]}
                return self._put_result(row, new, pickle.loads(new.values[0]), given), others
        return row, changes

    def _new_row(self, wanted: Wanted, version: int) -> TrialRow:
        name, params = wanted.describe()
        name += f"-v{version + 1}" if version else ""
        number, folder = self._store.claim(name)
        if folder and folder != name and not self._store.has_folder(name):
            self.passed_over = name
        place = self._store.sweep.number, wanted.position
        row = TrialRow(number, *wanted.occurrence, version, folder, params.shown, params.exact, *place)
        self._store.put(row := row._replace(given=self._store.put_inputs(wanted.given)), params.pickles)
        return row

    def copy_result(
        self, row: TrialRow, source: Chooser, theirs: TrialRow, outcome: Outcome, value: Any
    ) -> None:
        """Take over a result from the sweep's other store."""
        inputs = source.ledger.store.inputs
        row = row._replace(seen=self._store.put_inputs(inputs(theirs.seen)), outdated=theirs.outdated)
        self._put_result(
            row._replace(output_folder=theirs.output_folder), outcome, value, inputs(theirs.given)
        )

    def _put_result(self, row: TrialRow, outcome: Outcome, value: Any, given: Inputs) -> TrialRow:
        row = rows.ended(row, outcome, "value", self._store.sweep)
        row = row._replace(value=json.dumps(plain(value)), given=self._store.put_inputs(given))
        self._store.put(row, pickles=rows.pickles_of(outcome), reports=numbered(outcome.reports))
        return row
