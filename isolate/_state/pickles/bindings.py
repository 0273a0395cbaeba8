"""The variables of code that came by value, which loading more such code would set back to the caller's."""

from __future__ import annotations

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from isolate._backend import Backend
from isolate._state.text import code
from isolate._state.text.calls import called_from

from . import functions, parcel, pickling


class Binding(NamedTuple):
    value: Any
    assign: Callable[[Any], None]


Key = tuple[int, str]  # the id of a namespace, a cell or a class, and the variable's name


def current() -> dict[Key, Binding]:
    found = {}
    for namespace in (vars(sys.modules["__main__"]), *functions.namespaces.values()):
        for name, value in list(namespace.items()):
            found[id(namespace), name] = Binding(value, functools.partial(namespace.__setitem__, name))
    for (_, name), cell in list(functions.cells.items()):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[id(cell), name] = Binding(
                cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
            )
    for cls in [definition for definition in list(pickling.received_tokens) if isinstance(definition, type)]:
        for name, value in vars(cls).items():
            found[id(cls), name] = Binding(value, functools.partial(setattr, cls, name))
    return found


@contextlib.contextmanager
def keeping(keys: Collection[Key] | None = None) -> Iterator[None]:
    """Leave these variables as they are, or else all of them."""
    before = current() if keys is None or keys else {}
    try:
        yield
    finally:
        after = current() if before else {}
        for key, binding in before.items():
            if (keys is None or key in keys) and key in after and after[key].value is not binding.value:
                binding.assign(binding.value)


def changed_by(
    function: Callable[..., Any], arguments: Sequence[Any], backends: Sequence[Backend]
) -> set[Key]:
    """Call the function. Return the variables that it has assigned, or whose objects it has changed."""
    names = {name for fn in called_from([function]) for name in code.variables(fn.__code__)}
    before = current()
    contents = {
        key: _content(binding.value, backends)
        for key, binding in before.items()
        if key[1] in names or any(binding.value is argument for argument in arguments)
    }
    function(*arguments)
    return {
        key
        for key, (value, _) in current().items()
        if key not in before
        or before[key].value is not value
        or (key in contents and contents[key] != _content(value, backends))
    }


def _content(value: Any, backends: Sequence[Backend]) -> list[int] | None:
    if callable(value) and hasattr(value, "__qualname__"):  # its variables are looked at one by one
        return []
    try:
        pickled = parcel.dump((value,), backends)
    except Exception:  # it could be sent, so it has changed
        return None
    return [zlib.crc32(buffer) for buffer in (pickled.stream[: pickled.length], *pickled.buffers)]
