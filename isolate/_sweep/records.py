"""What a sweep keeps on disk, and finds there: its folder, its resume file and its logs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._backend import Backend
from .._options import Options
from .._record import logs
from .._record.names import folder_name, new_root, write_parameters
from .._record.plain import ParameterPacker
from .._results.results import Trial
from .._supervisor.events import Outcome, Past, Recorder
from .points import Points

if TYPE_CHECKING:
    from .._record.resume_file import ResumeFile


class Origin(NamedTuple):
    """What a trial's folder follows if its parameters are not known yet: the Optuna trial that first had them."""

    number: int
    identity: str


class Records:
    """For a sweep without `directory=`. A trial that asks for a folder gets one under `isolate-runs/`."""

    def __init__(
        self, options: Options, points: Points, backends: Sequence[Backend], constants: Mapping[str, Any]
    ) -> None:
        self._options, self._points, self._constants = options, points, constants
        self._packer = ParameterPacker(backends, constants)
        self._logs = logs.in_log_dir(options.log_dir) if options.log_dir else None
        self._root = new_root()
        self._file: ResumeFile | None = None
        self._functions: Sequence[Any] = ()
        self._file_version = ""

    def read_code(self, functions: Sequence[Any]) -> None:
        """`functions` are all that a trial can reach."""
        if self._options.resume or self._options.directory:
            self._functions, self._file_version = functions, self._points.version(functions)

    def open(self, undo: contextlib.ExitStack) -> list[Recorder]:
        if self._options.resume:
            self._file = self._points.open_file(self._options.resume, self._functions, self._file_version)
            undo.callback(self._file.close)
        return [recorder for recorder in (self._logs, self._file) if recorder]

    def expect(self, points: Iterable[Any]) -> None:
        """Hear of the whole grid before any of it runs."""

    def enter(self, index: int, params: Any, origin: Origin | None) -> Outcome | None:
        """Return the trial's result if it has one."""
        stored = self._points.recorded(index, params)
        return stored.outcome if stored else None

    def enter_call(self, index: int, fn: Any, params: Any) -> None:
        """As `enter`, for a call that brings its own function."""

    def skipped(self, trial: Trial) -> None:
        """The result from `enter` stands."""
        self._points.forget(trial.index)

    def place(self, index: int, params: Any, origin: Origin | None = None) -> tuple[str, Past]:
        """Return the folder of a trial that is to run, and what it goes on from."""
        ending = str(origin.number if origin else index)
        return os.path.join(self._root, folder_name(params, ending, self._constants)), Past()

    def log(self, index: int) -> str | None:
        return self._logs.path(index) if self._logs else None

    def chose(self, index: int, params: Any) -> None:
        """A running objective has these parameters by now."""

    def ended(self, trial: Trial, amended: Outcome | None) -> None:
        """`amended` is its outcome, if that is not the one which the supervisor recorded."""
        if trial.directory:
            with contextlib.suppress(OSError):
                write_parameters(trial.directory, self._packer.pack(trial.params).shown, replace=False)

    def refused(self, trial: Trial) -> None:
        """It failed before it could be submitted."""
        self._points.forget(trial.index)

    def withdrawn(self, index: int) -> None:
        """It was cancelled before it was submitted."""

    def forget(self, index: int) -> None:
        """Nothing more will be said of it."""

    def release(self, finished: bool) -> None:
        """Nothing more will be said of any trial."""
