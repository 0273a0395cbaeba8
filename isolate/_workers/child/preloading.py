"""Importing for a trial that is yet to come, in a template or in a spawned worker.

- Each import is announced first, so that the caller knows which one a crash or a hang belongs to.
- An import is unfit if it raises, loads the user's own code or fails its `ImportCheck`: it must wait
  for the trial's GPU, cap and files. It is reported and left to the workers.
- An import cannot be undone, so the process that made an unfit one must exit.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable

from isolate._gpu.driver import has_started_cuda
from isolate._system import origins
from isolate._workers.wire import orders

from .environment import assign
from .imports import import_if_installed


class ImportCheck:
    """What no import may do before there is a trial."""

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def problem(self) -> str:
        """Return what the import did, to complete "importing it ..."; nothing if it is fit."""
        return "starts CUDA" if has_started_cuda() else ""


class Preloader:
    def __init__(self, send: Callable[[object], None]) -> None:
        self.brought: dict[str, set[str]] = {}  # the packages that came with each preloaded one
        self._send = send
        self._environment = dict(os.environ)
        self._refused: list[str] = []  # found unfit without harm to this process

    def load(self, order: orders.Preload) -> bool:
        """Import the modules. Return False if one of them has spoilt this process."""
        assign(order.visibility)
        gc.disable()  # imports make few cycles, and collecting meanwhile takes a fifth of their time
        if not self._load_all(order):
            return False
        gc.enable()
        self.settle()
        changed = {name: value for name, value in os.environ.items() if self._environment.get(name) != value}
        self._send(orders.Importing(None, changed))
        return True

    def settle(self) -> None:
        # A worker's collections then look only at what its trial has made. In a fork they would
        # otherwise touch, and so copy, every page.
        gc.freeze()

    def _load_all(self, order: orders.Preload) -> bool:
        for name in order.modules:
            if any(orders.is_within(name, bad) for bad in self._refused):
                continue
            self._send(orders.Importing(name, {}))
            if not self._load_one(name, order):
                return False
        return True

    def _load_one(self, name: str, order: orders.Preload) -> bool:
        return self._import(name, ImportCheck())

    def _import(self, name: str, check: ImportCheck, is_rehearsal: bool = False) -> bool:
        before, began = set(sys.modules), time.monotonic()
        with check.watching():
            imported = import_if_installed(name)
        seconds = time.monotonic() - began
        for stream in (sys.stdout, sys.stderr):  # or what it printed would become a trial's output
            stream.flush()
        if not (new := sys.modules.keys() - before):
            return True
        packages = {origins.top(module) for module in new}
        own = next(filter(origins.is_users, new), None)
        problem = f"imports your own {own}" if own else check.problem()
        if imported and not problem:
            self.brought.setdefault(orders.package_of(name), set()).update(packages - before)
            return True
        self._send(orders.Unfit(name, sorted(packages), problem if imported else "", seconds, is_rehearsal))
        return False
