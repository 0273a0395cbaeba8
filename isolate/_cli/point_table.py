"""Points in a table, as a spreadsheet saves it or as people type it."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Iterator

from isolate._text import count

_Row = tuple[int, list[str]]  # its line, and its cells
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d\.?([eE][-+]?\d+)?\s*")
_NO_VALUE = re.compile(r"|-|#[A-Z/0]+[!?A]|(?i:totals?|sum|mean|average):?")  # in a column of numbers
_SEPARATORS = ",;\t|"
_MOST_ABOVE = 20


class BadLine(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def points(text: str, placeholders: Collection[str]) -> list[tuple[int, dict[str, str]]]:
    """Return each row's line and point. The command's `placeholders` show where the header is."""
    lines = io.StringIO(text).readlines()
    separator, above = _find_header(lines, placeholders)
    # Typed with a space after each comma, or lined up in columns.
    is_padded = bool(lines and re.search(f" [{separator}]|[{separator}] |^ | $", lines[above]))
    rows = _rows(lines, above, separator, is_padded)
    line, written = next(rows, (0, []))
    header = [_spelled_as(cell.strip(), placeholders) for cell in written]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise BadLine(line, f"two columns are called {twice[0]!r}")
    found = []
    for line, cells in rows:
        if cells != written:  # two tables, one after the other
            cells = [cell.strip() if is_padded or _NUMBER.fullmatch(cell) else cell for cell in cells]
            found.append((line, _point(line, header, cells, separator)))
    for name in filter(None, header):
        gaps = [(line, point[name]) for line, point in found if not _NUMBER.fullmatch(point[name])]
        if 0 < len(gaps) < len(found) and all(_NO_VALUE.fullmatch(cell) for _, cell in gaps):
            raise BadLine(
                gaps[0][0],
                f"{name} is {gaps[0][1]!r} here, and a number in other rows. Fill it in or remove the row. "
                "If it is meant, write the points as JSON.",
            )
    return found


def _point(line: int, header: list[str], cells: list[str], separator: str) -> dict[str, str]:
    width = max(at + 1 for at, name in enumerate(header) if name)
    if len(cells) < width or "".join(cells[width:]).strip():
        hint = f" Put a value that holds {separator!r} in double quotes." if len(cells) > width else ""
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
                if len(filled) >= named(line, separator) and any(map(_NUMBER.fullmatch, filled)):
                    raise BadLine(
                        number, f"this looks like a point, but the header is below it, in line {above + 1}"
                    )
            return separator, above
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
