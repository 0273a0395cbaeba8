"""The lines that a stream of output would leave on a terminal, each given out once it is final.

A bar below another is drawn by going down with a newline and coming back up, so a newline alone does not
make a bar's line final. It is final once the cursor has come to rest below it.

A terminal emulator has a grid of fixed size, and cannot tell when a line is final. Unlike on a terminal,
a redraw here replaces its whole line.
"""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass

from isolate._text import printable

_CODE = re.compile(rb"\x1b\[([0-?]{0,40})([@-~])")
_COLOR = re.compile(rb"\x1b\[[0-9;]*m")  # dropped first, so that colored logs count as plain
_CUT_CODE = re.compile(rb"\x1b(?:\[[0-?]*)?\Z")
_BACKSPACES = re.compile(rb"(\x08+)")
_LONGEST = 1 << 16
_MOST_ROWS = 100


@dataclass(slots=True)
class _Row:
    data: bytes = b""
    is_bar: bool = False  # it was drawn in a way that allows drawing it again


class Lines:
    def __init__(self) -> None:
        self._rows, self._y = [_Row()], 0  # those that may still change, and the cursor's
        self._final: list[bytes] = []
        self._cut = b""  # the start of an escape code
        self._at_start = True  # so the next text replaces the row
        self._returned = self._drawn = False  # since the cursor came to this row
        self._came_up = False
        self._hidden = False  # the cursor, as by a display that redraws several plain lines

    def feed(self, data: bytes) -> str | None:
        """Return the lines that `data` makes final, without the last newline."""
        data, self._cut = self._cut + data, b""
        if b"\x1b" in data:
            if cut := _CUT_CODE.search(data[-42:]):
                data, self._cut = data[: -len(cut[0])], cut[0]
            *pieces, data = _CODE.split(_COLOR.sub(b"", data))
            for text, number, code in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
                self._write(text)
                self._obey(number, code)
        self._write(data)
        return self._take()

    def rest(self) -> str | None:
        """Return the lines above the cursor, now that it has stayed where it is."""
        if not self._hidden:
            self._release(self._y)
        return self._take()

    def completed(self) -> str | None:
        """Return those lines if they end with a full bar, so that later output elsewhere need not overtake it."""
        return self.rest() if self._y and b"100%" in self._rows[self._y - 1].data else None

    def end(self) -> str | None:
        self._rows = [row for row in self._rows if _text(row.data).strip()]
        self._release(len(self._rows))
        return self._take()

    def bars(self) -> list[str]:
        """Return the bars that are being drawn, outermost first."""
        texts = (_text(row.data[:1000]).strip() for row in self._rows if row.is_bar or self._returned)
        return [text for text in texts if text]

    def _write(self, data: bytes) -> None:
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n")
        first, newline, rest = data.partition(b"\n")
        self._draw(first)
        if not newline:
            return
        self._newline()
        if not (self._hidden or self._rows[self._y + 1 :] or b"\r" in rest or b"\b" in rest):
            plain, _, last = rest.rpartition(b"\n")
            if plain and not plain.isspace():  # the common case, which must be quick
                self._rows[self._y] = _Row()
                self._release(self._y)
                self._final.append(plain)
                rest = last
        *lines, last = rest.split(b"\n")
        for line in lines:
            self._draw(line)
            self._newline()
        self._draw(last)

    def _draw(self, data: bytes) -> None:
        first, *redraws = data.split(b"\r") if b"\r" in data else [data]
        self._put(first)
        for text in [text for text in redraws if text][-2:]:
            self._at_start = self._returned = True
            self._put(text)
        if data.endswith(b"\r"):
            self._at_start = self._returned = True

    def _put(self, data: bytes) -> None:
        if not data:
            return
        if self._at_start:
            if self._came_up or self._drawn:
                self._release(self._y)
            self._rows[self._y] = _Row(is_bar=self._returned or self._hidden)
            self._at_start, self._came_up, self._drawn = False, False, True
        row = self._rows[self._y]
        for piece in _BACKSPACES.split(data) if b"\b" in data else [data]:
            if piece.startswith(b"\b"):
                text = row.data.decode(errors="surrogateescape")
                row.data, row.is_bar = text[: -len(piece)].encode(errors="surrogateescape"), True
            else:
                row.data += piece
        if len(row.data) > _LONGEST:
            self._release(self._y)
            self._final.append(row.data)
            row.data = b""

    def _newline(self) -> None:
        row = self._rows[self._y]
        self._down()
        if self._y > _MOST_ROWS or not (row.is_bar or self._hidden or not row.data):
            self._release(self._y)

    def _down(self) -> None:
        if self._came_up:
            self._release(self._y)
        self._move_to(self._y + 1)
        self._came_up = False

    def _move_to(self, y: int) -> None:
        self._y, self._at_start, self._returned, self._drawn = y, True, False, False
        if y == len(self._rows):
            self._rows.append(_Row())

    def _obey(self, number: bytes, code: bytes) -> None:
        times = min(int(number), _MOST_ROWS) if number.isdigit() else 1
        if code in b"AF":
            self._move_to(max(self._y - times, 0))
            self._came_up = True
        elif code in b"BE":
            for _ in range(times):
                self._newline()
        elif code == b"G" and times <= 1:
            self._draw(b"\r")
        elif (code, number) == (b"K", b"2") or (code in b"JK" and number in b"0" and self._at_start):
            self._rows[self._y].data = b""
            if code == b"J":
                del self._rows[self._y + 1 :]
        elif number == b"?25":
            self._hidden = code == b"l"

    def _release(self, count: int) -> None:
        self._final += [row.data.rstrip() if row.is_bar else row.data for row in self._rows[:count]]
        self._rows, self._y = self._rows[count:] or [_Row()], max(self._y - count, 0)

    def _take(self) -> str | None:
        final, self._final = self._final, []
        return _text(b"\n".join(final)) if final else None


class Tail:
    """The last bytes that a trial wrote, by stream: a print must not be taken for part of a bar."""

    def __init__(self, size: int) -> None:
        self._size, self._held = size, 0
        self._pieces: deque[tuple[Hashable, bytes]] = deque()

    def add(self, stream: Hashable, data: bytes) -> None:
        self._pieces.append((stream, data := data[-self._size :]))
        self._held += len(data)
        while self._held - len(self._pieces[0][1]) >= self._size:
            self._held -= len(self._pieces.popleft()[1])

    def lines(self) -> list[str]:
        streams: defaultdict[Hashable, Lines] = defaultdict(Lines)
        texts = []
        for stream, data in self._pieces:
            if (text := streams[stream].feed(data)) is not None:
                texts += [*(lines.completed() for key, lines in streams.items() if key != stream), text]
        texts += [lines.end() for lines in streams.values()]
        return "\n".join(text for text in texts if text is not None).splitlines()


def _text(data: bytes) -> str:
    return printable(data.decode(errors="replace"))
