"""What a trial changes in the values that it was given. Those are its own copies, so the change is lost.

Each value is looked at before the trial and after it, as deep as a budget allows. The caller says which values,
and decides whether a change matters (`_state/writes/lost_writes.py`).
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

from isolate._backend import Backend
from isolate._state.pickles import arrays, functions, pickling
from isolate._state.snapshot import places
from isolate._state.snapshot.places import MISSING
from isolate._state.values import SCALARS
from isolate._system import origins
from isolate._text import MIB
from isolate._workers.wire.changes import Change, Target

_DEEPEST = 8
_Path = tuple[Any, ...]


class Watch:
    def __init__(
        self,
        targets: Sequence[Target],
        given: Mapping[str, Any],
        backends: Sequence[Backend],
        skipped: set[int],
    ) -> None:
        """`given` has the call's "function", "args" and "kwargs". Generators in `skipped` are the trial's own."""
        self._backends, self._seen = backends, set(skipped)
        self._roots: list[tuple[int, Target, Any, _Before | None]] = []
        self._given = given
        for number, target in enumerate(targets):
            self._parts, self._bytes = (20_000, sys.maxsize) if target.is_thorough else (300, MIB)
            with contextlib.suppress(Exception):  # a module that the trial has yet to import, say
                value = self._value(target)
                self._roots.append((number, target, value, self._look(value, _DEEPEST, "data")))

    def _value(self, target: Target) -> Any:
        if target.holder == "module":
            module, name = target.key
            namespace = functions.namespaces.get(module) or vars(sys.modules[module])
            return namespace.get(name, MISSING)
        if target.holder == "cell":
            return functions.cells[target.key].cell_contents
        given = self._given
        if target.is_in_batch:
            given = dict(zip(("function", "args", "kwargs"), given["function"].items[0], strict=True))
        holder = given[target.holder]
        if target.holder == "function":  # an entry point's wrapper has the user's in its first field
            return (
                holder
                if target.key
                else next(iter(holder if isinstance(holder, tuple) else vars(holder).values()))
            )
        return holder[target.key]

    def changes(self) -> tuple[Change, ...]:
        found = []
        for number, target, value, before in self._roots:
            with contextlib.suppress(Exception):
                if not _is_same(value, self._value(target)):
                    found.append(Change(number, (), "set"))
                elif before:
                    found += [Change(number, path, how) for path, how in _first(before.changes(()), 50)]
        return tuple(found)

    def _look(self, value: Any, depth: int, within: str) -> _Before | None:
        """`within` is "data", "model" or "library": what sort of object this is a part of."""
        kind = type(value)
        if kind in SCALARS or id(value) in self._seen or not depth or self._parts <= 0:
            return None
        if issubclass(kind, (FunctionType, ModuleType)) or (issubclass(kind, type) and not _is_own(value)):
            return None
        self._seen.add(id(value))
        self._parts -= 1
        if any(backend.is_generator(value) for backend in self._backends):
            state = functools.partial(pickling.dumps, value, self._backends)
            return _State(state, "drawn" if within == "data" else "drawn by a library")
        if hasattr(kind, "__array__") and hasattr(kind, "shape"):
            return None if within == "library" else self._look_at_array(value, within)
        if kind.__module__ == "itertools" or kind.__name__.endswith("iterator"):
            return (
                _State(lambda: repr(value.__reduce__()[2:] or value), "advanced")
                if within == "data"
                else None
            )
        if any(hasattr(kind, name) for name in ("fit", "state_dict", "set_weights")) and within == "data":
            within = "model"
        elif within == "data" and not (_is_container(kind) or _is_own(value) or _is_bag(kind)):
            within, depth = "library", min(depth, 3)
        before = _Parts(value, within)
        for key, part in before.parts.items():
            if self._parts <= 0:
                break
            if type(part) not in SCALARS and (inner := self._look(part, depth - 1, within)):
                before.inner[key] = inner
        return before

    def _look_at_array(self, value: Any, within: str) -> _Before | None:
        self._bytes -= 8 * math.prod(value.shape)
        if self._bytes < 0 or arrays.is_shared(value):
            return None
        if hasattr(value, "columns") and hasattr(value, "iloc"):
            return _Table(value)
        return _State(functools.partial(_checksum, value), "trained" if within == "model" else "filled")


class _Before:
    def changes(self, path: _Path) -> Iterator[tuple[_Path, Any]]:
        raise NotImplementedError


class _State(_Before):
    def __init__(self, read: Any, how: str) -> None:
        self._read, self._state, self._how = read, read(), how

    def changes(self, path: _Path) -> Iterator[tuple[_Path, Any]]:
        if self._read() != self._state:
            yield path, self._how


class _Table(_Before):
    def __init__(self, table: Any) -> None:
        self._table, self._columns = table, self._read(table)

    @staticmethod
    def _read(table: Any) -> dict[Any, Any]:
        return {name: _checksum(column) for name, column in table.items()}

    def changes(self, path: _Path) -> Iterator[tuple[_Path, Any]]:
        for name, checksum in self._read(self._table).items():
            if self._columns.get(name) != checksum:
                yield (*path, _key(name)), "filled"


class _Parts(_Before):
    """A container, or an object with attributes. It holds the parts, so that they can be told by identity."""

    def __init__(self, value: Any, within: str) -> None:
        self._value, self._within = value, within
        self._is_sequence = _is_container(type(value)) and not isinstance(value, dict)
        self._items = list(value) if self._is_sequence else []
        self.parts = dict(enumerate(self._items[:1000])) if self._is_sequence else _named_parts(value)
        self.inner: dict[Any, _Before] = {}

    def changes(self, path: _Path) -> Iterator[tuple[_Path, Any]]:
        if self._is_sequence:
            now = list(self._value)
            is_same = len(now) == len(self._items) and all(map(_is_same, self._items, now))
            if (
                self._within == "data"
                and not is_same
                and sorted(map(id, now)) != sorted(map(id, self._items))
            ):
                yield path, "filled"
        else:
            yield from self._of_names(path)
        for key, inner in self.inner.items():
            # What lies inside a model or a library's object counts as that object.
            yield from inner.changes((*path, _key(key)) if self._within == "data" else path)

    def _of_names(self, path: _Path) -> Iterator[tuple[_Path, Any]]:
        for key, part in _named_parts(self._value).items():
            if _is_same(old := self.parts.get(key, MISSING), part):
                continue
            self.inner.pop(key, None)
            if self._within == "model" and hasattr(type(self._value), "fit") and type(part) not in SCALARS:
                yield path, "trained"
            elif self._within == "data" and old is not MISSING:
                yield (*path, _key(key)), "made" if old is None and not pickling.is_plain(part) else "set"
            elif self._within == "data":
                yield (*path, _key(key)), "added" if self.parts else "added to an empty one"


def _named_parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return dict(dict.items(value))
    if type(value) is MethodType:
        return {"__self__": value.__self__}
    if type(value) is functools.partial:
        return {**dict(enumerate(value.args)), **value.keywords, "func": value.func}
    return {name: part for name, part in places.attributes(value).items() if not str(name).startswith("__")}


def _is_container(kind: type) -> bool:
    return issubclass(kind, (dict, list, tuple, set, deque))


def _is_own(value: Any) -> bool:
    return origins.is_own((value if issubclass(type(value), type) else type(value)).__module__)


def _is_bag(kind: type) -> bool:
    return kind.__name__.endswith("Namespace") or kind in (MethodType, functools.partial)


def _is_same(old: Any, new: Any) -> bool:
    if old is new or (
        type(old) is type(new) and pickling.is_plain(old) and type(old) in (*SCALARS, tuple) and old == new
    ):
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


def _first(changes: Iterator[tuple[_Path, Any]], most: int) -> list[tuple[_Path, Any]]:
    return list(dict.fromkeys(itertools.islice(changes, most)))
