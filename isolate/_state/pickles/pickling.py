"""cloudpickle, with its holes closed and with rules for each direction of travel."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import marshal
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle

from isolate._backend import Backend
from isolate._public import public
from isolate._state.values import SCALARS

from . import classes, functions, hidden, tracebacks
from .arrays import reduce_array

_STREAMS = ("stdout", "stderr", "__stdout__", "__stderr__")
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_DEEPEST = 4000 if os.name == "nt" else 20_000  # levels that fit on a thread's stack

# Classes and functions that were sent by value, by token. They go back by reference: a copy
# would overwrite the caller's methods with ones whose globals are frozen.
_sent: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_sent_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
received_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def is_plain(value: Any, depth: int = 3) -> bool:
    """Tell whether a value is a small nest of built-in types, for which plain pickle is much quicker."""
    kind = type(value)
    if kind in SCALARS:
        return True
    if kind is dict:
        value = [*value, *value.values()] if len(value) <= 32 else None
    elif kind is not tuple and kind is not list:
        return False
    if value is None or not depth or len(value) > 64:
        return False
    return all(type(item) in SCALARS or is_plain(item, depth - 1) for item in value)


def dumps(value: Any, backends: Sequence[Backend] = ()) -> bytes:
    """Pickle a value on its way back to the caller."""
    file = io.BytesIO()
    Pickler(file, backends, returning=True).dump(value)
    return file.getvalue()


@contextlib.contextmanager
def within_the_stack() -> Iterator[None]:
    """Pickling recurses in C. Under a raised recursion limit, a deep value would crash the process."""
    limit = sys.getrecursionlimit()
    if is_lowered := limit > _DEEPEST:
        try:
            sys.setrecursionlimit(_DEEPEST)
        except RecursionError:  # the program itself is deeper than that
            is_lowered = False
    try:
        yield
    finally:
        if is_lowered:
            sys.setrecursionlimit(limit)


class Limited(io.BytesIO):
    def __init__(self, most: int) -> None:
        self._most = most

    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > self._most:
            raise OverflowError
        return super().write(data)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles towards a worker or, if `returning`, towards the caller. Notes what it meets.

    `whole` names the user's modules whose state travels too.
    """

    is_probe = False

    def __init__(
        self,
        file: Any,
        backends: Sequence[Backend],
        *,
        returning: bool = False,
        buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None,
        whole: Collection[str] = (),
    ) -> None:
        super().__init__(file, 5, buffer_callback)
        self.returning = returning
        self.backends = [b for b in backends if _pickles(type(b)) and (b.module or "sys") in sys.modules]
        self.definitions: list[tuple[str, Any]] = []  # sent by value
        self.referenced: list[Any] = []  # modules, classes and functions sent by name
        self.sources: set[Any] = set()  # the paths that it refers to
        self.loggers: list[Any] = []
        self._attributes = classes.OwnAttributes()
        self._sharing = functions.Sharing(whole, returning)

    def dump(self, obj: Any) -> None:
        with within_the_stack():
            super().dump(obj)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.FunctionType or issubclass(kind, type):
            return self._reduce_definition(obj)
        if kind is types.BuiltinFunctionType or kind is types.ModuleType:
            self.referenced.append(obj)
            return NotImplemented
        if issubclass(kind, types.ModuleType):  # a lazy one, which cloudpickle does not know for a module
            self.referenced.append(obj)
            name = next((name for name, module in list(sys.modules.items()) if module is obj), obj.__name__)
            return importlib.import_module, (name,)
        if kind is types.CodeType:  # cloudpickle drops the file name, and with it every traceback's source
            return marshal.loads, (marshal.dumps(obj),)
        for backend in self.backends:
            if (reduced := backend.reduce(obj, self.returning)) is not NotImplemented:
                return reduced
        reduced = self._reduce_instance(obj, kind)
        return self._attributes.reduce(obj) if reduced is NotImplemented else reduced

    def _reduce_definition(self, obj: Any) -> Any:
        if self.returning and (token := received_tokens.get(obj)):
            return _find_sent, (token, obj.__module__, obj.__qualname__)
        is_function = type(obj) is types.FunctionType
        if functions.is_the_scripts(obj):  # `wraps` may have given it the name of what it replaces
            reduced = self._dynamic_function_reduce(obj)
        elif (reduced := super().reducer_override(obj)) is NotImplemented:
            self.referenced.append(obj)
            return reduced
        if is_function and (other := self._reduce_wrapper(obj)) is not NotImplemented:
            return other
        if not self.returning:
            token = _sent_tokens.setdefault(obj, os.urandom(8).hex())
            _sent[token] = obj
            self.definitions.append((token, obj))
        if is_function:
            return self._sharing.adjust(obj, reduced)
        return reduced if self.returning else classes.with_fields(obj, reduced)

    def _reduce_wrapper(self, fn: Any) -> Any:
        """Have a library's function found or made again, where a copy would drag its internals along."""
        if not self.returning and (displaced := functions.reduce_displaced(fn)) is not NotImplemented:
            return displaced
        if not hasattr(fn, "__wrapped__"):
            return NotImplemented
        if fn.__globals__ is vars(functools) and hasattr(fn, "registry"):
            return _dispatching, (dict(fn.registry),)
        answers = (backend.reduce(fn, self.returning) for backend in self.backends)
        return next((answer for answer in answers if answer is not NotImplemented), NotImplemented)

    def _reduce_instance(self, obj: Any, kind: type) -> Any:
        if kind is types.TracebackType:
            return tracebacks.reduce(obj)
        if issubclass(kind, BaseException):
            from tblib import pickling_support

            return pickling_support.pickle_exception(obj)
        for name in _STREAMS:
            if obj is getattr(sys, name):
                return getattr, (sys, name)
        if issubclass(kind, _FILES):  # cloudpickle would silently send a copy of the content
            raise pickle.PicklingError("an open file cannot be used from another process")
        if obj is os.environ:
            return getattr, (os, "environ")
        if kind is hidden.CACHED and _is_imported_by_name(obj):
            self.referenced.append(obj)
        elif kind is hidden.CACHED:
            arguments = obj.__wrapped__, obj.cache_parameters()
            if calls := self._sendable_calls(obj):
                return hidden.cache, arguments, calls, None, None, hidden.fill
            return _cached, arguments
        if (
            kind is object
            and not self.returning
            and any(obj is v for v in vars(sys.modules["__main__"]).values())
        ):
            return functions.sentinel, (id(obj),)
        if kind is functools.cached_property:
            return kind, (obj.func,), {"attrname": obj.attrname}
        if kind.__module__ == "logging" and kind.__name__ == "Logger":
            self.loggers.append(obj)
        if kind.__module__ == "numpy" and kind.__name__ in ("ndarray", "memmap"):
            return reduce_array(obj, self.returning)
        return NotImplemented

    def _sendable_calls(self, cached: Any) -> hidden.Calls:
        """Return what a cache holds, unless a trial had better work it out: its device, say, or a connection."""
        if self.returning or self.is_probe or hidden.asks_its_process(cached):
            return []
        probe = Pickler(types.SimpleNamespace(write=len), self.backends, buffer_callback=lambda _: False)
        probe.is_probe = True
        try:
            probe.dump(calls := hidden.cached_calls(cached))
        except Exception:
            return []
        return calls


def _is_imported_by_name(cached: Any) -> bool:
    module = getattr(cached, "__module__", None)
    if module == "__main__" or module in cloudpickle.list_registry_pickle_by_value():
        return False
    steps = getattr(cached, "__qualname__", "<").split(".")
    return (
        functools.reduce(
            lambda holder, name: getattr(holder, name, None), steps, sys.modules.get(module or "")
        )
        is cached
    )


class Referring(Pickler):
    """Sends the objects in `homes`, which holds a path and a part's number by id, as just those."""

    homes: Mapping[int, Any]

    def persistent_id(self, obj: Any) -> Any:
        if home := self.homes.get(id(obj)):
            self.sources.add(home[0])
        return home


def _pickles(kind: type[Backend]) -> bool:
    return kind.reduce is not Backend.reduce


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
