"""Keeping the import of a framework that only a trial's values name out of its `trial_timeout`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from isolate._system import origins
from isolate._workers.wire import messages


class OffTheClock:
    """A finder that finds nothing. Loading that imports no package stays on the clock, so a hang in it ends in time."""

    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._is_importing = False

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        package = origins.top(name)
        if not (self._is_importing or package in sys.stdlib_module_names or origins.is_ours(package)):
            self._is_importing = True
            self._send(messages.Loading())

    def __exit__(self, *_: object) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        if self._is_importing:
            self._send(messages.Ready())
