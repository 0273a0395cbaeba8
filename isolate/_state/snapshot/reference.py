"""A reference import: modules as a new interpreter makes them in the caller's own surroundings.

It tells what the caller has changed from what a module works out from its process, such as a rank or a device.
It costs an interpreter and the imports, so it is made only for a value that is in doubt, and remembered.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import pickle
import subprocess
import sys
import time
import zlib
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from isolate._backend import Backend, imported, known_backends, known_libraries
from isolate._state.pickles import pickling
from isolate._state.values import SCALARS
from isolate._system import origins
from isolate._workers.wire import orders
from isolate._workers.wire.messages import Path

from . import places
from .places import ModuleVariable

_SMALL = 8192  # bytes of pickle, which a generator's state fits in
_FRESH = 5.0  # seconds for which an import also answers for values that were not asked about


class TakenOver(NamedTuple):
    """A part of the caller's state that a worker has applied."""

    module: str
    apply: bytes  # the pickle of a function, to call once that module is imported


Changes = tuple[TakenOver, ...]


class Doubt(NamedTuple):
    """A place where a worker's import differs from the caller's value.

    That may be only because the module has read what the worker had taken over in other modules, as
    `STEPS = 10 * config.EPOCHS` does. So the reference takes those `changes` over too.
    """

    path: Path
    changes: Changes


class _Reference(NamedTuple):
    version: Any  # of the module, of the files that it may import, and of the changes that it may read
    made: float
    signatures: dict[Path, int]
    asked: set[Path]


_own_modules: dict[str, _Reference] = {}


def signature(value: Any, backends: Sequence[Backend]) -> int | None:
    """Return a number that stands for a small value; None for any other."""
    if (pickled := small_pickle(value, backends)) is None:
        return None
    with contextlib.suppress(ValueError):  # an integer with too many digits
        return zlib.crc32(ascii(value).encode() if type(value) in SCALARS else pickled)
    return None


def small_pickle(value: Any, backends: Sequence[Backend]) -> bytes | None:
    if type(value) in (list, tuple, set, dict, str, bytes) and len(value) > _SMALL:
        return None
    try:
        pickling.Pickler(file := pickling.Limited(_SMALL), backends, returning=True).dump(value)
    except Exception:
        return None
    return file.getvalue()


def answer(doubt: Doubt) -> int | None:
    """In the caller: return the signature of a place in one of the user's modules, as the reference has it.

    A value that is first asked about late gets a new import, since it may be the time of day.
    """
    path, name = doubt.path, doubt.path[0]
    version, known = [_version(name), doubt.changes], _own_modules.get(name)
    is_fresh = known and (path in known.asked or time.monotonic() < known.made + _FRESH)
    if known is None or known.version != version or not is_fresh:
        signatures = _in_new_interpreter("signatures", name, doubt.changes) or {}
        known = _own_modules[name] = _Reference(
            version, time.monotonic(), signatures, known.asked if known else set()
        )
    known.asked.add(path)
    return known.signatures.get(path)


def _version(module: str) -> list[Any]:
    """An answer from before an edit would pass the edited value off as one that belongs to the process."""
    found: list[Any] = [getattr(sys.modules.get(module), "__spec__", None)]
    for name in origins.users_modules():
        with contextlib.suppress(OSError):
            found.append(os.stat(origins.location(sys.modules.get(name)) or "").st_mtime_ns)
    return found


def changed_in_packages(candidates: Collection[ModuleVariable]) -> list[ModuleVariable]:
    """Return the variables of installed modules that differ from a clean import's, where two of those agree."""
    wanted = tuple(sorted(candidates, key=repr))
    clean = _clean_outlines(wanted, 1)
    differing = [each for each, now in outlines(wanted).items() if clean.get(each, now) != now]
    return [each for each in differing if _clean_outlines(wanted, 2).get(each) == clean[each]]


def made_by_importing(modules: Collection[str], variables: list[ModuleVariable]) -> list[ModuleVariable]:
    """Return those that are as the user's modules leave them, as a registry is that their decorators fill."""
    imported = _clean_outlines(tuple(variables), 1, tuple(sorted(modules))) if variables and modules else {}
    return [each for each, now in outlines(variables).items() if imported.get(each) == now]


@functools.lru_cache(maxsize=64)
def _clean_outlines(
    wanted: tuple[ModuleVariable, ...], turn: int, after: tuple[str, ...] = ()
) -> dict[ModuleVariable, str]:
    return dict(_in_new_interpreter("outlines", wanted, after) or {})


def _in_new_interpreter(job: str, *subject: Any) -> Any:
    """Returns None if the import fails there. Then nothing is known, and the caller's values win."""
    path = [os.path.abspath(each) for each in sys.path if isinstance(each, str)]
    order = pickle.dumps((job, subject, sys.argv))
    done = subprocess.run(orders.command((), "reference", (), path), input=order, capture_output=True)
    return pickle.loads(done.stdout) if done.returncode == 0 and done.stdout else None


def signatures(module: str, changes: Changes) -> dict[Path, int]:
    _apply_on_import(changes)
    importlib.import_module(module)
    backends = imported([*known_backends().values(), *known_libraries()])
    leaves = (leaf for path, value in places.of_module(module).items() for leaf in _leaves(path, value, 4))
    return {path: found for path, value in leaves if (found := signature(value, backends)) is not None}


def _apply_on_import(changes: Changes) -> None:
    exec_module = SourceFileLoader.exec_module

    def apply(modules: Collection[str]) -> None:
        for change in changes:
            if change.module in modules:
                with contextlib.suppress(Exception):  # such as an instance of the script's class
                    pickle.loads(change.apply)()

    def and_change(loader: SourceFileLoader, module: ModuleType) -> None:
        exec_module(loader, module)
        apply([loader.name])

    SourceFileLoader.exec_module = and_change  # type: ignore[method-assign,assignment]
    apply(["", *sys.modules])  # a backend without a module is for any process


def _leaves(path: Path, value: Any, depth: int) -> Iterator[tuple[Path, Any]]:
    yield path, value
    for name, part in list((places.fields(value) or {}).items()) if depth else ():
        yield from _leaves((*path, name), part, depth - 1)


def outlines(wanted: Collection[ModuleVariable], after: Collection[str] = ()) -> dict[ModuleVariable, str]:
    for name in after:
        importlib.import_module(name)
    found = {}
    for variable in wanted:
        found[variable] = "missing"
        with contextlib.suppress(Exception):
            importlib.import_module(variable.module)
            found[variable] = outline(variable.value())
    return found


def outline(value: Any, depth: int = 4) -> str:
    """Describe any value in a way that is the same in every process, with only the type of an object."""
    kind = type(value)
    if kind in SCALARS:
        return ascii(value)
    if issubclass(kind, (type, FunctionType)):
        return f"{value.__module__}.{value.__qualname__}"
    if depth and issubclass(kind, dict):
        return repr(sorted(f"{outline(k, depth - 1)}: {outline(v, depth - 1)}" for k, v in dict.items(value)))
    if depth and issubclass(kind, (set, frozenset)):
        return repr(sorted(outline(item, depth - 1) for item in value))
    if depth and (issubclass(kind, (list, tuple)) or kind.__name__ == "deque"):
        return repr([outline(item, depth - 1) for item in value])
    return "module" if issubclass(kind, ModuleType) else kind.__name__
