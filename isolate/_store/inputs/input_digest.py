"""The digest of a value that trials are given. It tells values apart as a point's fingerprint does, but:

- it copies nothing, and reads arrays at the speed of memory;
- a definition of the user's counts by its name, and is noted, to be digested under that name;
- what belongs to one run of the program, such as a logger's stream or a manager's address, does not count;
- a part that shows no state counts by its type, so every value has a digest.
"""

from __future__ import annotations

import functools
import os
import pickle
import sys
from collections.abc import Sequence
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, TypeGuard

import xxhash

from isolate._backend import Backend
from isolate._state.pickles import arrays, hidden
from isolate._state.pickles.pickling import within_the_stack
from isolate._state.text import bytecode
from isolate._system import origins

from . import anatomy
from .anatomy import SCALARS, is_named, is_own, setting
from .fingerprint import Steps, Walk

_OUTLETS = ("logging", "loguru", "rich", "structlog", "tqdm")  # they only show things
_ROWS = 1 << 14  # of a column, read at a time
_LONG = 100


def digest_of(value: Any, backends: Sequence[Backend], met: list[Any]) -> str:
    """`met` gains the user's functions, classes and modules that the value holds."""
    if type(value) in SCALARS and type(value) is not int:
        return xxhash.xxh3_64_hexdigest(ascii(value).encode())
    return _InputWalk(backends, value, met).run()[:16]


def is_users_function(value: Any) -> TypeGuard[FunctionType]:
    """A library's wrapper takes the name and the module of what it wraps, but not the globals."""
    if type(value) is not FunctionType or origins.is_installed_path(value.__code__.co_filename):
        return False
    module = value.__globals__.get("__name__")
    return not (isinstance(module, str) and origins.is_installed(module))


class _NotPlain(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    """Writes nested built-in values, and with no memo, so that it does not matter which of them are shared."""

    def persistent_id(self, obj: Any) -> None:
        kind = type(obj)
        if kind not in SCALARS and obj is not self.root:
            if kind not in (list, tuple, dict, bytes) or len(obj) > 10 * _LONG:  # it may be shared many times
                raise _NotPlain

    def digest(self, root: Any) -> None:
        self.root, self.fast = root, True
        with within_the_stack():
            self.dump(root)


class _InputWalk(Walk):
    protocol = 5

    def __init__(self, backends: Sequence[Backend], root: Any, met: list[Any]) -> None:
        super().__init__(backends, "whole", root)
        self._met = met

    def _unreadable(self, owners: list[Any], error: Exception) -> int:
        """A library's object that holds a lock or a stream is machinery as a whole."""
        for depth, owner in enumerate(reversed(owners[1:-1]), 2):
            if type(owner) not in (dict, list, tuple):
                is_machinery = not isinstance(owner, (type, FunctionType)) and not is_own(
                    type(owner).__module__
                )
                return depth if is_machinery else 1
        return 1

    def _endless(self, part: Any) -> str:
        return type(part).__qualname__

    def _hash(self) -> Any:
        return xxhash.xxh3_128()

    def _read(self, value: Any) -> Steps:
        if type(value) in (list, tuple, dict) and len(value) > _LONG and (digest := self._of_plain(value)):
            return [type(value).__name__, digest]
        return (yield from super()._read(value))

    def _of_plain(self, value: Any) -> str | None:
        digest = self._hash()
        try:
            content = {key: value[key] for key in sorted(value)} if type(value) is dict else value
            _PlainPickler(SimpleNamespace(write=digest.update), 5).digest(content)
        except (_NotPlain, TypeError, ValueError, RecursionError):
            return None
        return str(digest.hexdigest())

    def _definition(self, value: Any) -> Sequence[Any]:
        name = str(value.__module__), value.__qualname__
        is_users = is_own(value.__module__) if isinstance(value, type) else is_users_function(value)
        if is_users and (is_named(value) or not isinstance(value, type)):
            self._met.append(value)
        if is_named(value) and (is_users or not is_own(value.__module__)):
            return name
        if isinstance(value, type):
            return *name, value.__bases__, anatomy.members(value) if is_users else None
        held = value.__defaults__, value.__kwdefaults__, anatomy.cells(value)
        if is_users:
            return value.__code__, held, setting(vars(value))
        # Of a library's wrapper: what it wraps, and how it was set up. The rest changes as it is used.
        return *name, setting(held) if hasattr(value, "__wrapped__") else held, vars(value).get("__wrapped__")

    def _object(self, value: Any, kind: type) -> Sequence[Any]:
        package = origins.top(str(kind.__module__))
        if isinstance(value, CodeType):
            return bytecode.meaning(value)
        if issubclass(kind, type(sys)) and origins.is_users(value.__name__):
            self._met.append(value)
        if package in _OUTLETS or value is os.environ or _is_unseeded(value, package):
            return (kind,)
        if package == "multiprocessing":  # its names and addresses are new in each run
            return kind, getattr(value, "buf", None), _behind_proxy(value)
        if (
            callable(value)
            and not is_own(kind.__module__)
            and "__wrapped__" in getattr(value, "__dict__", ())
        ):
            if (
                kind is hidden.CACHED
                and is_users_function(value.__wrapped__)
                and not hidden.asks_its_process(value)
            ):
                self._met.append(value)
            return kind, value.__wrapped__  # compiled or cached, with what it has seen so far
        if package == "numpy" and kind.__name__ in ("ndarray", "memmap"):
            if value.size and (window := arrays.window(value)):  # the trial opens it, so it is observed
                path = os.path.relpath(window.path) if window.path.startswith(os.getcwd()) else window.path
                return "mapped", path, window.offset, value.shape, value.strides, str(value.dtype)
            if value.flags.f_contiguous and not value.flags.c_contiguous:
                return "transposed", value.T
        return super()._object(value, kind)

    def _column(self, column: Any) -> Any:
        """Text in Arrow's memory becomes Python's objects, so only a few rows at a time."""
        if type(column.dtype).__module__.startswith("numpy") and type(column).__name__ != "RangeIndex":
            return column.to_numpy()
        rows = getattr(column, "iloc", column)
        digest = functools.partial(digest_of, backends=self._backends, met=self._met)
        return [digest(rows[at : at + _ROWS].to_numpy()) for at in range(0, len(column), _ROWS)]


def _is_unseeded(value: Any, package: str) -> bool:
    """Such a generator was given 128 bits by the system, and one draw of them is as good as another."""
    if package != "numpy" or type(value).__name__ != "Generator":
        return False
    entropy = getattr(value.bit_generator._seed_seq, "entropy", None)
    return type(entropy) is int and entropy.bit_length() > 96


def _behind_proxy(value: Any) -> Any:
    if type(value).__name__ in ("DictProxy", "ListProxy", "NamespaceProxy", "ValueProxy"):
        return value._getvalue()
    return None
