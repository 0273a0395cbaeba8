"""A worker's environment: the variables that pin it hold, and other changes are noticed."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Mapping
from types import FrameType
from typing import Any

from isolate._gpu.variables import ORDER
from isolate._system import origins

from . import patches

_READ_AT_STARTUP_ONLY = ("PYTHONHASHSEED",)  # common in seeding helpers, and without effect


def assign(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def inside_installed_import(frame: FrameType | None) -> bool:
    while frame:
        if frame.f_code.co_name == "<module>" and origins.is_installed_path(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False


def guard(
    pinned: Mapping[str, str | None],
    frameworks: Collection[str],
    warn: Callable[[str], None],
    on_change: Callable[[str], None],
) -> None:
    """Set the pinned variables for good, and call `on_change` with the name of any other that the trial changes."""
    assign(pinned)
    pid = os.getpid()

    def allowed(raw_name: Any, raw_value: Any) -> bool:
        name, value = os.fsdecode(raw_name), None if raw_value is None else os.fsdecode(raw_value)
        if name in pinned:
            if value != pinned[name] and name != ORDER:
                warn(f"A trial tried to change {name}. isolate sets it for each trial, so that was ignored.")
            return value == pinned[name]
        if value != os.environ.get(name) and name not in _READ_AT_STARTUP_ONLY and os.getpid() == pid:
            frame: FrameType | None = sys._getframe(1)
            while frame and frame.f_globals.get("__name__") in (
                __name__,
                patches.__name__,
                "os",
                "collections.abc",
            ):
                frame = frame.f_back
            author = origins.top(frame.f_globals.get("__name__") or "") if frame else ""
            if author not in frameworks and not inside_installed_import(frame):
                on_change(name)
        return True

    patches.guard_environment(allowed, pinned)
