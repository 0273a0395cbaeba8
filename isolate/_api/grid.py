"""Turning a grid into points, and a point into a call."""

from __future__ import annotations

import copy
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, Sized
from typing import Any, NamedTuple

from isolate._external import External
from isolate._state.text.code import name_of
from isolate._store.inputs.anatomy import SCALARS, is_config
from isolate._text import brief, suggestion

MOST_POINTS = 2_000_000  # in one `map`, which keeps a point and a Trial for each


class Grid(NamedTuple):
    points: Iterable[Any]
    total: int | None
    constants: dict[str, Any]  # the same object in every point, so it can be sent once


def expand(grid: Any) -> Grid:
    if isinstance(grid, (str, bytes)):
        raise TypeError(f"param_grid is the string {grid!r:.40}; for a single point, write [{grid!r:.40}]")
    if isinstance(grid, Mapping):
        return _product(grid)
    if hasattr(grid, "itertuples"):  # a DataFrame; unlike iterrows this keeps each column's type
        names = list(grid.columns)
        if len(set(names)) < len(names):
            raise ValueError(f"the DataFrame's columns must have distinct names; got {names}")
        rows = grid.itertuples(index=False, name=None)
        return Grid((dict(zip(names, row, strict=True)) for row in rows), len(grid), {})
    try:
        points = iter(grid)
    except TypeError:
        kind = type(grid).__name__
        raise TypeError(
            f"param_grid must be a mapping of axes or an iterable of points; got {kind}"
        ) from None
    if not isinstance(grid, (list, tuple, range)):
        points = map(_as_it_is_now, points)
    return Grid(points, length(grid) if isinstance(grid, Sized) else None, {})


def read_whole(grid: Grid) -> list[Any]:
    """Return the points, unless there are too many to hold."""
    if (grid.total or 0) <= MOST_POINTS:
        points = list(itertools.islice(grid.points, MOST_POINTS + 1))
        if len(points) <= MOST_POINTS:
            return points
        points.clear()  # the traceback would keep them
    found = f"has {grid.total:,}" if grid.total else "has more, or no end"
    raise ValueError(
        f"map() holds the whole grid and every result, so it takes up to {MOST_POINTS:,} points. "
        f"This grid {found}: use imap(), which reads it as it goes."
    )


def length(values: Sized) -> int:
    if isinstance(values, range) and values:  # len() overflows
        return (values[-1] - values[0]) // values.step + 1
    return len(values)


def _as_it_is_now(value: Any, depth: int = 5) -> Any:
    """Copy a point's containers, though not its data: a generator may change one config and yield it again."""
    if type(value) in SCALARS:
        return value
    if type(value) is dict and SCALARS.issuperset(map(type, value.values())):
        return value.copy()
    if depth and type(value) is list:
        return [_as_it_is_now(item, depth - 1) for item in value]
    if depth and (isinstance(value, dict) or is_config(value)):
        value = copy.copy(value)
        fields = value if isinstance(value, dict) else vars(value)
        for key in list(fields):
            if (item := _as_it_is_now(fields[key], depth - 1)) is not fields[key]:
                fields[key] = item
    return value


def _product(grid: Mapping[Any, Any]) -> Grid:
    axes, constants = axes_of(grid)
    points = (dict(zip(axes, values, strict=True)) for values in _combinations(list(axes.values())))
    return Grid(points, math.prod(map(length, axes.values())), constants)


def axes_of(grid: Mapping[Any, Any]) -> tuple[dict[Any, Sequence[Any]], dict[Any, Any]]:
    """Return the values that each name can have, and apart from those the constants."""
    axes: dict[Any, Sequence[Any]] = {}
    constants = {}
    matrices = {len(value): name for name, value in grid.items() if (_dimensions(value) or 0) > 1}
    for name, value in grid.items():
        if isinstance(value, (Set, Iterator)) or type(value).__name__ == "dict_values":
            fix = (
                "sorted(...), since a set has no order"
                if isinstance(value, (set, frozenset))
                else "list(...)"
            )
            raise TypeError(f"axis {name!r} is a {type(value).__name__}: wrap it in {fix}")
        if _is_wandbs(value):
            raise ValueError(
                f"{name!r} is {brief(value)}, as in a W&B sweep, and here a dict is one value. Write an axis as "
                'the list of its "values" alone. If the dict is meant as it is, put it in a list.'
            )
        if _dimensions(value) == 1:
            if len(value) in matrices:
                other = matrices[len(value)]
                raise ValueError(
                    f"{name!r} has one entry for each row of {other!r}, so it looks like data, not an axis. "
                    f"Pass both as fixed={{{other!r}: ..., {name!r}: ...}}; if it is an axis, make it a list."
                )
            value = value.numpy() if not hasattr(value, "tolist") and hasattr(value, "numpy") else value
            value = list(value) if getattr(value.dtype, "kind", "") in ("M", "m") else value.tolist()
        if not isinstance(value, (list, tuple, range)):
            axes[name], constants[name] = [value], value
        elif not value:
            raise ValueError(
                f"axis {name!r} is empty, so the grid has no points. For an empty value, write [[]]"
            )
        else:
            axes[name] = value if isinstance(value, range) else tuple(value)
    return axes, constants


