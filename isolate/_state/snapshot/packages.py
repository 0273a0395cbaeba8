"""The entries for what the program has set in modules that are not its own, where no backend carries it.

- What it assigns there, as in `Image.MAX_IMAGE_PIXELS = None`, is carried.
- After a call into a package that has no backend, the variables that the call may have touched are compared with
  a clean import's. Those that differ are carried as if they had been assigned.
- A call that sounds like set-up, and of which nothing is carried, gets a warning.
"""

from __future__ import annotations

import fnmatch
import sys
import warnings
from collections.abc import Collection, Sequence
from types import FunctionType

from isolate._backend import Backend
from isolate._state.remarks import IN_INITIALIZER, Remark
from isolate._state.text import code
from isolate._state.values import FILLABLE
from isolate._system import origins
from isolate._workers.wire.messages import Path

from . import package_variables, reference
from .entries import Assignment, SnapshotEntry
from .entry_writer import EntryWriter
from .places import ModuleVariable
from .reach import Reach
from .set_up import PackageCall, SetUp


class Packages:
    """`called` holds the user's functions that a trial may call. `unsendable` has paths in the user's modules."""

    def __init__(
        self,
        writer: EntryWriter,
        reach: Reach,
        called: Sequence[FunctionType],
        backends: Sequence[Backend],
        set_up: SetUp,
        unsendable: Collection[Path],
    ) -> None:
        self.entries: dict[str, list[SnapshotEntry]] = {}  # by module; the path of each is an `Assignment`
        self._writer = writer
        self._reach = reach
        self._called = called
        self._backends = backends
        self._set_up = set_up
        self._unsendable = unsendable
        self._names_in_trial = {name for fn in called for name in code.names(fn.__code__)}
        self._carried_calls: set[PackageCall] = set()
        self._remarks: list[Remark] = []

    def add_assigned(self) -> None:
        for assignment in self._set_up.assignments.values():
            self._add(assignment, is_needed=True, may_refill=False)

    def add_left_by_calls(self) -> None:
        touched = self._touched_by_calls()
        candidates = set[ModuleVariable]().union(*touched.values())
        changed = reference.changed_in_packages(candidates) if candidates else []
        unsendable = [variable for variable in changed if self._cannot_send(variable)]
        remade = reference.made_by_importing(self._reach.modules, unsendable)
        for variable in changed:
            if variable in remade:
                continue
            causes = [call for call in touched if variable in touched[call]]
            self._carried_calls.update(causes)
            assignment = Assignment(variable.module, variable.steps, in_place=False, place=causes[0].place)
            self._add(assignment, is_needed=any(call.sets_up for call in causes), may_refill=True)

    def remarks(self) -> list[Remark]:
        """Ask last, when it is known which packages trials use."""
        return self._remarks + [_only_here(call) for call in self._set_up.calls if self._left_no_trace(call)]

    def _touched_by_calls(self) -> dict[PackageCall, set[ModuleVariable]]:
        with_backend = {origins.top(backend.module) for backend in self._backends}
        touched = {}
        for call in self._set_up.calls:
            package = origins.top(call.module)
            if (
                package in with_backend
                or not origins.is_third_party(package)
                or not self._may_be_missed(call)
            ):
                continue
            if call.steps:
                touched[call] = package_variables.touched_by(call.module, call.steps)
            else:  # setattr, with a name that is worked out
                touched[call] = set(package_variables.within(call.module, (), sys.modules[call.module]))
        return touched

    def _cannot_send(self, variable: ModuleVariable) -> bool:
        try:
            value = variable.value()
        except (AttributeError, LookupError):  # it has been deleted
            return False
        return self._writer.entry(variable, value).how == "unsendable"

    def _add(self, assignment: Assignment, is_needed: bool, may_refill: bool) -> None:
        """It is an error if a value that `is_needed` cannot be sent. `may_refill` keeps a worker's container."""
        variable = assignment.variable
        if self._backend_covers(variable.name) or not self._needs_own_entry(variable):
            return
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                value = variable.value()
        except Exception:  # that line has not run
            return
        is_fillable = isinstance(value, FILLABLE)
        if assignment.in_place and not is_fillable:
            return
        if may_refill and is_fillable:
            assignment = assignment._replace(in_place=True)
        entry = self._writer.entry(assignment, value)
        package = origins.top(variable.module)
        if entry.how != "unsendable":
            self.entries.setdefault(variable.module, []).append(entry)
        elif is_needed and self._is_used(package):
            text = (
                f"{assignment.place}: {variable.name} cannot be sent to trials ({entry.content.reason}). "
                f"Fix: {IN_INITIALIZER}"
            )
            self._remarks.append(Remark((package, variable.name, str(variable.steps[-1].key)), text))

    def _needs_own_entry(self, variable: ModuleVariable) -> bool:
        """In the user's modules, only what lies inside a global that could not be sent does."""
        module, steps = variable
        if origins.is_installed(module) or module == "builtins":
            return True
        return len(steps) > 1 and (module, steps[0].key) in self._unsendable

    def _is_used(self, package: str) -> bool:
        return package in self._reach.packages(self._called)

    def _backend_covers(self, name: str) -> bool:
        """Tell whether a backend carries this, or says that each process has its own."""
        return any(
            fnmatch.fnmatchcase(name, pattern)
            for backend in self._backends
            for pattern in (*backend.carries, *backend.per_process)
        )

    def _may_be_missed(self, call: PackageCall) -> bool:
        """Tell whether trials use the package, and do not make the call themselves."""
        if call.steps and call.steps[-1].key in self._names_in_trial:
            return False
        return self._is_used(origins.top(call.module)) and not self._backend_covers(call.name)

    def _left_no_trace(self, call: PackageCall) -> bool:
        if not call.sets_up or not call.steps or call in self._carried_calls:
            return False
        return self._may_be_missed(call)


def _only_here(call: PackageCall) -> Remark:
    """Set-up that has left no trace in Python is known only by its name, so this may be a false alarm."""
    package = origins.top(call.module)
    text = (
        f"{call.place}: {call.spelling}() sets up {package} in this process only. Trials use {package} "
        f"too, and start without that. Fix: {IN_INITIALIZER}"
    )
    return Remark((package, call.spelling), text, is_error=False)
