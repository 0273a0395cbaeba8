"""The live view on a terminal."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TYPE_CHECKING

from .footer import Footer
from .screen import Screen, encodable
from .view import View

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

_MOST_ROWS = 40


class Terminal(Screen):
    delay = 0.5
    pause = 0.2

    def __init__(self) -> None:
        self._file = sys.stderr
        self._footer = Footer(self._file)
        self._console: Console | None = None

    def rows(self) -> int:
        return min(self._size().lines * 2 // 3 - 2, _MOST_ROWS)

    def draw(self, view: View) -> None:
        from rich.console import Console

        console = self._console = self._console or Console(file=self._file, force_jupyter=False)
        width = self._size().columns - 1  # some terminals wrap as soon as the last column is written
        with console.capture() as captured:
            for line in _lines(view, width, plain=console.options.ascii_only):
                line.truncate(width, overflow="crop" if console.options.ascii_only else "ellipsis")
                console.print(line, soft_wrap=True)
        self._footer.show(encodable(captured.get(), self._file).split("\n")[:-1])

    def close(self, summary: str | None) -> None:
        self._footer.remove()
        super().close(summary)

    def _size(self) -> os.terminal_size:
        with contextlib.suppress(OSError, ValueError):
            if all(size := os.get_terminal_size(self._file.fileno())):
                return size
        return os.terminal_size((80, 24))


def _lines(view: View, width: int, plain: bool) -> list[Text]:
    from rich.text import Text  # which, unlike a string, is never read as markup

    def bar(fill: float | None, length: int, color: str) -> Text:
        if fill is None or width < 50 or length < 5:
            return Text()
        full, (on, off) = round(fill * length), "#-" if plain else "━─"
        return Text.assemble((on * full, color), (off * (length - full), "dim"), "  ")

    names = max((len(device.name) for device in view.devices if device.note), default=0)
    numbers = max((len(trial.name) for device in view.devices for trial in device.trials), default=0)
    spare = min(width - len(view.headline) - 2, 19)
    lines = [Text.assemble(bar(view.fill, spare, "green"), (view.headline, "bold"))]
    if view.failures:
        lines[0].highlight_words([view.failures], "red")
    lines += [Text(view.best)] if view.best else []
    for device in view.devices:
        lines.append(Text.assemble(f"{device.name:{names}}  ", bar(device.fill, 12, "cyan"), device.note))
        for trial in device.trials:
            start = f"  {trial.name:{numbers}}  {trial.elapsed:>7}  "
            lines.append(Text.assemble(start, trial.metrics, trial.metrics and "  ", (trial.params, "dim")))
            lines += [Text(f"    {trial.bar}")] if trial.bar else []
    return [*lines, Text(view.drawn, "dim")]
