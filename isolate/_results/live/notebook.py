"""The live view in Jupyter: plain HTML that is updated in place, so it needs no extension."""

from __future__ import annotations

import contextlib
import os
import sys
from html import escape
from typing import Any

from isolate._results.table import NO_MATH

from .screen import Screen
from .view import View

_FONT = "font-family:monospace;font-size:13px;line-height:1.5"
_ROW = "white-space:pre;overflow:hidden;text-overflow:ellipsis"


class Notebook(Screen):
    delay = 0.0  # so that the view is at the top of the cell, above the output
    pause = 0.5
    # Kernel, server and browser each keep all of a cell's output, and it is saved with the notebook.
    trial_limit = 256 << 10
    sweep_limit = 2 << 20

    def __init__(self) -> None:
        self._handle: Any = None
        self._shown = ""
        self._name = os.urandom(8).hex()

    def rows(self) -> int:
        return 40

    def write(self, stream: int, text: str) -> None:
        file = sys.stdout if stream == 1 else sys.stderr
        # Not flushed: the kernel batches writes, and the server drops messages that come too fast.
        with contextlib.suppress(OSError, ValueError):
            file.write(text)

    def display(self, label: str, bundle: dict[str, Any]) -> None:
        from IPython.display import display

        if not bundle["update"]:
            sys.stderr.flush()  # or what it holds would come between the label and the display
            self.write(1, f"{label.rstrip()}\n")
        name = bundle["id"] and f"{self._name} {label}{bundle['id']}"  # trials may all choose the same
        display(
            bundle["data"], metadata=bundle["metadata"], raw=True, display_id=name, update=bundle["update"]
        )

    def draw(self, view: View) -> None:
        headline = f"<b>{escape(view.headline)}</b>"
        rows = [_bar(view.fill, 19, "#d9822b" if view.failures else "#3a9a5c") + headline]
        rows += [escape(view.best)] if view.best else []
        names = max((len(device.name) for device in view.devices if device.note), default=0)
        numbers = max((len(trial.name) for device in view.devices for trial in device.trials), default=0)
        for device in view.devices:
            name = escape(f"{device.name:{names}}  ")
            rows.append(name + _bar(device.fill, 12, "#3b82c4") + escape(device.note))
            for trial in device.trials:
                start = f"  {trial.name:{numbers}}  {trial.elapsed:>7}  {trial.metrics}".rstrip()
                rows.append(f"{escape(start)}  {_faint(trial.params)}")
                rows += [escape(f"    {trial.bar}")] if trial.bar else []
        self._show(f"{view.headline} ({view.drawn})", [*rows, _faint(view.drawn)])

    def close(self, summary: str | None) -> None:
        if summary:
            self._show(summary, [escape(summary)])

    def _show(self, text: str, rows: list[str]) -> None:
        from IPython.display import display

        body = "".join(f'<div style="{_ROW}">{row}</div>' for row in rows)
        if body == self._shown:
            return
        self._shown = body
        data = {"text/plain": text, "text/html": f'<div class="{NO_MATH}" style="{_FONT}">{body}</div>'}
        if self._handle is None:
            self._handle = display(data, raw=True, display_id=True)
        else:
            self._handle.update(data, raw=True)


def _faint(text: str) -> str:
    return f'<span style="opacity:0.6">{escape(text)}</span>'


def _bar(fill: float | None, length: int, color: str) -> str:
    if fill is None:
        return ""
    track = f"display:inline-block;width:{length}ch;height:8px;background-color:rgba(128,128,128,0.25)"
    full = f"display:block;width:{fill:.0%};height:8px;background-color:{color}"
    return f'<span style="{track}"><span style="{full}"></span></span>  '
