"""Lines that stay below everything else that is written to a terminal.

The cursor rests above them, where the next text belongs, so erasing is "clear from here down".
That cannot take someone else's text, and no terminal mode needs restoring if the process is killed.

To step aside for prints and log records, the footer hooks `write` on the stream objects themselves.
Replacing sys.stderr would miss logging handlers, such as Optuna's, which hold on to the stream.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TextIO

from isolate._system import conventions

_CLEAR, _DOWN, _SAVE, _RESTORE = "\x1b[J", "\x1bD", "\x1b7", "\x1b8"
_REPAINT = 0.03  # a burst of writes repaints once in this many seconds
_lock = threading.RLock()
_owner: Footer | None = None  # of several sweeps at once, the first has the terminal until it ends


class Footer:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._write = file.write
        self._pid = os.getpid()
        self._hooks: list[tuple[Any, Callable[[str], int], Any]] = []
        self._frame = ""
        self._visible = self._mid_line = False
        self._painted_at = 0.0

    def show(self, lines: list[str]) -> None:
        global _owner
        with _lock:
            if _owner is None:
                _owner, self._write = self, self._file.write
                atexit.register(self.remove)
                for stream in dict.fromkeys((sys.stdout, self._file)):
                    self._hook(stream)
            if _owner is self:
                body = "".join(f"\r\n{line}\x1b[K" for line in lines)
                # Scroll first, keeping the column: a line may have been left unfinished before the sweep.
                room = _DOWN * len(lines) + f"\x1b[{len(lines)}A"
                self._frame = f"{room}{_SAVE}{body}{_CLEAR}{_RESTORE}"
                self._paint()

    def remove(self) -> None:
        global _owner
        if os.getpid() != self._pid:
            return
        with _lock:
            if _owner is self:
                self._erase()
                _owner, self._frame = None, ""
                atexit.unregister(self.remove)
                for stream, hook, earlier in self._hooks:
                    if vars(stream).get("write") is hook:
                        del stream.write
                        vars(stream).update(earlier)

    def _hook(self, stream: Any) -> None:
        def write(text: str) -> int:
            if os.getpid() != self._pid or not text:  # a forked child may have inherited the lock, held
                return original(text)
            with _lock:
                self._erase()
                written = original(text)
                self._mid_line = not text.endswith("\n")
                if time.monotonic() - self._painted_at > _REPAINT:
                    self._paint()
                return written

        with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
            if stream.isatty():
                original: Callable[[str], int] = stream.write
                earlier = {"write": original} if "write" in vars(stream) else {}
                stream.write = write
                self._hooks.append((stream, write, earlier))

    def _paint(self) -> None:
        # An unfinished line, such as a prompt or another progress bar, has the cursor until it ends.
        if self._frame and not self._mid_line and self._in_foreground():
            self._visible, self._painted_at = True, time.monotonic()
            self._send(self._frame)

    def _erase(self) -> None:
        if self._visible:
            self._send(_CLEAR)
            self._visible = False

    def _send(self, codes: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            for stream, _, _ in self._hooks:
                stream.flush()
            self._write(codes)
            self._file.flush()

    def _in_foreground(self) -> bool:
        try:
            return conventions.is_in_foreground(self._file)
        except (OSError, ValueError):  # not our controlling terminal, so no shell's prompt is at stake
            return True
