"""The numbers in a table of points, as spreadsheets in any locale write them.

Between semicolons a comma is a decimal comma, unless the file has decimal points. What could be read in two ways, and
what is plainly a number that no program would read, is refused.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

NUMBER = re.compile(r"\s*[-+\u2212]?[\d.,]*\d\.?([eE][-+]?\d+)?\s*")
_TOTAL = re.compile(r"(?i:(grand )?totals?):?")
_NO_VALUE = re.compile(r"|-|#[A-Z/0]+[!?A]|(?i:totals?|sum|mean|average):?|[\d.,eE+-]+\s+#.*")
_SIGN, _EXPONENT = r"[-+\u2212]?", r"[eE][-+]?\d+"
_WITH_COMMA = re.compile(rf"{_SIGN}\d+,\d+({_EXPONENT})?")
_WITH_POINT = re.compile(rf"{_SIGN}\d*\.\d+({_EXPONENT})?")
_SURELY_DECIMAL = re.compile(rf"{_SIGN}(0,\d+|\d+,\d+{_EXPONENT})")  # and no list, such as 64,32
_MAY_BE_THOUSANDS = re.compile(rf"{_SIGN}[1-9]\d{{0,2}}[.,]\d{{3}}")
_THOUSANDS = re.compile(
    rf"{_SIGN}[1-9]\d{{0,2}}(([\u00a0\u202f'\u2019]\d{{3}})+([.,]\d+)?|(\.\d{{3}})+,\d+|(,\d{{3}})+\.\d+|\.\d{{3}}(\.000)+"
    r"|(,\d\d)*([, ]\d{3})*[, ]000)"
)
_AS_JSON = "If it is meant as it is, write the points as JSON."


class BadLine(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


class Row(NamedTuple):
    line: int
    point: dict[str, str]


def clean(rows: list[Row], names: Collection[str], separator: str, say: Callable[[str], None]) -> None:
    """Give the numbers in those columns the spelling that programs read. Raises BadLine."""
    numeric = [name for name in names if _is_numeric(rows, name)]
    if rows[1:] and (total := next(filter(_TOTAL.fullmatch, rows[-1].point.values()), None)):
        raise BadLine(rows[-1].line, f"this row says {total!r}. Remove it. {_AS_JSON}")
    cells = [row.point[name] for row in rows for name in numeric]
    has_points = any(_WITH_POINT.fullmatch(cell) and not _MAY_BE_THOUSANDS.fullmatch(cell) for cell in cells)
    is_sure = any(map(_SURELY_DECIMAL.fullmatch, cells))
    reads_commas = separator == ";" and not has_points
    has_commas = reads_commas and any(map(_WITH_COMMA.fullmatch, cells))
    for name in numeric:
        for line, point in rows:
            cell = point[name]
            is_grouped = _THOUSANDS.fullmatch(cell) and not (
                reads_commas and is_sure and _WITH_COMMA.fullmatch(cell)
            )
            is_doubtful = "." in cell and reads_commas and (has_commas or cell.endswith(".000"))
            if is_grouped or is_doubtful:
                fix = "Write the number without that."
                raise BadLine(
                    line, f"{name} is {cell!r}, which may have a thousands separator. {fix} {_AS_JSON}"
                )
            if _SURELY_DECIMAL.fullmatch(cell) and not reads_commas:
                fix = (
                    "Write all numbers with a point, or all with a comma and semicolons between the columns."
                )
                raise BadLine(
                    line, f"{name} is {cell!r}, which seems to have a decimal comma. {fix} {_AS_JSON}"
                )
        _respell(rows, name, reads_commas, say)


def _is_numeric(rows: list[Row], name: str) -> bool:
    """Raises BadLine for a gap in a column of numbers."""
    others = [
        row
        for row in rows
        if not NUMBER.fullmatch(row.point[name]) and not _THOUSANDS.fullmatch(row.point[name])
    ]
    if 0 < len(others) < len(rows) and all(_NO_VALUE.fullmatch(row.point[name]) for row in others):
        line, point = others[0]
        raise BadLine(
            line,
            f"{name} is {point[name]!r} here, and a number in other rows. Mend or remove the row. {_AS_JSON}",
        )
    is_list = any(
        row.point[name].count(",") > 1 and not _THOUSANDS.fullmatch(row.point[name]) for row in rows
    )
    is_plain = any(
        _SURELY_DECIMAL.fullmatch(row.point[name]) for row in rows
    )  # even beside words such as "auto"
    return not is_list and (not others or is_plain)


def _respell(rows: list[Row], name: str, reads_commas: bool, say: Callable[[str], None]) -> None:
    with_comma = [row.point[name] for row in rows if reads_commas and _WITH_COMMA.fullmatch(row.point[name])]
    if with_comma and not any(map(_SURELY_DECIMAL.fullmatch, with_comma)):  # they may be lists of two
        say(f"{name}={with_comma[0]} is read as {with_comma[0].replace(',', '.')}. {_AS_JSON}")
    for _, point in rows:
        if NUMBER.fullmatch(cell := point[name]):
            point[name] = (cell.replace(",", ".") if with_comma else cell).replace("\u2212", "-")
