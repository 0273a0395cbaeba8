"""Noticing that the caller changes a trial's globals in mid-sweep, from an Optuna callback for instance."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from isolate._state.pickles.pickling import is_plain
from isolate._state.remarks import Remark
from isolate._state.snapshot import places
from isolate._state.text import code
from isolate._system import origins


class _Global(NamedTuple):
    name: str
    namespace: dict[str, Any]
    reader: Any  # a function, which mypy would take for a method here
    text: str  # stands for its value when the sweep began


class LaterChanges:
    """Watches the plain values that these functions read from globals and from the user's modules."""

    def __init__(self, functions: Sequence[FunctionType]) -> None:
        self._watched: dict[tuple[int, str], _Global] = {}  # by the namespace's id, and the name
        for fn in functions:
            names = code.names(fn.__code__)
            values = (fn.__globals__.get(name) for name in names)
            modules = [vars(v) for v in values if type(v) is ModuleType and origins.is_users(v.__name__)]
            for namespace in (fn.__globals__, *modules):
                for name in names:
                    if name in namespace and (id(namespace), name) not in self._watched:
                        if (text := _text(namespace[name])) is not None:
                            self._watched[id(namespace), name] = _Global(name, namespace, fn, text)

    def find(self) -> Iterator[Remark]:
        for key, watched in list(self._watched.items()):
            if _text(watched.namespace.get(watched.name)) != watched.text:
                del self._watched[key]
                if _is_only_read(watched):
                    yield _remark(watched.reader, watched.name)


def _is_only_read(watched: _Global) -> bool:
    fn, name = watched.reader, watched.name
    is_read = watched.namespace is not fn.__globals__ or name in code.global_names(fn.__code__)
    return is_read and name not in code.operands(fn.__code__, "STORE_GLOBAL")


def _remark(fn: FunctionType, name: str) -> Remark:
    text = (
        f"{fn.__code__.co_filename}, line {fn.__code__.co_firstlineno}: {fn.__name__}() reads "
        f"`{name}`, which has changed since the sweep began. Trials keep the value that it had then. "
        "Fix: put it in the point; with Optuna, read trial.study.user_attrs."
    )
    return Remark((name,), text)


def _text(value: Any) -> str | None:
    if type(value) is not dict and (fields := places.fields(value)) is not None:
        value = dict(fields)
    if not is_plain(value):
        return None
    return str(hash(value)) if type(value) in (str, bytes) else repr(value)  # a text may be a whole corpus
