"""Digests that differ whenever a trial could tell two values apart, and are the same in every process."""

from __future__ import annotations

import enum
import functools
import hashlib
import pathlib
import pickle
from collections import OrderedDict
from collections.abc import Generator, Iterable, Mapping, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal

import cloudpickle

from isolate._backend import Backend, imported
from isolate._store.migrations.old_names import as_in_keys
from isolate._system import origins

from . import anatomy
from .anatomy import SCALARS, is_named, is_own, setting

_DEEPEST = 100_000  # an object may make new parts for ever
Steps = Generator[Any, str, list[str]]  # yields parts, is sent their digests, and returns words to hash
Reading = Literal["whole", "names"]
"""How much of the user's definitions counts: all, or only a name that is unique."""


class NoFingerprint(Exception):
    """A part of the value does not show its state. The text says which."""


def fingerprint(value: Any, backends: Sequence[Backend] = (), reading: Reading = "whole") -> str:
    return Walk(backends, reading, value).run()


def fingerprint_by_value(
    point: dict[Any, Any], backends: Sequence[Backend], reading: Reading, known: dict[int, Any]
) -> str:
    """Digest a point whose values other points share. `known` has those read so far, by id, and gains the rest."""
    digests = {}
    for name, value in point.items():
        if type(value) not in SCALARS and id(value) not in known:
            known[id(value)] = (
                value,
                fingerprint(value, backends, reading),
            )  # held, so that its id stays its own
        digests[name] = value if type(value) in SCALARS else known[id(value)][1].encode()
    return fingerprint(digests, backends, reading)