def _is_wandbs(value: Any, depth: int = 2) -> bool:
    """Tell one of W&B's parameters, or the dict of them all."""
    if not isinstance(value, Mapping) or not depth:
        return False
    if isinstance(value.get("values"), (list, tuple)):
        return value.keys() <= {"values", "distribution", "probabilities"}
    is_all = all(isinstance(each, Mapping) for each in value.values())
    return value.keys() >= {"distribution", "min", "max"} or (
        is_all and any(_is_wandbs(each, depth - 1) for each in value.values())
    )


def _combinations(axes: list[Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
    """Do as `itertools.product`, which would first make a tuple of a huge range."""
    huge = next((at for at, axis in enumerate(axes) if length(axis) > MOST_POINTS), None)
    if huge is None:
        yield from itertools.product(*axes)
        return
    for before in itertools.product(*axes[:huge]):
        for value in axes[huge]:
            yield from ((*before, value, *after) for after in _combinations(axes[huge + 1 :]))


def _dimensions(value: Any) -> int | None:
    dimensions = getattr(value, "ndim", None)
    sparse = hasattr(value, "nnz")  # len() is an error on these
    return dimensions if isinstance(dimensions, int) and not sparse else None


class CallBinder:
    """Decides how `fn` takes a point, and refuses a point that it cannot take."""

    def __init__(self, fn: Callable[..., Any], fixed: Mapping[str, Any], unpack: bool | None) -> None:
        if not callable(fn):
            raise TypeError(f"the first argument must be the function to run; got {type(fn).__name__}")
        if inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
            raise TypeError(f"{name_of(fn)}() must return its value: it cannot be async or a generator")
        self._name, self._fixed, self._unpack = name_of(fn), fixed, unpack
        self._command = fn if isinstance(fn, External) else None
        if self._command:
            self._command.forget_points()
        self._checked: dict[tuple[Any, ...] | None, bool] = {}
        self._signature: inspect.Signature | None = None
        try:
            self._signature = inspect.signature(fn)
        except ValueError:  # some built-ins have none
            return
        # A decorator may supply some arguments itself, so then only names are taken from what it wraps.
        self._wrapped = hasattr(fn, "__wrapped__")

    def takes_keywords(self, point: Any) -> bool:
        keys = tuple(point) if isinstance(point, Mapping) else None
        if keys is None and self._command:
            raise TypeError(f"a command's point maps its placeholders to values; got {brief(point)}")
        if keys not in self._checked:
            if keys is None and self._unpack:
                raise TypeError(f"unpack=True needs each point to be a mapping; got {type(point).__name__}")
            as_keywords = keys is not None and bool(self._command or self._guess(keys))
            self._check(keys if as_keywords else None)
            self._checked[keys] = as_keywords
        if self._command:
            self._command.check({**self._fixed, **point})
        return self._checked[keys]

    def _names(self) -> list[str]:
        parameters = self._signature.parameters.values() if self._signature else ()
        return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]

    def _guess(self, keys: tuple[Any, ...]) -> bool:
        if self._unpack is not None or self._signature is None:
            return bool(self._unpack)
        if any(key in self._names() for key in keys):
            return True
        try:
            self._signature.bind(None, **self._fixed)
        except TypeError:  # it cannot take one argument, so keywords are what was meant
            return True
        return False

    def _check(self, keys: tuple[Any, ...] | None) -> None:
        if both := [key for key in keys or () if key in self._fixed]:
            raise TypeError(f"{both[0]!r} is both in the grid and in fixed=")
        if self._signature is None:
            return
        keywords = dict.fromkeys([*(keys or ()), *self._fixed])
        if not any(p.kind is p.VAR_KEYWORD for p in self._signature.parameters.values()):
            for key in keywords:
                if key not in self._names():
                    hint = suggestion(str(key), self._names()) or f" It takes {self._signature}."
                    raise TypeError(f"{self._name}() has no parameter {key!r}.{hint}")
        bind = self._signature.bind_partial if self._wrapped else self._signature.bind
        try:
            bind(*([None] if keys is None else []), **keywords)
        except TypeError as error:
            how = "as its single argument" if keys is None else "as keywords"
            raise TypeError(f"{self._name}{self._signature} cannot take a point {how}: {error}") from None
