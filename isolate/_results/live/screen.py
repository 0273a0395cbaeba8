"""Where a sweep is shown. The plain screen is a log file or a pipe; the others draw in place."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from isolate._system import conventions, ipython
from isolate._text import printable

from .view import View

_LONGEST_PAUSE = 600.0


class Screen:
    """Gets a line of progress now and then, at growing intervals."""

    delay = 30.0
    """Seconds before the first `draw`."""
    pause = 30.0
    """Seconds between one `draw` and the next."""
    trial_limit = sweep_limit = float("inf")
    """Characters of trials' output that it can bear."""

    def rows(self) -> int:
        return 0

    def write(self, stream: int, text: str) -> None:
        file = sys.stdout if stream == 1 else sys.stderr
        # A closed pipe or a narrow encoding must not end the sweep.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            file.write(encodable(text, file))
            file.flush()

    def display(self, label: str, bundle: dict[str, Any]) -> None:
        """Show what a trial has passed to `display`."""
        self.write(1, f"{label}{printable(str(bundle['data'].get('text/plain', '')))}\n")

    def draw(self, view: View) -> None:
        self.write(2, f"isolate: {'; '.join(filter(None, (view.headline, view.best)))}\n")
        self.pause = min(self.pause * 1.5, _LONGEST_PAUSE)

    def close(self, summary: str | None) -> None:
        if summary:
            self.write(2, f"isolate: {summary}\n")


def find_screen() -> Screen:
    if ipython.is_notebook():
        from .notebook import Notebook

        return Notebook()
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if conventions.can_draw_on(sys.stderr):
            from .terminal import Terminal

            return Terminal()
    return Screen()


def encodable(text: str, file: object) -> str:
    if text.isascii():
        return text
    encoding = getattr(file, "encoding", None) or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)
