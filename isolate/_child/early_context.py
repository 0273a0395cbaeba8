"""A context that is opened before the worker has a trial, and whether trials can bear that.

They cannot if they set a variable or fork before they use the GPU: CUDA would not read the
variable, and the child would find no GPU.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from .._gpu import driver
from . import environment

# Frameworks ask for this just before they start CUDA. It changes what a context takes, and no result.
_LAZY = "CUDA_MODULE_LOADING"


class EarlyContext:
    def __init__(self) -> None:
        self._is_open = self._prepares = False
        self._variables = _read_by_driver()
        self._pid = os.getpid()
        self._restart: Callable[[], None] | None = None
        self._has_allocated: Callable[[], object] = bool

    def open(self, pinned: Mapping[str, str | None]) -> None:
        given = os.environ.get(_LAZY)
        environment.assign({**pinned, _LAZY: given or "LAZY"})
        driver.open_context()
        environment.assign({_LAZY: given})
        self._is_open = True

    def watch(self, has_allocated: Callable[[], object], restart: Callable[[], None]) -> None:
        """Follow the trial from here. `restart` has it begin again in a process with no context."""
        self._has_allocated, self._restart, self._variables = has_allocated, restart, _read_by_driver()
        os.register_at_fork(before=self.preparing)

    def preparing(self) -> None:
        """The trial is about to do something that only works before CUDA starts."""
        if self._restart and os.getpid() == self._pid and not self._has_used_gpu():
            self._prepares = True
            if self._is_open:
                self._restart()

    def suits_trial(self) -> bool:
        """Tell whether the trial that has just ended would have gained by one."""
        is_unchanged = self._variables == _read_by_driver()  # an installed package may have set some
        return bool(self._restart) and is_unchanged and not self._prepares and self._has_used_gpu()

    def _has_used_gpu(self) -> bool:
        if self._is_open:
            return driver.is_context_current() or bool(self._has_allocated())
        return driver.has_context()


def _read_by_driver() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("CUDA_") and name != _LAZY}
