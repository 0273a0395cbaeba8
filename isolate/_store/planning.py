"""From a point to its plan: its key, its row in each store, and whether one of those has its result.

- A key is the point's fingerprint. Equal points are told apart by their repeat, counted in the order of
  planning, so plan each trial once.
- A point without a fingerprint gets a key that no other sweep has, so it always runs.
- A sweep that does not resume has its function in the key too.
- Keys and folders' names are stored. Whatever changes them makes recorded trials run again.

`choosing.py` picks among the rows that one store has under a key.
"""

from __future__ import annotations

import functools
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from isolate._notes import without_notes
from isolate._store.inputs.changes import Comparison
from isolate._store.inputs.fingerprint import Reading
from isolate._store.inputs.points import Points
from isolate._store.inputs.sweep_inputs import SweepInputs

from .choosing import Choice, Chooser, Wanted
from .names import folder_name
from .plain import ParameterPacker, Parameters
from .records import Extras
from .rows import Inputs, Occurrence


class Plan(NamedTuple):
    given: Inputs
    choices: Sequence[Choice]  # one for each store

    @property
    def source(self) -> int | None:
        """Which store's result stands; None if the trial has to run. One that is up to date comes first."""
        having = [at for at, choice in enumerate(self.choices) if choice.has_result]
        return min(having, key=lambda at: self.choices[at].is_kept, default=None)

    @property
    def decisive(self) -> Choice:
        """The choice whose changes the user is told of."""
        if self.source is not None:
            return self.choices[self.source]
        return next((choice for choice in self.choices if choice.changes), self.choices[0])


class Batch(NamedTuple):
    """What is worked out once for points that are planned together. Between two batches, it may change."""

    comparisons: list[Comparison]  # one for each store
    digests: dict[int, Any]  # of values, by their id


class Planner:
    def __init__(
        self,
        points: Points,
        inputs: SweepInputs,
        constants: Mapping[str, Any],
        packer: ParameterPacker,
        function: str,
        resumes: bool,
    ) -> None:
        self.choosers: list[Chooser] = []
        """One for each store, added as it opens."""
        self._points, self._inputs, self._constants, self._packer = points, inputs, constants, packer
        self._function, self._resumes = function, resumes
        self._repeats: Counter[str] = Counter()
        self._constants_digests: dict[int, Any] = {}

    def new_batch(self) -> Batch:
        return Batch([chooser.comparison() for chooser in self.choosers], {})

    def plan_point(self, index: int, params: Any, extras: Extras, batch: Batch) -> Plan:
        given = self._inputs.of_point(params, extras.given)
        if origin := extras.origin:
            wanted = self._wanted(
                index, Occurrence(_digest(origin.identity), 0), {}, given, str(origin.number)
            )
        else:
            key = self._key(index, params, "whole", batch.digests)
            if not self._resumes:
                key = _digest(f"{self._function} {key}")
            wanted = self._wanted(index, self._next_occurrence(key), params, given)
        return self._plan(wanted, batch)

    def plan_lone_point(self, index: int, params: Any, extras: Extras) -> Plan:
        """Only the constants' digests are kept for the next: any other value's id may be another's by then."""
        batch = self.new_batch()
        batch.digests.update(self._constants_digests)
        plan = self.plan_point(index, params, extras, batch)
        ids = map(id, self._constants.values())
        self._constants_digests = {each: batch.digests[each] for each in ids if each in batch.digests}
        return plan

    def key_of_call(self, index: int, fn: Any, params: Any) -> str:
        """For a call that brings its own function."""
        return _digest(self._key(index, fn, "names", None) + self._key(index, params, "whole", {}))

    def plan_call(self, index: int, key: str, params: Any, given: Inputs) -> Plan:
        return self._plan(self._wanted(index, self._next_occurrence(key), params, given), self.new_batch())

    def _plan(self, wanted: Wanted, batch: Batch) -> Plan:
        pairs = zip(self.choosers, batch.comparisons, strict=True)
        return Plan(wanted.given, [chooser.choose(wanted, comparison) for chooser, comparison in pairs])

    def _key(self, index: int, value: Any, reading: Reading, digests: dict[int, Any] | None) -> str:
        sweep = self.choosers[0].ledger.store.sweep
        return self._points.fingerprint(value, reading, digests) or _digest(f"{sweep.began} {index}")

    def _next_occurrence(self, key: str) -> Occurrence:
        repeat = self._repeats[key]
        self._repeats[key] += 1
        return Occurrence(key, repeat)

    def _wanted(
        self, index: int, occurrence: Occurrence, params: Any, given: Inputs, number: str = ""
    ) -> Wanted:
        """`number` is Optuna's, for the folder's name."""
        key, repeat = occurrence

        def describe() -> tuple[str, Parameters]:
            ending = f"{number}-{key[:8]}" if number else key[:8]
            if repeat:
                ending += f"-{repeat + 1}"
            return folder_name(params, ending, self._constants), self._packer.pack(params)

        under_old_key = functools.partial(self._points.under_old_key, index, params, repeat)
        return Wanted(index, occurrence, given, describe, under_old_key, without_notes(params) is not params)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
