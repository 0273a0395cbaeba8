"""Users' functions and arguments, packed for a worker."""

from __future__ import annotations

import contextlib
import functools
import io
import linecache
import pickle
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from .._backend import Backend
from .._errors import SerializationError
from .._host import origins
from .._wire.pieces import Packed, Parcel, Pieces
from . import pickling

SHARE_FROM = 8 << 20  # smaller arguments are cheaper to copy than to hold a descriptor for
_by_value_lock = threading.RLock()


def pack(variables: Mapping[str, Any], backends: Sequence[Backend]) -> Parcel:
    """Pack the values, which `unpack` returns as a tuple. Their names serve only in errors."""
    values = tuple(variables.values())
    if pickling.is_plain(values, 4) and len(data := pickle.dumps(values, 5)) < SHARE_FROM:
        return data
    return pack_and_inspect(variables, backends, SHARE_FROM)[0]


def pack_and_inspect(
    variables: Mapping[str, Any], backends: Sequence[Backend], share_from: int
) -> tuple[Packed, pickling.Pickler]:
    """Pack the values, and also return the pickler with what it noted about them."""
    stream, buffers, pickler = _serialize(variables, backends)
    return Packed(Pieces.of([stream], share_from), Pieces.of(buffers, share_from)), pickler


def check(variables: Mapping[str, Any], backends: Sequence[Backend]) -> int:
    """Raise SerializationError if the values cannot be packed; else return their size, storing nothing."""
    stream, buffers, _ = _serialize(variables, backends)
    return sum(buffer.nbytes for buffer in (stream, *buffers))


def _serialize(
    variables: Mapping[str, Any], backends: Sequence[Backend]
) -> tuple[memoryview, list[memoryview], pickling.Pickler]:
    values = tuple(variables.values())
    try:
        stream, buffers, pickler = _dump(values, backends)
        unreachable: list[ModuleType] = []
        while more := _unreachable_modules(pickler.referenced, unreachable):
            unreachable += more
            with _by_value(unreachable):
                stream, buffers, pickler = _dump(values, backends)
    except Exception as error:
        from .unpicklable import describe_fault

        raise SerializationError(describe_fault(variables, backends, error)) from error
    return stream, buffers, pickler


def _dump(
    values: tuple[Any, ...], backends: Sequence[Backend]
) -> tuple[memoryview, list[memoryview], pickling.Pickler]:
    file = io.BytesIO()
    buffers: list[memoryview] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        if small := buffer.raw().nbytes < pickling.LARGE:
            return small
        buffers.append(buffer.raw())
        return False

    pickler = pickling.Pickler(file, backends, buffer_callback=keep_in_band)
    pickler.dump(values)
    definitions = list(pickler.definitions)
    files = {f.__code__.co_filename for _, f in definitions if isinstance(f, FunctionType)}
    for name in files:
        linecache.checkcache(name)
    sources = {
        name: "".join(linecache.getlines(name)) for name in files if not origins.is_installed_path(name)
    }
    pickler.dump((definitions, sources))  # the same memo, so these are references into the first pickle
    return file.getbuffer(), buffers, pickler


def unpack(parcel: Parcel) -> tuple[Any, ...]:
    """In a worker: rebuild the values, and make their definitions findable as in the caller."""
    if isinstance(parcel, bytes):
        return tuple(pickle.loads(parcel))
    unpickler = pickle.Unpickler(io.BytesIO(parcel.stream.open()[0]), buffers=parcel.buffers.open())
    values = tuple(unpickler.load())
    definitions, sources = unpickler.load()
    main = vars(sys.modules["__main__"])
    for token, definition in definitions:
        pickling.received_tokens[definition] = token
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
            main.setdefault(definition.__qualname__, definition)
    for name, source in sources.items():
        remember_source(name, source)
    return values


def reduce_by_value(definition: Any) -> tuple[Any, ...]:
    """Let any pickler send a class or function of `__main__` to a process that has not run the script."""
    return _unpack_one, (pack_and_inspect({definition.__name__: definition}, (), sys.maxsize)[0],)


def _unpack_one(parcel: Parcel) -> Any:
    return unpack(parcel)[0]


def remember_source(filename: str, source: str) -> None:
    """Let tracebacks and `inspect` show this text, even for a notebook cell or a file edited since."""
    if source:
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)


def module_of(obj: Any) -> str:
    name = obj.__name__ if isinstance(obj, ModuleType) else getattr(obj, "__module__", None)
    return name if isinstance(name, str) else ""


def _unreachable_modules(referenced: list[Any], known: list[ModuleType]) -> list[ModuleType]:
    """Find modules that a worker must not or cannot import: still running, or loaded by path."""
    names = {module_of(obj) for obj in referenced} - {"__main__"}
    modules = [sys.modules[name] for name in names if origins.is_users(name)]
    return [module for module in modules if module not in known and not _importable(module)]


def _importable(module: ModuleType) -> bool:
    spec = getattr(module, "__spec__", None)
    if spec is None or getattr(spec, "_initializing", False):
        return False
    return _found_again(origins.top(module.__name__), tuple(sys.path))


@functools.lru_cache(maxsize=256)
def _found_again(package: str, path: tuple[str, ...]) -> bool:
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (found := finder.find_spec(package, None)):
            return found.origin == getattr(sys.modules.get(package), "__file__", None)
    return False


@contextlib.contextmanager
def _by_value(modules: list[ModuleType]) -> Iterator[None]:
    with _by_value_lock, contextlib.ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
