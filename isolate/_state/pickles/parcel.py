"""Users' functions and arguments, packed for a worker."""

from __future__ import annotations

import contextlib
import functools
import io
import linecache
import pickle
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from isolate._backend import Backend
from isolate._errors import SerializationError
from isolate._system import origins
from isolate._workers.wire.messages import Path
from isolate._workers.wire.pieces import HUGE, LARGE, Packed, Parcel, Pieces

from . import pickling

_MOST_PARTS = 100_000  # of one value that keep their identity; a dataset may have millions
_CHUNK = 1 << 18
_by_value_lock = threading.RLock()


class Pickled(NamedTuple):
    """Values in the caller's memory, with what the pickler noted about them."""

    stream: memoryview
    length: int  # of the values' own pickle; the definitions' tokens and sources follow it
    buffers: list[memoryview]
    notes: pickling.Pickler

    def parts(self) -> dict[int, Any]:
        """Return the pickled objects by number. Equal pickles, and `load`, number them alike."""
        return _first(self.notes.memo.copy().values())

    def packed(self, share_from: int = HUGE, in_chunks: bool = False) -> Packed:
        """`in_chunks`, pickles that begin alike are held once as far as they are alike."""
        if in_chunks and self.stream.nbytes > _CHUNK:
            stream = Pieces.of(
                [self.stream[at : at + _CHUNK] for at in range(0, len(self.stream), _CHUNK)], sys.maxsize
            )
        else:
            stream = Pieces.of([self.stream], share_from)
        return Packed(stream, Pieces.of(self.buffers, share_from))


def _first(numbered: Iterable[tuple[int, Any]]) -> dict[int, Any]:
    return {number: obj for number, obj in numbered if number < _MOST_PARTS}


def pack(variables: Mapping[str, Any], backends: Sequence[Backend]) -> Parcel:
    """Pack the values, which `unpack` returns as a tuple. Their names serve only in errors."""
    return pack_plain(tuple(variables.values())) or serialize(variables, backends).packed()


def pack_plain(values: tuple[Any, ...]) -> bytes | None:
    return data if pickling.is_plain(values, 4) and len(data := pickle.dumps(values, 5)) < LARGE else None


def check(variables: Mapping[str, Any], backends: Sequence[Backend]) -> int:
    """Raise SerializationError if the values cannot be packed; else return their size, storing nothing."""
    pickled = serialize(variables, backends)
    return sum(buffer.nbytes for buffer in (pickled.stream, *pickled.buffers))


def serialize(
    variables: Mapping[str, Any],
    backends: Sequence[Backend],
    homes: Mapping[int, Path] | None = None,
    whole: Collection[str] = (),
) -> Pickled:
    """Like `dump`, with an error that names the variable at fault."""
    try:
        return dump(tuple(variables.values()), backends, homes, whole)
    except MemoryError:
        raise
    except Exception as error:
        from .unpicklable import describe_fault

        raise SerializationError(describe_fault(variables, backends, error)) from error


def dump(
    values: tuple[Any, ...],
    backends: Sequence[Backend],
    homes: Mapping[int, Path] | None = None,
    whole: Collection[str] = (),
) -> Pickled:
    """Pickle the values. An object in `homes` travels with its module, and is only referred to."""
    if pickling.is_plain(values, 4):
        return _dump(values, (), homes, whole)
    pickled = _dump(values, backends, homes, whole)
    unreachable: list[ModuleType] = []
    while more := _unreachable_modules(pickled.notes.referenced, unreachable):
        unreachable += more
        with _by_value(unreachable):
            pickled = _dump(values, backends, homes, whole)
    return pickled


def _dump(
    values: tuple[Any, ...],
    backends: Sequence[Backend],
    homes: Mapping[int, Path] | None,
    whole: Collection[str],
) -> Pickled:
    file = io.BytesIO()
    buffers: list[memoryview] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        if small := buffer.raw().nbytes < LARGE:
            return small
        buffers.append(buffer.raw())
        return False

    kind = pickling.Referring if homes else pickling.Pickler
    pickler = kind(file, backends, buffer_callback=keep_in_band, whole=whole)
    pickler.homes = homes or {}
    pickler.dump(values)
    length, definitions = file.tell(), list(pickler.definitions)
    files = {f.__code__.co_filename for _, f in definitions if isinstance(f, FunctionType)}
    for name in files:
        linecache.checkcache(name)
    sources = {
        name: "".join(linecache.getlines(name)) for name in files if not origins.is_installed_path(name)
    }
    pickler.dump((definitions, sources))  # the same memo, so these are references into the first pickle
    return Pickled(file.getbuffer(), length, buffers, pickler)


def unpack(parcel: Parcel, find: Callable[[Path], Any] | None = None) -> tuple[Any, ...]:
    """In a worker: rebuild the values. `find` returns the objects that travelled with their modules."""
    if isinstance(parcel, bytes):
        return tuple(pickle.loads(parcel))
    return load(
        b"".join(chunks) if (chunks := parcel.stream.open())[1:] else chunks[0],
        parcel.buffers.open(),
        find,
        None,
    )


def load(
    stream: Any, buffers: Sequence[Any], find: Callable[[Path], Any] | None, parts: dict[int, Any] | None
) -> tuple[Any, ...]:
    """Rebuild what `dump` wrote, and make its definitions findable as in the caller. Fills `parts`, if given."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, path: Path) -> Any:
            assert find
            return find(path)

    unpickler = Unpickler(io.BytesIO(stream), buffers=buffers)
    values = tuple(unpickler.load())
    definitions, sources = unpickler.load()
    if parts is not None:
        parts.update(_first(unpickler.memo.copy().items()))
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
    return _unpack_one, (serialize({definition.__name__: definition}, ()).packed(sys.maxsize),)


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
    return [module for module in modules if module not in known and not is_importable(module)]


def is_importable(module: ModuleType) -> bool:
    spec = getattr(module, "__spec__", None)
    if spec is None or getattr(spec, "_initializing", False):
        return False
    return _found_again(origins.top(module.__name__), tuple(sys.path))


@functools.lru_cache(maxsize=1024)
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
