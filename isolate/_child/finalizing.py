"""Finishing a worker's open files without the interpreter's shutdown, by letting go of the user's data."""

from __future__ import annotations

import contextlib
import gc
import io
import itertools
import sys
import threading
import types
import weakref
from typing import Any

from .._host import origins

_FILE = io.IOBase.__base__ or io.IOBase  # the concrete class, for which issubclass is quick
_HOLDERS = (type, types.FunctionType)
_DEFINITIONS = (types.ModuleType, *_HOLDERS)  # finalizers may still need these
_CONSTANTS = (str, bytes, int, float, type(None))
_preloaded = (0, "")  # how many modules the template had, and the last of them


def note_preloaded() -> None:
    global _preloaded
    _preloaded = len(sys.modules), next(reversed(sys.modules))


def close_files() -> None:
    modules = {"__main__", *filter(origins.is_users, _added_modules())}
    files, holders = _survey(modules)
    _call_on_each(files, "flush")
    # Dropping the user's globals finishes what flushing cannot, such as an archive's index.
    threading.excepthook = lambda _: None  # daemon threads are about to lose their globals
    for name in modules:
        namespace = getattr(sys.modules.get(name), "__dict__", {})
        for key in reversed(list(namespace)):
            if not key.startswith("__") and not issubclass(type(namespace[key]), _DEFINITIONS):
                namespace[key] = None
    gc.collect()
    # Classes and functions come second, so that the finalizers above found them whole.
    if sum(map(_empty, holders)):
        gc.collect()
    # An installed module may hold one still. Files such as gzip's write their end only when closed.
    _call_on_each([file for file in files if type(file()).__module__ != "_io"], "close")
    _call_on_each(files, "flush")


def _added_modules() -> list[str]:
    # From the end: even listing the template's modules would copy the page that each name is on.
    count, last = _preloaded
    tail = list(itertools.islice(reversed(sys.modules), max(0, len(sys.modules) - count + 1)))
    return tail if tail[-1:] == [last] else list(sys.modules)  # the trial has removed or moved some


def _survey(modules: set[str]) -> tuple[list[weakref.ref[Any]], list[Any]]:
    """Return every file, and the classes and functions that these modules define."""
    objects = gc.get_objects()  # only those made since the fork: the template froze the rest
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, (_FILE, *_HOLDERS))}
    files, holders = [], []
    for obj in [obj for obj in objects if type(obj) in kinds]:
        if issubclass(type(obj), _FILE):
            files.append(weakref.ref(obj))
        elif isinstance(module := getattr(obj, "__module__", None), str) and module in modules:
            holders.append(obj)
    return files, holders


def _empty(holder: Any) -> int:
    """Drop the data that a class or a function holds, and return how many values that was."""
    keys = [key for key in vars(holder) if not _is_machinery(key) and _is_data(vars(holder)[key])]
    if isinstance(holder, type):
        for key in reversed(keys):
            with contextlib.suppress(TypeError):  # a metaclass written in C may forbid it
                type.__setattr__(holder, key, None)
        return len(keys)
    vars(holder).update(dict.fromkeys(keys))
    dropped = len(keys)
    if count := sum(map(_is_data, holder.__defaults__ or ())):
        holder.__defaults__ = tuple(None if _is_data(value) else value for value in holder.__defaults__)
        dropped += count
    for key in list(holder.__kwdefaults__ or ()):
        if _is_data(holder.__kwdefaults__[key]):
            holder.__kwdefaults__[key] = None
            dropped += 1
    for cell in holder.__closure__ or ():
        with contextlib.suppress(ValueError):  # never filled
            if _is_data(cell.cell_contents):
                cell.cell_contents = None
                dropped += 1
    return dropped


def _is_machinery(key: object) -> bool:
    """Tell the attributes that Python, `enum` and `abc` keep on a class."""
    return not isinstance(key, str) or key == "_abc_impl" or (key.startswith("_") and key.endswith("_"))


def _is_data(value: object) -> bool:
    kind = type(value)
    return not issubclass(kind, (*_DEFINITIONS, *_CONSTANTS)) and not hasattr(kind, "__get__")


def _call_on_each(files: list[weakref.ref[Any]], method: str) -> None:
    for file in files:
        with contextlib.suppress(Exception):  # gone or closed already
            getattr(file(), method)()
