"""What a sweep keeps on disk when it has no store: at most logs, and folders that trials ask for."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from isolate._api.options import Options
from isolate._backend import Backend
from isolate._context import write_parameters
from isolate._engine.events import Outcome, Past
from isolate._results.results import Trial
from isolate._workers.protocol import Notice

from . import logs
from .ledger import Ledger
from .names import folder_name, new_root
from .plain import ParameterPacker
from .recorder import Recorder


class Origin(NamedTuple):
    """What a trial's folder follows if its parameters are not known yet: the Optuna trial that first had them."""

    number: int
    identity: str


class Extras(NamedTuple):
    """What an entry point knows of a trial besides its point."""

    origin: Origin | None = None
    given: Mapping[str, Any] | None = None  # further inputs, by name
    output_folder: str | None = None


NO_EXTRAS = Extras()


class Place(NamedTuple):
    directory: str
    past: Past = Past()
    parameters: str | None = None  # for its params.json


class Records:
    def __init__(
        self,
        options: Options,
        backends: Sequence[Backend],
        constants: Mapping[str, Any],
        notice: Callable[[str], None],
    ) -> None:
        self._options, self._constants, self._notice = options, constants, notice
        self._packer = ParameterPacker(backends, constants)
        self._logs = logs.in_log_dir(options.log_dir) if options.log_dir else None
        self._root = new_root()
        self.recorder: Recorder | None = None

    def open(self, undo: contextlib.ExitStack) -> None:
        if self._logs:
            self._start_recorder(undo, ())

    def _start_recorder(self, undo: contextlib.ExitStack, ledgers: Sequence[Ledger]) -> None:
        self.recorder = recorder = Recorder(ledgers, self._logs, self._notice)
        undo.callback(recorder.join)
        undo.callback(recorder.close)
        undo.callback(recorder.release, finished=False)

    def review(self) -> None:
        """Compare what is recorded with this call. That reads files, so it comes once Ctrl-C is safe."""

    def flush(self) -> None:
        if self.recorder:
            self.recorder.flush()

    def take_notice(self) -> Notice | None:
        return self.recorder.notices.popleft() if self.recorder and self.recorder.notices else None

    def expect(self, points: Iterable[tuple[int, Any, Extras]], total: int | None) -> None:
        """Hear of a whole grid before any of it runs."""

    def expected_reports(self) -> Iterable[tuple[int, bytes]]:
        """Return the index and the reports of each point in that grid that has a result."""
        return ()

    def expect_unknown(self) -> None:
        """The grid cannot be read ahead."""

    def enter(self, index: int, params: Any, extras: Extras) -> Outcome | None:
        """Return the trial's result if it has one."""
        return None

    def enter_call(self, index: int, fn: Any, params: Any) -> None:
        """As `enter`, for a call that brings its own function."""

    def skipped(self, trial: Trial, outcome: Outcome) -> None:
        """The result from `enter` stands."""

    def place(self, index: int, params: Any, origin: Origin | None = None) -> Place:
        """For a trial that is to run."""
        ending = str(origin.number if origin else index)
        return Place(os.path.join(self._root, folder_name(params, ending, self._constants)))

    def log(self, index: int) -> str | None:
        return self._logs.path(index) if self._logs else None

    def is_mixed(self, index: int) -> bool:
        """Tell whether the trial went on from files of other code or inputs."""
        return False

    def chose(self, index: int, params: Any) -> None:
        """A running objective has these parameters by now."""

    def ended(self, trial: Trial, amended: Outcome | None) -> None:
        """`amended` is its outcome, if that is not the one which the supervisor recorded."""
        if trial.directory:
            with contextlib.suppress(OSError):
                write_parameters(trial.directory, self._packer.pack(trial.params).shown, replace=False)

    def refused(self, trial: Trial) -> None:
        """It failed before it could be submitted."""

    def withdrawn(self, index: int) -> None:
        """It was cancelled before it was submitted."""

    def forget(self, index: int) -> None:
        """Nothing more will be said of it."""

    def release(self, finished: bool) -> None:
        """Nothing more will be said of any trial."""
        if self.recorder:
            self.recorder.release(finished)

    def wait_until_closed(self) -> None:
        if self.recorder:
            self.recorder.join()
