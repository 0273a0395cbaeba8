"""Noticing grids that are written for scikit-learn, and mean something else here.

They are not read as scikit-learn would: a list or a distribution may well be meant as one value.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from isolate._errors import warn
from isolate._state.text.code import nested, underlying

_DISTRIBUTION_METHODS = {"rvs", "pdf", "logpdf", "pmf", "logpmf", "cdf", "ppf", "sf", "interval"}
_LISTS = (
    "Each dict in a list is one point, so {name}={value!r:.60} is passed whole. If these are scikit-learn's "
    "grids, pass sklearn.model_selection.ParameterGrid(grid)."
)


def review(fn: Callable[..., Any], grid: Any) -> str | None:
    """Warn if the grid is probably misread. If it only may be, return a hint for when trials fail."""
    if isinstance(grid, Mapping):
        _review_distributions(fn, grid)
    elif isinstance(grid, (list, tuple)) and all(map(_could_be_grid, grid)) and any(grid):
        _review_distributions(fn, {name: value for part in grid for name, value in part.items()})
        lists = {name: value for part in grid for name, value in part.items() if not _is_distribution(value)}
        takes = {name: _takes(fn, name) for name in lists}
        single = [name for name in lists if takes[name] == "one"]
        if not single and (not lists or "many" in takes.values()):
            return None
        name = (single or list(lists))[0]
        text = _LISTS.format(name=name, value=lists[name])
        if not single and not _has_their_shape(grid):
            return text
        warn(f"{text} If they are meant as they are, pass iter(grid).")
    return None


def _review_distributions(fn: Callable[..., Any], grid: Mapping[Any, Any]) -> None:
    entry = underlying(fn)
    used = {name for code in nested(entry.__code__) for name in code.co_names} if entry else set()
    for name, value in grid.items():
        if _is_distribution(value) and (_takes(fn, name) == "one" or not used & _DISTRIBUTION_METHODS):
            return warn(
                f"{name!r} is a distribution, and a grid does not sample it: the trial gets the distribution "
                "itself. To sample, pass isolate.sample(grid, 20). If it is "
                f"meant as it is, pass it as fixed={{{name!r}: ...}}."
            )


def _is_distribution(value: Any) -> bool:
    return callable(getattr(type(value), "rvs", None))


def _could_be_grid(part: Any) -> bool:
    return isinstance(part, dict) and all(
        isinstance(value, (list, range)) or getattr(value, "ndim", None) == 1 or _is_distribution(value)
        for value in part.values()
    )


def _has_their_shape(grid: Sequence[dict[Any, Any]]) -> bool:
    """Their grids wrap a constant, such as `"kernel": ["rbf"]`, beside the axes. Real lists vary in length."""
    lengths: dict[Any, set[int]] = {}
    for part in grid:
        for name, value in part.items():
            lengths.setdefault(name, set()).add(0 if _is_distribution(value) else len(value))
    return {1} in lengths.values() and any(max(found) > 1 for found in lengths.values())


def _takes(fn: Callable[..., Any], name: Any) -> str | None:
    """Tell from its annotation or default whether a parameter takes "one" value or "many"."""
    try:
        parameter = inspect.signature(fn).parameters[name]
    except (ValueError, KeyError):
        return None
    written = parameter.annotation
    text = written.__name__ if type(written) is type else str(written)
    if re.search(r"list|tuple|sequence|iterable|collection|array|tensor", text, re.IGNORECASE):
        return "many"
    if isinstance(parameter.default, (list, tuple)):
        return "many"
    scalar = re.search(r"\b(int|float|str|bool)\b", text) or isinstance(parameter.default, (int, float, str))
    return "one" if scalar else None
