"""One file of output for each trial."""

from __future__ import annotations

import contextlib
import os
from typing import BinaryIO

from .._display.error_text import details
from .._supervisor.events import Outcome, Printed, Progress, Recorded, Started


class Logs:
    def __init__(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise PermissionError(f"log_dir {folder!r} is not writable")
        self._folder = folder
        self._files: dict[int, BinaryIO] = {}

    def path(self, trial: int) -> str:
        return os.path.join(self._folder, f"trial-{trial}.log")

    def record(self, event: Recorded) -> str | None:
        if isinstance(event, (Started, Progress)):
            return None
        if isinstance(event, Printed):
            data = event.data
        elif isinstance(event, Outcome) and not event.history:
            return None  # it never ran
        elif failure := event.failure:
            lines = [f"isolate: trial {event.trial} {failure.cause}", *details(failure._replace(output=""))]
            data = "\n".join(["", *lines, ""]).encode(errors="backslashreplace")
        else:
            data = b""
        try:
            if event.trial not in self._files:
                # Appended to, so that a rerun never wipes out the record of a failure.
                self._files[event.trial] = open(self.path(event.trial), "ab", buffering=0)  # noqa: SIM115
            self._files[event.trial].write(data)
            if not isinstance(event, Printed):
                self._files.pop(event.trial).close()
        except OSError as error:
            self.close()
            return f"Some output could not be written to {self._folder}: {error.strerror}."
        return None

    def close(self) -> None:
        while self._files:
            with contextlib.suppress(OSError):
                self._files.popitem()[1].close()
