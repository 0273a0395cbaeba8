"""Which text of a module is the one that the caller runs, if its file has been written since the import."""

from __future__ import annotations

import functools
import os
import warnings
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any

import psutil

from isolate._state.text import bytecode, code
from isolate._state.values import attributes
from isolate._system import ipython

_known: dict[str, tuple[Any, bytes]] = {}  # by path: the module's spec, which a reload renews, and its text


def text_in_use(module: ModuleType, path: str, text: bytes) -> bytes | None:
    """`text` is the file's now. Returns None if the functions in memory are others, and their text is not known.

    An edit of anything else does no harm, since the caller's values are carried. In a notebook an edit is meant
    to count, so there the old text will not do.
    """
    spec, known = _known.get(path, (None, b""))
    is_same_import = spec is module.__spec__
    if (is_same_import and known == text) or not _may_be_newer(module, path) or _defines(text, module, path):
        _known[path] = module.__spec__, text
        return text
    return known if is_same_import and not ipython.shell() else None


def _may_be_newer(module: ModuleType, path: str) -> bool:
    is_as_written = isinstance(module.__loader__, SourceFileLoader)  # pytest's loader rewrites the code
    return is_as_written and (path in _known or os.path.getmtime(path) > _began())


@functools.cache
def _began() -> float:
    return psutil.Process().create_time() - 1


def _defines(text: bytes, module: ModuleType, path: str) -> bool:
    """Tell whether the text has the module's functions as they are in memory, as it does after %autoreload."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            written = list(code.nested(compile(text, path, "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return False
    exact = set(written)
    for fn in _functions(vars(module), module.__name__):
        if fn.__code__.co_filename == path and fn.__code__ not in exact:
            namesakes = (each for each in written if each.co_name == fn.__code__.co_name)
            if _meaning(fn.__code__) not in map(_meaning, namesakes):
                return False
    return True


def _functions(namespace: Any, module: str, depth: int = 2) -> list[FunctionType]:
    found = []
    for value in list(namespace.values()):
        value = value.__func__ if type(value) in (staticmethod, classmethod) else value
        value = value.fget if type(value) is property else attributes(value).get("__wrapped__", value)
        if type(value) is FunctionType:
            found.append(value)
        elif depth and issubclass(type(value), type) and value.__module__ == module:
            found += _functions(vars(value), module, depth - 1)
    return found


def _meaning(function: CodeType) -> Any:
    """A method is loaded in another way if its owner was imported in the same text, which a patch's is not."""
    words, *_ = bytecode.meaning(function)
    steps = zip(words[::2], words[1::2], strict=True)
    named = [(name, operand) for name, operand in steps if name != "PUSH_NULL"]
    return [
        (name.replace("METHOD", "ATTR"), _meaning(operand) if type(operand) is CodeType else operand)
        for name, operand in named
        if "JUMP" not in name and "FOR_ITER" not in name
    ]
