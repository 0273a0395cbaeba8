"""`directory=` on the caller's side: which row and folder are a point's, and whether it needs to run."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._backend import Backend
from .._errors import TrialCancelled, warn
from .._options import Options
from .._record.names import folder_name
from .._record.plain import Parameters
from .._record.resume_file import Entry, Stored
from .._record.rows import Form, TrialRow
from .._record.sweep_folder import Point, SweepFolder
from .._results.results import Trial
from .._supervisor.events import Failure, Outcome, Past, Recorder
from .._text import count, one_line
from .fingerprint import Reading
from .points import Points, point_of
from .records import Origin, Records

_CHANGED = (
    "The function or command, or what it is given (data, fixed, env, initargs, seed), has changed since"
)


class Kind(NamedTuple):
    """What sort of sweep it is."""

    name: str  # its function's
    total: int | None
    resumes: bool
    every_rank: bool
    concludes: bool


class InDirectory(Records):
    def __init__(
        self,
        options: Options,
        points: Points,
        backends: Sequence[Backend],
        constants: Mapping[str, Any],
        kind: Kind,
        notice: Callable[[str], None],
    ) -> None:
        super().__init__(options, points, backends, constants)
        self._kind, self._notice = kind, notice
        self._digests: dict[int, Any] = {}  # of the constants
        self._repeats: Counter[str] = Counter()
        self._found: dict[int, tuple[Stored, bool]] = {}  # and whether the resume file lacks it
        self._skipped = self._announced = 0
        self._said: set[str] = set()
        self._lock = threading.RLock()

    def read_code(self, functions: Sequence[Any]) -> None:
        """The resume file's version cannot cover more than it did, or every older file would seem changed."""
        super().read_code(functions)
        self._version = _digest(self._file_version + self._points.version_of_inputs(functions))

    def open(self, undo: contextlib.ExitStack) -> list[Recorder]:
        recorders, kind = super().open(undo), self._kind
        version = self._version if kind.name else ""  # a Pool's calls bring their own
        self._folder = SweepFolder(self._options.directory, kind.name, version, kind.total, kind.concludes)
        undo.callback(self._folder.close)
        undo.callback(self._folder.release, finished=False)
        return [*recorders, self._folder]

    def expect(self, points: Iterable[Any]) -> None:
        repeats: Counter[str] = Counter()
        digests: dict[int, Any] = {}
        for index, params in enumerate(points):
            entry = _next(repeats, self._key(index, params, "whole", digests))
            row = self._folder.expect(index, self._point(entry, params, self._version), resumes=True)
            self._compare(row, self._version)
            self._announced += row.state == "ok"
            if index % 1000 == 999:
                self._folder.save()
        self._folder.save()  # if it cannot, the supervisor tries again and says so
        if self._announced:
            self._announce(self._announced)

    def _announce(self, skipped: int) -> None:
        trials = (
            f"{skipped} of {count(self._kind.total, 'trial')}"
            if self._kind.total
            else count(skipped, "trial")
        )
        self._notice(f"Skipped {trials}, already finished in {one_line(self._options.directory)}.")

    def enter(self, index: int, params: Any, origin: Origin | None) -> Outcome | None:
        if origin:
            point = self._point((_digest(origin.identity), 0), {}, self._version, number=str(origin.number))
        else:
            key = self._key(index, params, "whole", digests := dict(self._digests))
            self._digests = {
                each: digests[each] for each in map(id, self._constants.values()) if each in digests
            }
            key = key if self._kind.resumes else _digest(f"{self._kind.name} {key}")
            point = self._point(_next(self._repeats, key), params, self._version)
        row = self._folder.enter(index, point, self._kind.resumes)
        self._compare(row, self._version)
        in_file = self._points.recorded(index, params)
        if row.state == "ok":
            function = self._file_version if row.function == self._version else row.function
            self._found[index] = Stored(function, self._folder.result(index)), in_file is None
        elif in_file:
            self._found[index] = in_file, False
        return self._found[index][0].outcome if index in self._found else None

    def enter_call(self, index: int, fn: Any, params: Any) -> None:
        if batched := type(fn).__name__ == "BatchedCalls" and len(fn.items) == 1:  # how joblib submits a call
            fn, params = fn.items[0][0], point_of(*fn.items[0][1:])
        version = _digest(self._version + self._points.version_of_call(fn))
        key = _digest(self._key(index, fn, "names", None) + self._key(index, params, "whole", {}))
        with self._lock:
            entry = _next(self._repeats, key)
        if isinstance(fn, functools.partial) and type(params) is dict and not params:
            params = point_of(fn.args, fn.keywords)
        point = self._point(entry, params, version)._replace(form="batch" if batched else "value")
        self._compare(self._folder.enter(index, point, resumes=False), version)

    def _key(self, index: int, value: Any, reading: Reading, digests: dict[int, Any] | None) -> str:
        return self._points.fingerprint(value, reading, digests) or _digest(f"{self._folder.sweep} {index}")

    def _point(self, entry: Entry, params: Any, version: str, number: str = "") -> Point:
        def describe() -> tuple[str, Parameters]:
            ending = "-".join(filter(None, (number, entry[0][:8], str(entry[1] + 1) if entry[1] else "")))
            return folder_name(params, ending, self._constants), self._packer.pack(params)

        form: Form = "ranks" if self._kind.every_rank else "value"
        return Point(entry, version, form, describe)

    def _compare(self, row: TrialRow, version: str) -> None:
        """Say so if something that the trial gets, or does not get, is not what this call would have made."""
        where, before, now = self._options.directory, self._folder.earlier_name, self._kind.name
        if name := self._folder.passed_over:
            self._say_once(
                "unknown",
                f"{where}/{name} is not in the record, so it is left as it is, and its trial starts afresh in a "
                "new folder. Others may too.",
            )
        if row.function == version:
            return
        other = f"The last call ran {before}(), not {now}(). " if before and now and before != now else ""
        changed = other + _CHANGED
        if row.state == "ok":
            advice = "They are kept; use another directory to run them again."
            self._say_once("kept", f"{changed} results in {where} were begun. {advice}")
        elif "unfinished" not in self._said and self._folder.has_files(row):
            self._say_once(
                "unfinished",
                f"{changed} trial {row.position} began in {where}/{row.folder}. It finds its old files there, "
                "checkpoints included, so its result will be marked as outdated. Others may too. Delete a trial's "
                "folder to start it afresh.",
            )

    def _say_once(self, subject: str, text: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            warn(text)

    def skipped(self, trial: Trial) -> None:
        stored, only_here = self._found.pop(trial.index)
        if only_here and self._file and (trouble := self._file.add(stored)):
            warn(trouble)
        if not self._folder.has_result(trial.index):
            function = self._version if stored.function == self._file_version else stored.function
            self._folder.adopt(stored.outcome, function)
            self._folder.show_value(trial.index, trial.value)
        self._skipped += 1
        self._folder.forget(trial.index)
        super().skipped(trial)

    def place(self, index: int, params: Any, origin: Origin | None = None) -> tuple[str, Past]:
        self._found.pop(index, None)
        return self._folder.directory(index), self._folder.past(index)

    def log(self, index: int) -> str | None:
        return super().log(index) or self._folder.log(index)

    def chose(self, index: int, params: Any) -> None:
        self._folder.set_params(index, self._packer.pack(params))

    def ended(self, trial: Trial, amended: Outcome | None) -> None:
        if amended:
            self._folder.end(amended)
        if trial.ok:
            self._folder.show_value(trial.index, trial.value)
        self._folder.save()

    def refused(self, trial: Trial) -> None:
        if not self._folder.has(trial.index):
            self.enter(trial.index, trial.params, None)
        # Only what this call asked for was refused: a result from an earlier one stays.
        if trial.error and not self._folder.has_result(trial.index):
            cause = trial.error.summary.removeprefix(f"Trial {trial.index} ")
            self._folder.end(Outcome(trial.index, [], Failure(type(trial.error), cause)))
        self._found.pop(trial.index, None)
        self._folder.forget(trial.index)
        super().refused(trial)

    def withdrawn(self, index: int) -> None:
        self._folder.end(Outcome(index, [], Failure(TrialCancelled, "was cancelled")))
        self._folder.forget(index)

    def forget(self, index: int) -> None:
        self._folder.forget(index)

    def release(self, finished: bool) -> None:
        if unsaved := self._folder.release(finished):
            self._notice(f"The latest state of {count(unsaved, 'trial')} is missing from the record.")
        if self._skipped > self._announced:
            self._announced = self._skipped
            self._announce(self._skipped)


def _next(repeats: Counter[str], key: str) -> Entry:
    repeats[key] += 1
    return key, repeats[key] - 1


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
