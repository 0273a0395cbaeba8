"""The exceptions. Each survives pickling with its attributes."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import warnings
from importlib import import_module
from typing import Any

from ._public import public

PACKAGE_FOLDER = os.path.dirname(os.path.abspath(__file__)) + os.sep


@public
class IsolateError(Exception):
    """Base class of every error that isolate raises."""


@public
class IsolateWarning(UserWarning):
    """Something that does not stop a sweep but may change what it means."""


@public
class DeviceError(IsolateError):
    """There is no such GPU, or the request cannot fit."""


@public
class SerializationError(IsolateError):
    """The function or its arguments cannot be sent to another process."""


@public
class StateError(IsolateError):
    """Something of the caller's cannot reach the trials, or what they change cannot come back."""

    results: Any = ()
    """Whatever had finished."""

    def __init__(self, text: str = "", name: str = "") -> None:
        super().__init__(text)
        self.name = name
        """Of the variable, package or file, as `may_differ=` takes it."""


class GoalError(IsolateError, ValueError):
    """Trials do not give the sweep's goal as a number."""

    results: Any = ()
    """Whatever had finished."""


@public
class TrialError(IsolateError):
    """A trial did not succeed. `summary` is the cause in one line; the text has the rest."""

    exit_code: int | None = None
    """The status with which its process, or its command, exited."""
    signal: int | None = None
    """The signal that its process, or its command, died of."""
    place = ""
    """Where in the user's code it happened, such as "train.py, line 5, in train". Empty if that is not known."""

    def __init__(self, text: str = "", index: int = 0, params: Any = None, summary: str = "") -> None:
        super().__init__(text)
        self.index = index
        self.params = params
        self.raised_by_function = False
        """Whether the function itself raised, as against its set-up, its value or its process failing."""
        self.summary = summary or text.partition("\n")[0]

    def __setstate__(self, state: dict[str, Any] | None) -> None:
        vars(self).update(state or {})
        if "raised_by_function" not in (state or {}):  # version 0.1.0 stored only its summary
            self.raised_by_function = bool(re.match(r"(\(rank \d+\) )?(raised|ran out of GPU)", self.summary))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.summary!r})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """As a cell's last line it shows its whole text; within a list, one line."""
        printer.text(f"{type(self).__name__}: {self}" if len(printer.stack) == 1 else repr(self))


@public
class TrialFailed(TrialError):
    """The trial raised (see `__cause__`), its command gave an `exit_code`, or its value could not come back."""


@public
class TrialOutOfMemory(TrialFailed):
    """The trial ran out of GPU memory."""


@public
class TrialCrashed(TrialError):
    """The trial's process died, of `signal` or with `exit_code`."""


@public
class TrialTimeout(TrialError):
    """The trial passed `trial_timeout` or `stall_timeout` and was ended."""


@public
class TrialCancelled(TrialError):
    """The trial was stopped, or never started."""


def warn(text: str) -> None:
    """Issue an IsolateWarning that points at the user's line, however deep we are."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        level, frame = level + 1, frame.f_back
    with contextlib.suppress(OSError, ValueError):  # a closed stream must not end a sweep
        if _is_ignored_with_all_others(text):
            warnings.showwarning(
                IsolateWarning(text), IsolateWarning, frame.f_code.co_filename, frame.f_lineno
            )
        else:
            warnings.warn(text, IsolateWarning, stacklevel=level)


def _is_ignored_with_all_others(text: str) -> bool:
    """Many notebooks switch all warnings off. Only a filter that names ours, or their words, may hide them."""
    is_ignored = False
    for action, words, category, module, _ in warnings.filters:
        if not issubclass(IsolateWarning, category) or (words and not re.match(words, text)):
            continue
        if category is IsolateWarning or (words and not re.match(words, "")):
            return is_ignored and action != "ignore"
        if not module and not is_ignored:
            if action != "ignore":
                return False
            is_ignored = True
    return is_ignored


def require(extra: str, purpose: str) -> Any:
    """Import an optional package, or say which extra brings it."""
    try:
        return import_module(extra)
    except ModuleNotFoundError as error:
        if error.name != extra:
            raise
        raise missing(extra, purpose) from None


def missing(extra: str, purpose: str) -> ModuleNotFoundError:
    hint = f"pip install {extra}, or install isolate with its [{extra}] extra"
    return ModuleNotFoundError(f"{purpose} needs {extra}, which is not installed: {hint}", name=extra)
