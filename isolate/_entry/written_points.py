"""Points as people write them: after `--grid`, in a spreadsheet, as JSON, or as a list of commands."""

from __future__ import annotations

import csv
import io
import json
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from .._command import shell_lines
from .._text import brief, count
from .grid import expand, read_whole

Points = list[tuple[str, dict[str, Any]]]  # each after the words that say where it is written
_Row = tuple[int, list[str]]  # its line, and its cells
_VALUE = re.compile(r""" *(?:"((?:[^"]|"")*)"|'([^']*,[^']*)') *(?:,|\Z)|([^,]*)(?:,|\Z)""")
_NUMBER = re.compile(r"\s*[-+]?[\d.]+([eE][-+]?\d+)?\s*")
_SEPARATORS = ",;\t|"


def axis(text: str) -> tuple[str, list[str]]:
    """Read `name=a,b,"c,d"`."""
    name, equals, rest = text.partition("=")
    if not name.strip() or not equals:
        raise ValueError(f"write it as name=value,value; got {text!r}")
    values: list[str] = []
    for match in _VALUE.finditer(rest):
        double, single, plain = match.groups()
        if plain is None:
            values.append(single or double.replace('""', '"'))
        else:
            values.append(_unquoted(plain.lstrip(" ") if values else plain, name))
        if not match[0].endswith(","):
            break
    return name.strip(), values


def _unquoted(value: str, name: str) -> str:
    if not value:
        raise ValueError(f'{name} has an empty value: remove the spare comma, or write "" if it is meant')
    if value.startswith('"'):
        raise ValueError(f"the quote in {name}'s value {value!r} does not close at the value's end")
    if sum(map(value.count, "([{")) > sum(map(value.count, ")]}")):
        raise ValueError(
            f"a comma ends {name}'s value {value!r} inside its brackets. Put such a value in double quotes, "
            f"""as in --grid '{name}="[1,2]","[3,4]"'"""
        )
    return value


def commands_in(path: str) -> Points:
    points = [
        (f"{_name(path)}, line {number}", {"command": line})
        for number, line in shell_lines.lines_of(_read(path))
    ]
    if not points:
        raise ValueError(f"{_name(path)} has no commands")
    return points


def points_in(path: str, placeholders: Collection[str]) -> Points:
    """Read CSV or JSON. The command's `placeholders` show where a table's header is."""
    text, name = _read(path), _name(path)
    is_json = path.endswith((".json", ".jsonl")) or text.lstrip().startswith(("[", "{"))
    points = list(_json_points(text, name) if is_json else _table_points(text, name, placeholders))
    if not points:
        raise ValueError(
            f"{name} has no points" + ("" if is_json else ": it needs a header, and a row for each")
        )
    return points


def _name(path: str) -> str:
    return "standard input" if path == "-" else path


def _read(path: str) -> str:
    try:
        text = (sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()).decode("utf-8-sig")
    except OSError as error:
        raise ValueError(f"{_name(path)} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise ValueError(
            f"{_name(path)}, line {line}: this is not UTF-8 text (byte {error.object[error.start]:#04x}). "
            'Save it as UTF-8; a spreadsheet calls that "CSV UTF-8".'
        ) from None
    text = io.StringIO(text, newline=None).read()
    if stray := re.search(r"[\0\x1a\ufeff]", text):
        line = text.count("\n", 0, stray.start()) + 1
        raise ValueError(
            f"{_name(path)}, line {line}: {stray[0]!r} is not text. Save the file as UTF-8, without it."
        )
    return text


def _json_points(text: str, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Read a list of points, a point on each line, or one object of axes."""
    documents, position, line = [], 0, 1
    while start := re.compile(r"\S").search(text, position):
        line += text.count("\n", position, start.start())
        try:
            document, position = json.JSONDecoder().raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{name}, line {error.lineno}: this is not JSON: {error.msg}") from None
        documents.append((f"{name}, line {line}", document))
        line += text.count("\n", start.start(), position)
    if len(documents) == 1 and not name.endswith(".jsonl"):
        whole = documents[0][1]
        listed = read_whole(expand(whole)) if isinstance(whole, (list, dict)) else [whole]
        documents = [(f"{name}, point {number}", point) for number, point in enumerate(listed, 1)]
    for where, point in documents:
        if not isinstance(point, dict):
            raise ValueError(f'{where}: a point is an object, such as {{"lr": 0.1}}; got {brief(point)}')
        # In JSON's own spelling: `true`, not Python's `True`.
        yield (
            where,
            {
                key: value if type(value) in (str, int, float) else json.dumps(value, ensure_ascii=False)
                for key, value in point.items()
            },
        )


def _table_points(
    text: str, name: str, placeholders: Collection[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    separator, first = _find_header(text, placeholders)
    lines = io.StringIO(text).readlines()[first:]
    # Typed by hand with a space after each comma, or lined up in columns.
    is_padded = bool(lines and re.search(f" [{separator}]|[{separator}] |^ | $", lines[0]))
    rows = _rows(lines, first, separator, is_padded, name)
    line, header = next(rows, (0, []))
    header = [cell.strip() for cell in header]
    if twice := next((cell for cell in header if cell and header.count(cell) > 1), None):
        raise ValueError(f"{name}, line {line}: two columns are called {twice!r}")
    width = max((at + 1 for at, cell in enumerate(header) if cell), default=0)
    for line, cells in rows:
        where = f"{name}, line {line}"
        if [cell.strip() for cell in cells] == header:  # two tables, one after the other
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            hint = f" Put a value that holds {separator!r} in double quotes." if len(cells) > width else ""
            raise ValueError(
                f"{where}: this row has {count(len(cells), 'value')}, and the header has {width}.{hint}"
            )
        if nameless := next(
            (cell for key, cell in zip(header, cells, strict=False) if cell.strip() and not key), None
        ):
            raise ValueError(f"{where}: {nameless!r} is in a column that has no name")
        cells = [cell.strip() if is_padded or _NUMBER.fullmatch(cell) else cell for cell in cells]
        yield where, {key: cell for key, cell in zip(header, cells, strict=False) if key}


def _find_header(text: str, placeholders: Collection[str]) -> tuple[str, int]:
    """Return the separator, and how many lines come before the header, such as a title or `sep=;`."""
    best = 0, ",", 0
    for number, line in enumerate(text.split("\n", 20)[:20]):
        for separator in _SEPARATORS:
            named = {cell.strip().strip('"') for cell in line.split(separator)}.intersection(placeholders)
            best = max(best, (len(named), separator, number), key=lambda each: each[0])
        if best[0]:
            break
    return best[1:]


def _rows(lines: list[str], skipped: int, separator: str, is_padded: bool, name: str) -> Iterator[_Row]:
    if is_padded:
        lines = [re.sub(f'" +(?=[{separator}]|$)', '"', line) for line in lines]
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=is_padded, strict=True), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) and not lines[line - 1].lstrip().startswith("# "):
                yield skipped + line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{name}, line {skipped + line}: {error}. Look for a quote that does not close."
        ) from None