class Walk:
    """Has a stack of its own, since values may be deep, and reads a shared part only once."""

    protocol = 4

    def __init__(self, backends: Sequence[Backend], reading: Reading, root: Any) -> None:
        self._backends, self._reading, self._root = backends, reading, root
        self._imported = imported(backends)

    def run(self) -> str:
        seen: dict[int, tuple[Any, str | int]] = {}  # a digest, or the depth of a part still being read
        stack: list[tuple[Any, Steps]] = [(None, _each("", [self._root]))]
        answer: Any = None
        while stack:
            owner, steps = stack[-1]
            try:
                part = steps.send(answer)
            except StopIteration as end:
                answer = hashlib.sha256(repr(end.value).encode("utf-8", "backslashreplace")).hexdigest()
                seen[id(stack.pop()[0])] = owner, answer
                continue
            except Exception as error:
                for _ in range(self._unreadable([outer for outer, _ in stack], error)):
                    answer = type(stack.pop()[0]).__qualname__
                continue
            if type(part) in SCALARS:
                answer = hex(part) if type(part) is int else repr(part)  # repr refuses a huge integer
            elif id(part) in seen:
                known = seen[id(part)][1]
                answer = known if isinstance(known, str) else f"^{len(stack) - known}"
            elif len(stack) > _DEEPEST:
                answer = self._endless(part)
            else:
                seen[id(part)] = part, len(stack)
                stack.append((part, self._read(part)))
                answer = None
        return str(answer)

    def _unreadable(self, owners: list[Any], error: Exception) -> int:
        """Return how many of the innermost parts count as one, by the type of the outermost of them."""
        if not any(isinstance(owner, type) for owner in owners):
            raise NoFingerprint(f"a {type(owners[-1]).__qualname__} ({error})") from None
        return 1  # a class's machinery, such as a descriptor or a lock

    def _endless(self, part: Any) -> str:
        raise NoFingerprint(f"a {type(part).__qualname__} (it is nested without end)")

    def _hash(self) -> Any:
        return hashlib.sha256()

    def _column(self, column: Any) -> Any:
        return column.to_numpy()

    def _read(self, value: Any) -> Steps:
        kind = type(value)
        if kind is anatomy.Elements:
            return ["memoryview", self._of_bytes(value.pieces())]
        if kind in (bytes, bytearray, memoryview, pickle.PickleBuffer):
            view = value.raw() if kind is pickle.PickleBuffer else memoryview(value)
            return [kind.__name__, self._of_bytes([view if view.c_contiguous else bytes(view)])]
        if kind in (list, tuple):
            if len(value) > 100 and set(map(type, value)) <= SCALARS:
                return [kind.__name__, repr(value)]  # a column of text
            return (yield from _each(kind.__name__, value))
        if kind in (set, frozenset):
            return [kind.__name__, *sorted((yield from _each("", value)))]
        if kind is dict:
            words = []
            keys = (yield from _each("", list(value)))[1:]
            for key, item in sorted(zip(keys, value.values(), strict=True), key=lambda pair: pair[0]):
                words.append(f"{key}:{(yield item)}")
            return ["dict", *sorted(words)]
        if issubclass(type(value), (type, FunctionType)):  # on Python 3.10, list[int] claims to be a class
            return (yield from _each("definition", self._definition(value)))
        return (yield from _each("object", self._object(value, kind)))

    def _of_bytes(self, pieces: Iterable[Any]) -> str:
        digest = self._hash()
        for piece in pieces:
            digest.update(piece)
        return str(digest.hexdigest())

    def _definition(self, value: Any) -> Sequence[Any]:
        module, qualname = as_in_keys(value)
        name = str(module), qualname
        named = is_named(value)
        if named and (self._reading == "names" or not is_own(value.__module__)):
            return name
        if isinstance(value, type):
            return *name, value.__bases__, anatomy.members(value)
        held = [value.__defaults__, value.__kwdefaults__, anatomy.cells(value)]
        # A library's globals are its machinery, which changes as it is used.
        library = origins.is_installed_path(value.__code__.co_filename)
        used = None if library else anatomy.used_globals(value)
        return value.__name__, value.__code__, held, used, setting(vars(value))

    def _object(self, value: Any, kind: type) -> Sequence[Any]:
        if isinstance(value, CodeType):
            shape = value.co_argcount, value.co_kwonlyargcount, value.co_varnames, value.co_freevars
            handlers = getattr(value, "co_exceptiontable", b"")
            return "code", value.co_code, value.co_consts, value.co_names, shape, handlers
        if isinstance(value, ModuleType):
            return "module", value.__name__
        if isinstance(value, MethodType):
            return "method", value.__func__, value.__self__
        if isinstance(value, enum.Enum):  # not its class's body: a grid grows by a new member
            return "enum", kind.__module__, kind.__qualname__, value.name, value.value
        if isinstance(value, pathlib.PurePath):
            return "path", kind.__name__, str(value)
        if isinstance(value, functools.partial):
            return kind, value.func, value.args, value.keywords
        if generator := anatomy.shared_generator(value):
            return "generator", generator
        if (content := anatomy.data(value, self._backends, self._column)) is not None:
            return kind, content
        if model := anatomy.read_model(value, self._backends):
            return kind, anatomy.configuration(value, model)
        if isinstance(value, (set, frozenset)):
            return kind, set(value), getattr(value, "__dict__", None)
        if isinstance(value, Mapping) and not isinstance(value, dict):
            return kind, dict(value), getattr(value, "__dict__", None) if is_own(kind.__module__) else None
        return self._pickled(value, kind)

    def _pickled(self, value: Any, kind: type) -> Sequence[Any]:
        answers = (backend.reduce(value, False) for backend in self._imported)
        reduced = next((answer for answer in answers if answer is not NotImplemented), None)
        if reduced is None:
            reducer = cloudpickle.Pickler.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(self.protocol)
        if isinstance(reduced, str):  # a global, such as a built-in function or a cached one
            return kind, getattr(value, "__module__", None), reduced, getattr(value, "__wrapped__", None)
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if type(state) is dict:
            state = anatomy.attributes(value, state)
        pairs = list(pairs or ()) if isinstance(value, OrderedDict) else dict(pairs or ())
        return make, arguments, state, list(items or ()), pairs


def _each(label: str, parts: Iterable[Any]) -> Steps:
    words = [label]
    for part in parts:
        words.append((yield part))
    return words
