"""Points as people write them: after `--grid`, in a spreadsheet, as JSON, or as a list of commands."""

from __future__ import annotations

import io
import json
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from isolate._api.grid import expand, read_whole
from isolate._commands import placeholders, shell_lines
from isolate._notes import Note
from isolate._text import brief, escaped, listing

from . import point_numbers, point_table

Points = list[tuple[str, dict[str, Any]]]  # each after the words that say where it is written
_VALUE = re.compile(r""" *(?:"((?:[^"]|"")*)"|'([^']*,[^']*)') *(?:,|\Z)|([^,]*)(?:,|\Z)""")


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
    if re.match(r"(uniform|loguniform|randint)\(", value):
        raise ValueError(f"a grid samples nothing: give {name} to --search, with --trials")
    if sum(map(value.count, "([{")) > sum(map(value.count, ")]}")):
        raise ValueError(
            f"a comma ends {name}'s value {value!r} inside its brackets. Put such a value in double quotes, "
            f"""as in --grid '{name}="[1,2]","[3,4]"'"""
        )
    return value


def commands_in(path: str) -> Points:
    text = _read(path)
    points = [
        (f"{_name(path)}, line {number}", {"command": line}) for number, line in shell_lines.lines_of(text)
    ]
    if not points:
        raise ValueError(f"{_name(path)} has no commands")
    shell_lines.check_all(((where, point["command"]) for where, point in points), text.startswith("#!"))
    return points


def points_in(
    path: str, words: Sequence[str], metrics: Collection[str], say: Callable[[str], None]
) -> Points:
    """Read CSV or JSON, for a command with these `words`. Its placeholders show where a table's header is."""
    text, name = _read(path), _name(path)
    used, spread = placeholders.in_braces(words), placeholders.spread_in(words)
    is_json = path.endswith((".json", ".jsonl")) or text.lstrip().startswith(("[", "{"))
    if is_json:
        points = list(_json_points(text, name, spread))
    else:
        try:
            rows, separator = point_table.points(text, used)
            plain = [each for each in used if rows and each in rows[0].point and each not in spread]
            point_numbers.clean(rows, plain, separator, lambda text: say(f"{name}: {text}"))
        except point_numbers.BadLine as error:
            raise ValueError(f"{name}, {error}") from None
        points = [(f"{name}, line {line}", dict(point)) for line, point in rows]
    if not points:
        raise ValueError(
            f"{name} has no points" + ("" if is_json else ": it needs a header, and a row for each")
        )
    _mark_notes(points, used, metrics, lambda text: say(f"{name}: {text}"))
    return points


def _mark_notes(
    points: Points, used: Collection[str], metrics: Collection[str], say: Callable[[str], None]
) -> None:
    """A column that the command does not use is a remark, unless only that tells two rows apart."""
    unused = list(dict.fromkeys(name for _, point in points for name in point if name not in used))
    first: dict[str, tuple[str, dict[str, Any]]] = {}  # by what the command gets
    for where, point in points if unused else ():
        earlier, other = first.setdefault(repr([point.get(name) for name in used]), (where, point))
        if differing := [name for name in unused if point.get(name) != other.get(name)]:
            raise ValueError(
                f"{where}: the parameter {differing[0]!r} would not reach the program, and only that tells this "
                f"point from {earlier.rpartition(', ')[2]}. The command has no {{{differing[0]}}}."
            )
    for _, point in points:
        point.update((name, Note(point[name])) for name in unused if name in point)
        for name in [name for name in unused if name in metrics and name in point]:
            point[f"remark_{name}"] = point.pop(name)  # or an earlier sweep's score would pass for this one's
    if unused:
        verb = "are each" if unused[1:] else "is"
        say(f"the command does not use {listing(unused)}, which {verb} kept only as a remark.")


def _name(path: str) -> str:
    return "standard input" if path == "-" else escaped(path)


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


def _json_points(text: str, name: str, spread: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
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
        try:
            _refuse_other_layouts(whole)
            listed = read_whole(expand(whole)) if isinstance(whole, (list, dict)) else [whole]
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        documents = [(f"{name}, point {number}", point) for number, point in enumerate(listed, 1)]
    for where, point in documents:
        if not isinstance(point, dict):
            raise ValueError(f'{where}: a point is an object, such as {{"lr": 0.1}}; got {brief(point)}')
        yield where, {key: value if key in spread else _as_written(value) for key, value in point.items()}


def _refuse_other_layouts(whole: Any) -> None:
    """In an object of axes, W&B describes a parameter by an object, and so does pandas a column."""
    objects = (
        {name: each for name, each in whole.items() if isinstance(each, dict)}
        if isinstance(whole, dict)
        else {}
    )
    for name, each in objects.items():
        if len(objects) == len(whole) or each.keys() & {"value", "values"} or each.keys() >= {"min", "max"}:
            raise ValueError(
                f"{name} is {brief(each)}, as in a W&B sweep or pandas' to_json(). Write an axis as the list of its "
                '"values" alone, or use orient="records". If the object is meant as it is, put it in a list.'
            )


def _as_written(value: Any) -> Any:
    """A program gets `true`, not Python's `True`."""
    return value if type(value) in (str, int, float) else json.dumps(value, ensure_ascii=False)
