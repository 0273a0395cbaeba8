"""Points in a table, as a spreadsheet saves it or as people type it."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Iterator

from isolate._text import count

from .point_numbers import NUMBER, BadLine, Row

_Row = tuple[int, list[str]]  # its line, and its cells
_SEPARATORS = ",;\t|"
_MOST_ABOVE = 20


def points(text: str, placeholders: Collection[str]) -> tuple[list[Row], str]:
    """Return the rows, and the separator. The command's `placeholders` show where the header is."""
    lines = io.StringIO(text).readlines()
    separator, above = _find_header(lines, placeholders)
    # Typed with a space after each comma, or lined up in columns.
    is_padded = bool(lines and re.search(f" [{separator}]|[{separator}] |^ | $", lines[above]))
    (line, written), *rows = list(_rows(lines, above, separator, is_padded)) or [(0, [])]
    header = [_spelled_as(cell.strip(), placeholders) for cell in written]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise BadLine(line, f"two columns are called {twice[0]!r}")
    found = []
    _refuse_comments([line for line, _ in rows], lines)
    for line, cells in rows:
        if cells != written:  # two tables, one after the other
            cells = [cell.strip() if is_padded or NUMBER.fullmatch(cell) else cell for cell in cells]
            found.append(Row(line, _point(line, header, cells, separator)))
    return found, separator


def _refuse_comments(numbers: list[int], lines: list[str]) -> None:
    """A column may also hold colours or channels, in which case every row begins so."""
    marked = [number for number in numbers if re.match(r"\s*(#(?![A-Z/0]+[!?A])|//)", lines[number - 1])]
    if 0 < len(marked) < len(numbers):
        raise BadLine(
            marked[0],
            "this row looks commented out. To leave it out, begin it with # and a space. If it is a value, quote it.",
        )


def _point(line: int, header: list[str], cells: list[str], separator: str) -> dict[str, str]:
    width = max(at + 1 for at, name in enumerate(header) if name)
    if len(cells) < width or "".join(cells[width:]).strip():
        hint = f" Put a value that holds {separator!r} in double quotes." if len(cells) > width else ""
        if hint and len(cells) <= len(header):
            hint += " If it is a column of its own, give that a name."
        if hint and separator == "," and any(cell.strip() in ("0", "-0") for cell in cells[:-1]):
            hint += " If that is a decimal comma, write a point."
        raise BadLine(line, f"this row has {count(len(cells), 'value')}, and the header has {width}.{hint}")
    named = list(zip(header, cells, strict=False))
    if nameless := [cell for name, cell in named if cell.strip() and not name]:
        raise BadLine(line, f"{nameless[0]!r} is in a column that has no name")
    return {name: cell for name, cell in named if name}


def _spelled_as(name: str, placeholders: Collection[str]) -> str:
    alike = (each for each in placeholders if each.casefold() == name.casefold())
    return name if name in placeholders else next(alike, name)


def _find_header(lines: list[str], placeholders: Collection[str]) -> tuple[str, int]:
    """Return the separator, and how many lines come before the header, such as a title or `sep=;`."""

    def cells(line: str, separator: str) -> list[str]:
        return [] if _is_comment(line) else [cell.strip().strip('"') for cell in line.split(separator)]

    def named(line: str, separator: str) -> int:
        return sum(_spelled_as(cell, placeholders) in placeholders for cell in cells(line, separator))

    for above, line in enumerate(lines[: _MOST_ABOVE + 1]):
        separator = max(_SEPARATORS, key=lambda separator: named(line, separator))
        if named(line, separator):
            for number, title in enumerate(lines[:above], 1):
                filled = list(filter(None, cells(title, separator)))
                if len(filled) >= named(line, separator) and any(map(NUMBER.fullmatch, filled)):
                    raise BadLine(
                        number, f"this looks like a point, but the header is below it, in line {above + 1}"
                    )
            return separator, above
    for number, line in enumerate(lines[: _MOST_ABOVE + 1], 1):
        if len(line.split()) > 1 and named(line, " ") >= len(line.split()) / 2:
            raise BadLine(
                number, "the columns are separated by spaces. Separate them with commas, semicolons or tabs."
            )
    return ",", 0


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("# ")


def _rows(lines: list[str], above: int, separator: str, is_padded: bool) -> Iterator[_Row]:
    if is_padded:
        lines = [re.sub(f'" +(?=[{separator}]|$)', '"', line) for line in lines]
    reader = csv.reader(lines[above:], delimiter=separator, skipinitialspace=is_padded, strict=True)
    line = above + 1
    try:
        for cells in reader:
            if "".join(cells).strip() and not _is_comment(lines[line - 1]):
                yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise BadLine(line, f"{error}. Look for a quote that does not close.") from None
