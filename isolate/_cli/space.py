"""What `--search` is given."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from isolate._api.sampling import Interval
from isolate._text import suggestion

from .written_points import axis

Dimension = Interval | Sequence[int] | Sequence[str]
_KINDS = ("uniform", "loguniform", "randint")
_CALL = re.compile(r"\s*([A-Za-z_][\w.]*)\s*\((.*)", re.DOTALL)
_FORMS = "Write uniform(a,b), loguniform(a,b), randint(a,b), or values with commas between them."


def dimension(text: str) -> tuple[str, Dimension]:
    """Read `name=loguniform(1e-4,1e-1)`, or a list as for `--grid`."""
    name, equals, rest = (part.strip() for part in text.partition("="))
    if not name or not equals:
        raise ValueError(f"write it as name=loguniform(a,b) or name=value,value; got {text!r}")
    if call := _CALL.match(rest):
        if call[1] in _KINDS:
            return name, _distribution(call[1], call[2], text)
        hint = suggestion(call[1], _KINDS)
        raise ValueError(
            f"{name}: {call[1]!r} is no distribution.{hint} {_FORMS} Put a value with brackets in double quotes."
        )
    if rest.startswith("["):
        raise ValueError(f"{name} takes no brackets. {_FORMS} Put a value that has some in double quotes.")
    name, values = axis(text)
    if len(values) == 1 and re.fullmatch(r"(log)?uniform.*|randint.*|[\d.e-]+(:|\.\.)[\d.:e-]+", rest):
        raise ValueError(f"{name} would be the text {rest!r} in every trial. {_FORMS}")
    return name, values


def _distribution(kind: str, arguments: str, text: str) -> Dimension:
    number = int if kind == "randint" else float
    try:
        low, high = map(number, arguments.removesuffix(")").split(","))
    except ValueError:
        low = high = math.nan
    if not arguments.endswith(")") or not math.isfinite(high - low):
        numbers = "whole numbers" if kind == "randint" else "numbers"
        raise ValueError(f"{kind} takes two {numbers}, as in {kind}(1,10); got {text!r}")
    if low > high:
        raise ValueError(f"the lower end comes first: {text!r}")
    if kind == "loguniform" and low <= 0:
        raise ValueError(
            f"loguniform takes the ends themselves, above 0, as in loguniform(1e-4,1e-1); got {text!r}"
        )
    return range(int(low), int(high) + 1) if kind == "randint" else Interval(low, high, kind == "loguniform")
