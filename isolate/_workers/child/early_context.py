"""A context that is opened before the worker has a trial, and whether trials can bear that.

They cannot if they set a variable or fork before they use the GPU: CUDA would not read the
variable, and the child would find no GPU. The first trials show that, so what follows is for a
later trial that differs from them.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from isolate._gpu import driver
from isolate._system import processes

from . import environment

# Frameworks ask for this just before they start CUDA. It changes what a context takes, and no result.
_LAZY = "CUDA_MODULE_LOADING"
_AHEAD = "in a process whose CUDA context had been opened ahead to save time"


class _Trial(NamedTuple):
    has_allocated: Callable[[], object]
    warn: Callable[[str], None]  # completes "Trial 3 ..."
    restart: Callable[[], None]  # in a process with no context


class EarlyContext:
    def __init__(self) -> None:
        self._is_open = self._prepares = self._has_forked = False
        self._variables = _read_by_driver()
        self._pid = os.getpid()
        self._trial: _Trial | None = None

    def open(self, pinned: Mapping[str, str | None]) -> None:
        given = os.environ.get(_LAZY)
        environment.assign({**pinned, _LAZY: given or "LAZY"})
        driver.open_context()
        environment.assign({_LAZY: given})
        self._is_open = True

    def watch(
        self, has_allocated: Callable[[], object], warn: Callable[[str], None], restart: Callable[[], None]
    ) -> None:
        self._trial, self._variables = _Trial(has_allocated, warn, restart), _read_by_driver()
        processes.at_fork(before=self._forking)

    def variable_changes(self, name: str) -> None:
        if (trial := self._too_late_for()) and name.startswith("CUDA_"):
            trial.warn(
                f"set {name} {_AHEAD}. It starts again in a fresh one, so its lines up to there run twice. "
                "Fix: pass the variable in env=, or set it in every trial."
            )
            trial.restart()

    def _forking(self) -> None:
        if trial := self._too_late_for():
            self._has_forked = True
            trial.warn(
                f"forked before it used the GPU, {_AHEAD}, so those children cannot use the GPU. If it fails, it "
                "runs again in a fresh one. Fix, if they need the GPU: start them with multiprocessing's spawn."
            )

    def ended(self, failed: bool) -> bool:
        """Tell whether the trial would have gained by an early context."""
        if self._trial is None:
            return False
        if failed and self._has_forked:
            self._trial.restart()
        is_unchanged = self._variables == _read_by_driver()  # an installed package may have set some
        return is_unchanged and not self._prepares and self._has_used_gpu(self._trial)

    def _too_late_for(self) -> _Trial | None:
        """Note that the trial does what only works before CUDA starts. Return it if CUDA has been started for it."""
        if self._trial is None or os.getpid() != self._pid or self._has_used_gpu(self._trial):
            return None
        self._prepares = True
        return self._trial if self._is_open else None

    def _has_used_gpu(self, trial: _Trial) -> bool:
        if self._is_open:
            return driver.is_context_current() or bool(trial.has_allocated())
        return driver.has_context()


def _read_by_driver() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("CUDA_") and name != _LAZY}
