"""What a trial changes in the values that it was given. Those are its own copies, so the change is lost.

Each value is looked at before the trial and after it, as deep as a budget allows. The caller says which values,
and decides whether a change matters (`lost_writes.py`). What counts as a change depends on what a part is within:

- Data (containers, bags of settings, the user's objects): any change to an item, an attribute, an array, an
  iterator or a random generator.
- A model (whatever can be fitted or has weights): only that it was trained, or that it drew random numbers.
- Any other object of a library's: only that it drew random numbers.

A value's parts are its items or its attributes. An object that is met twice is looked at once. A value that cannot
be looked at is passed over, since watching must never fail a trial.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

from isolate._backend import Backend
from isolate._state.pickles import arrays, functions, pickling
from isolate._state.values import MISSING, SCALARS, attributes, is_namespace
from isolate._system import origins
from isolate._text import MIB
from isolate._workers.wire.changes import Change, ChangeKind, Target

_DEEPEST = 8
_DEEPEST_IN_LIBRARY = 3
_MOST_ITEMS = 1000  # of a sequence, that are looked into
_MOST_CHANGES = 50  # of one target
_CONTAINERS = (dict, list, tuple, set, deque)
_Path = tuple[Any, ...]
_Found = tuple[_Path, ChangeKind]
_Within = Literal["data", "model", "library"]


class _Root(NamedTuple):
    number: int
    target: Target
    value: Any
    before: _Before | None


class Watch:
    def __init__(
        self,
        targets: Sequence[Target],
        given: Mapping[str, Any],
        backends: Sequence[Backend],
        skipped: set[int],
    ) -> None:
        """`given` has the call's "function", "args" and "kwargs". Generators in `skipped` are the trial's own."""
        self._given = given
        self._backends = backends
        self._seen = set(skipped)
        self._roots: list[_Root] = []
        for number, target in enumerate(targets):
            self._objects_left = 20_000 if target.is_thorough else 300
            self._bytes_left = sys.maxsize if target.is_thorough else MIB
            with contextlib.suppress(Exception):  # a module that the trial has yet to import, say
                value = self._value(target)
                self._roots.append(_Root(number, target, value, self._look(value, _DEEPEST, "data")))

    def changes(self) -> tuple[Change, ...]:
        found = []
        for root in self._roots:
            with contextlib.suppress(Exception):
                if not _is_same(root.value, self._value(root.target)):
                    found.append(Change(root.number, (), "set"))
                elif root.before:
                    first = dict.fromkeys(itertools.islice(root.before.changes(()), _MOST_CHANGES))
                    found += [Change(root.number, path, how) for path, how in first]
        return tuple(found)

    def _value(self, target: Target) -> Any:
        if target.holder == "module":
            namespace = functions.namespaces.get(target.module) or vars(sys.modules[target.module])
            return namespace.get(target.name, MISSING)
        if target.holder == "cell":
            return functions.cells[target.cell, target.name].cell_contents
        given = self._given
        if target.is_in_batch:
            given = dict(zip(("function", "args", "kwargs"), given["function"].items[0], strict=True))
        if target.holder == "args":
            return given["args"][target.position]
        if target.holder == "kwargs":
            return given["kwargs"][target.name]
        return _unwrapped(given["function"]) if target.is_wrapped else given["function"]

    def _look(self, value: Any, depth: int, within: _Within) -> _Before | None:
        """Return how the value is now; None if it cannot change, or is not to be watched."""
        kind = type(value)
        if kind in SCALARS or id(value) in self._seen or not depth or self._objects_left <= 0:
            return None
        if issubclass(kind, (FunctionType, ModuleType)) or (issubclass(kind, type) and not _is_own(value)):
            return None
        self._seen.add(id(value))
        self._objects_left -= 1
        if any(backend.is_generator(value) for backend in self._backends):
            state = functools.partial(pickling.dumps, value, self._backends)
            return _State(state, "drawn" if within == "data" else "drawn by a library")
        if hasattr(kind, "__array__") and hasattr(kind, "shape"):
            return None if within == "library" else self._look_at_array(value, within)
        if kind.__module__ == "itertools" or kind.__name__.endswith("iterator"):
            return _State(functools.partial(_position, value), "advanced") if within == "data" else None
        return self._look_at_parts(value, depth, within)

    def _look_at_parts(self, value: Any, depth: int, within: _Within) -> _Parts:
        if within == "data":
            if any(hasattr(type(value), name) for name in ("fit", "state_dict", "set_weights")):
                within = "model"
            elif not _is_data(value):
                within, depth = "library", min(depth, _DEEPEST_IN_LIBRARY)
        before = _Parts(value, within)
        for key, part in before.parts.items():
            if self._objects_left <= 0:
                break
            if type(part) not in SCALARS and (inner := self._look(part, depth - 1, within)):
                before.inner[key] = inner
        return before

    def _look_at_array(self, value: Any, within: _Within) -> _Before | None:
        self._bytes_left -= 8 * math.prod(value.shape)
        if self._bytes_left < 0 or arrays.is_shared(value):
            return None
        if hasattr(value, "columns") and hasattr(value, "iloc"):
            return _Table(value)
        return _State(functools.partial(_checksum, value), "trained" if within == "model" else "filled")


class _Before:
    """A value as it was before the trial."""

    def changes(self, path: _Path) -> Iterator[_Found]:
        raise NotImplementedError


class _State(_Before):
    """A value that changes as a whole, whenever `read` gives something else."""

    def __init__(self, read: Callable[[], Any], how: ChangeKind) -> None:
        self._read, self._state, self._how = read, read(), how

    def changes(self, path: _Path) -> Iterator[_Found]:
        if self._read() != self._state:
            yield path, self._how


class _Table(_Before):
    def __init__(self, table: Any) -> None:
        self._table, self._columns = table, self._read(table)

    @staticmethod
    def _read(table: Any) -> dict[Any, Any]:
        return {name: _checksum(column) for name, column in table.items()}

    def changes(self, path: _Path) -> Iterator[_Found]:
        for name, checksum in self._read(self._table).items():
            if self._columns.get(name) != checksum:
                yield (*path, _key(name)), "filled"


class _Parts(_Before):
    """A container, or an object with attributes. It holds the parts, so that they can be told by identity."""

    def __init__(self, value: Any, within: _Within) -> None:
        self._value, self._within = value, within
        self._is_sequence = issubclass(type(value), _CONTAINERS) and not isinstance(value, dict)
        self._items = list(value) if self._is_sequence else []
        self.parts = dict(enumerate(self._items[:_MOST_ITEMS])) if self._is_sequence else _named_parts(value)
        self.inner: dict[Any, _Before] = {}

    def changes(self, path: _Path) -> Iterator[_Found]:
        if not self._is_sequence:
            yield from self._of_names(path)
        elif self._was_filled():
            yield path, "filled"
        for key, inner in self.inner.items():
            # What lies inside a model or a library's object counts as that object.
            yield from inner.changes((*path, _key(key)) if self._within == "data" else path)

    def _was_filled(self) -> bool:
        """Another order of the same items does not count."""
        now = list(self._value)
        if len(now) == len(self._items) and all(map(_is_same, self._items, now)):
            return False
        return self._within == "data" and sorted(map(id, now)) != sorted(map(id, self._items))

    def _of_names(self, path: _Path) -> Iterator[_Found]:
        for key, part in _named_parts(self._value).items():
            old = self.parts.get(key, MISSING)
            if _is_same(old, part):
                continue
            self.inner.pop(key, None)
            if self._within == "data":
                yield (*path, _key(key)), self._how_assigned(old, part)
            elif self._within == "model" and hasattr(type(self._value), "fit") and type(part) not in SCALARS:
                yield path, "trained"

    def _how_assigned(self, old: Any, new: Any) -> ChangeKind:
        if old is MISSING:
            return "added" if self.parts else "added to an empty one"
        return "made" if old is None and not pickling.is_plain(new) else "set"


def _unwrapped(wrapper: Any) -> Any:
    """An entry point's wrapper has the user's function in its first field."""
    return next(iter(wrapper if isinstance(wrapper, tuple) else vars(wrapper).values()))


def _position(iterator: Any) -> str:
    return repr((operator.length_hint(iterator), iterator.__reduce__()[2:] or iterator))


def _named_parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return dict(dict.items(value))
    if type(value) is MethodType:
        return {"__self__": value.__self__}
    if type(value) is functools.partial:
        return {**dict(enumerate(value.args)), **value.keywords, "func": value.func}
    return {name: part for name, part in attributes(value).items() if not str(name).startswith("__")}


def _is_data(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, _CONTAINERS) or _is_own(value):
        return True
    return is_namespace(kind) or kind in (MethodType, functools.partial)


def _is_own(value: Any) -> bool:
    return origins.is_own((value if issubclass(type(value), type) else type(value)).__module__)


def _is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is type(new) and pickling.is_plain(old) and type(old) in (*SCALARS, tuple) and old == new:
        return True
    are_arrays = all(hasattr(type(each), "__dlpack__") for each in (old, new))
    return are_arrays and _checksum(old) == _checksum(new)  # it has only moved to the trial's device


def _checksum(value: Any) -> Any:
    numpy = sys.modules["numpy"]
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat" in str(value.dtype) else value
    if hasattr(value, "iloc") and not isinstance(value.dtype, numpy.dtype):
        value = sys.modules["pandas"].util.hash_pandas_object(value, index=False)
    array = numpy.asarray(value)
    if array.dtype.hasobject:
        return array.shape, hash(tuple(item if type(item) is str else id(item) for item in array.flat))
    return array.shape, zlib.crc32(numpy.ascontiguousarray(array).ravel().view("uint8"))


def _key(key: Any) -> Any:
    return key if type(key) in (str, int) else "?"
