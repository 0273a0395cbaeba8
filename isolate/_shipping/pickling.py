"""cloudpickle, with its holes closed and with rules for each direction of travel."""

from __future__ import annotations

import functools
import io
import marshal
import mmap
import os
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from .._backend import Backend
from .._public import public

LARGE = 1 << 16  # buffers from this size travel outside the pickle
_STREAMS = ("stdout", "stderr", "__stdout__", "__stderr__")
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_CACHED = type(functools.lru_cache(len))
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})

# Classes and functions that were sent by value, by token. They go back by reference: a copy
# would overwrite the caller's methods with ones whose globals are frozen.
_sent: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_sent_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
received_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def is_plain(value: Any, depth: int = 3) -> bool:
    """Tell whether a value is a small nest of built-in types, for which plain pickle is much quicker."""
    kind = type(value)
    if kind in _SCALARS:
        return True
    if kind is dict:
        value = [*value, *value.values()] if len(value) <= 32 else None
    elif kind is not tuple and kind is not list:
        return False
    if value is None or not depth or len(value) > 64:
        return False
    return all(type(item) in _SCALARS or is_plain(item, depth - 1) for item in value)


def dumps(value: Any, backends: Sequence[Backend] = ()) -> bytes:
    """Pickle a value on its way back to the caller."""
    if is_plain(value):
        return pickle.dumps(value, 5)
    file = io.BytesIO()
    Pickler(file, backends, returning=True).dump(value)
    return file.getvalue()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles towards a worker or, if `returning`, towards the caller. Notes what it meets."""

    def __init__(
        self,
        file: Any,
        backends: Sequence[Backend],
        *,
        returning: bool = False,
        buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None,
    ) -> None:
        super().__init__(file, 5, buffer_callback)
        self.returning = returning
        self.backends = [b for b in backends if not b.module or b.module in sys.modules]
        self.definitions: list[tuple[str, Any]] = []  # sent by value
        self.referenced: list[Any] = []  # modules, classes and functions sent by name
        self.generators: list[Any] = []
        self.loggers: list[Any] = []
        self._main = _MainGlobals()
        if not returning:
            self.globals_ref[id(vars(sys.modules["__main__"]))] = self._main

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.FunctionType or issubclass(kind, type):
            return self._reduce_definition(obj)
        if kind is types.BuiltinFunctionType or issubclass(kind, types.ModuleType):
            self.referenced.append(obj)
            return NotImplemented
        if kind is types.CodeType:  # cloudpickle drops the file name, and with it every traceback's source
            return marshal.loads, (marshal.dumps(obj),)
        if obj is self._main:
            return _main_globals, ()
        for backend in self.backends:
            if (reduced := backend.reduce(obj, self.returning)) is not NotImplemented:
                return reduced
            if backend.is_generator(obj):
                self.generators.append(obj)
        return self._reduce_instance(obj, kind)

    def _reduce_definition(self, obj: Any) -> Any:
        if self.returning and (token := received_tokens.get(obj)):
            return _find_sent, (token, obj.__module__, obj.__qualname__)
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented:
            self.referenced.append(obj)
        elif type(obj) is types.FunctionType and (wrapper := self._reduce_wrapper(obj)) is not NotImplemented:
            return wrapper
        elif not self.returning:
            token = _sent_tokens.setdefault(obj, os.urandom(8).hex())
            _sent[token] = obj
            self.definitions.append((token, obj))
        return reduced

    def _reduce_wrapper(self, fn: Any) -> Any:
        """Have a library's decorator applied again, where a copy would drag its internals along."""
        if not hasattr(fn, "__wrapped__"):
            return NotImplemented
        if fn.__globals__ is vars(functools) and hasattr(fn, "registry"):
            return _dispatching, (dict(fn.registry),)
        answers = (backend.reduce(fn, self.returning) for backend in self.backends)
        return next((answer for answer in answers if answer is not NotImplemented), NotImplemented)

    def _reduce_instance(self, obj: Any, kind: type) -> Any:
        if issubclass(kind, (BaseException, types.TracebackType)):
            from tblib import pickling_support

            if kind is types.TracebackType:
                return pickling_support.pickle_traceback(obj)
            return pickling_support.pickle_exception(obj)
        for name in _STREAMS:
            if obj is getattr(sys, name):
                return getattr, (sys, name)
        if issubclass(kind, _FILES):  # cloudpickle would silently send a copy of the content
            raise pickle.PicklingError("an open file cannot be used from another process")
        if obj is os.environ:
            return getattr, (os, "environ")
        if kind is _CACHED and super().reducer_override(obj.__wrapped__) is not NotImplemented:
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if kind is functools.cached_property:
            return kind, (obj.func,), {"attrname": obj.attrname}
        if kind is random.Random:
            if obj is random.random.__self__:  # type: ignore[attr-defined]
                return getattr, (random, "_inst")
            self.generators.append(obj)
        if kind.__module__ == "logging" and kind.__name__ == "Logger":
            self.loggers.append(obj)
        if str(kind.__module__).startswith("numpy"):  # not a string for some Cython types
            return self._reduce_numpy(obj, kind)
        return NotImplemented

    def _reduce_numpy(self, obj: Any, kind: type) -> Any:
        numpy = sys.modules["numpy"]
        if kind.__name__ in ("Generator", "RandomState"):
            if obj is numpy.random.mtrand._rand:
                return getattr, (numpy.random.mtrand, "_rand")
            self.generators.append(obj)
        elif kind is numpy.memmap and not self.returning:
            if isinstance(obj.base, mmap.mmap) and obj.mode != "c" and os.path.exists(obj.filename or ""):
                mode, order = "r" if obj.mode == "r" else "r+", "C" if obj.flags.c_contiguous else "F"
                return kind, (obj.filename, obj.dtype, mode, obj.offset, obj.shape, order)
            return numpy.asarray, (numpy.asarray(obj),)
        elif kind is numpy.ndarray and obj.nbytes >= LARGE and not obj.flags.forc:
            # NumPy keeps only contiguous arrays out of band.
            return numpy.ascontiguousarray(obj).__reduce_ex__(5)
        return NotImplemented


class _MainGlobals:
    """Stands for the worker's `__main__`, so that shipped functions share globals as in a script."""


def _main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


@public
def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


@public
def _dispatching(registry: dict[type, Callable[..., Any]]) -> Any:
    function = functools.singledispatch(registry[object])
    for kind, implementation in registry.items():
        function.register(kind, implementation)
    return function


@public
def _find_sent(token: str, module: str, qualname: str) -> Any:
    """Find the caller's own class or function; by name if an earlier run stored the value."""
    if (found := _sent.get(token)) is not None:
        return found
    try:
        return functools.reduce(getattr, qualname.split("."), sys.modules[module])
    except (AttributeError, KeyError):
        for candidate in reversed(list(_sent.values())):
            if (candidate.__module__, candidate.__qualname__) == (module, qualname):
                return candidate
        raise pickle.UnpicklingError(f"{module}.{qualname} is no longer defined") from None
