"""The code that a trial can reach and the values that it is given, each digested under its own name.

- A variable counts as far as the code reads it: `args.lr` does not depend on the rest of `args`.
- A function of an importable module counts only by its values. Its code is the module's file, which the trial
  is seen to import.
- A name that only one of two calls has is no change. So wherever names can come and go without other code,
  one entry lists them.
"""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

from isolate._backend import Backend
from isolate._external import External
from isolate._state.pickles import hidden, parcel
from isolate._state.snapshot import by_name
from isolate._state.text import bytecode, code
from isolate._state.text.calls import imported_by
from isolate._state.values import MISSING, attributes
from isolate._store.rows import Inputs
from isolate._system import origins

from . import anatomy
from .anatomy import SCALARS, is_named
from .input_digest import digest_of, is_users_function

METRICS = "metrics="  # this entry has the patterns themselves
_MOST_TEXTS = 200


class Given:
    def __init__(self, backends: Sequence[Backend], calling: Collection[str]) -> None:
        """`calling` are the files from which the sweep is started. They count as the script does."""
        self._calling = calling
        self.inputs: Inputs = {}
        self.names: set[str] = set()  # that the code mentions, as identifiers or as texts
        self.by_text: Mapping[str, Any] = {}  # the script's globals that a string may stand for
        self._texts: set[str] = set()
        self._backends = backends
        self._labelled: dict[str, Any] = {}  # held, so that their ids stay their own
        self._followed: dict[int, Any] = {}
        self._functions: list[FunctionType] = []
        self._met: list[Any] = []

    def copy(self) -> Given:
        other = copy.copy(self)
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        return other

    def add_function(self, fn: Any, role: str = "the function") -> None:
        """Add what a trial calls, and all that it leads to."""
        if isinstance(fn, External):
            program, self.inputs[METRICS] = fn.as_input()
            self.add("the command", program)
        elif isinstance(fn, functools.partial):
            self.add_values(f"the arguments of {code.name_of(fn)}()", fn.keywords)
            self.add(f"the arguments of {code.name_of(fn)}()", fn.args)
            return self.add_function(fn.func, role)
        elif type(fn) is MethodType and is_users_function(fn.__func__):
            self._add_method(fn.__self__, fn.__func__)
        elif not isinstance(fn, type) and is_users_function(call := type(fn).__call__):
            self._add_method(fn, call)
        elif fn is not None:
            self.add(code.name_of(fn) if type(fn) is FunctionType else f"{code.name_of(fn)}()", fn)
        self.add(
            role, None if fn is None else [isinstance(fn, External) or code.name_of(fn), type(fn).__name__]
        )
        self._follow_all()

    def _add_method(self, owner: Any, method: FunctionType) -> None:
        """An object counts as far as its method reads it, so it may also keep the results or its start time."""
        if id(method) in self._followed:
            return
        self.add(_full_name(method), method)
        for read in bytecode.reads_of_first_argument(method.__code__):
            key = read.steps[0][1] if read.steps and read.steps[0][0] == "attribute" else ""
            member = inspect.getattr_static(owner, key, None) if key else owner
            member = member.fget if type(member) is property else member
            if key not in attributes(owner) and is_users_function(member):
                self._add_method(owner, member)
            elif (
                key
                and key not in attributes(owner)
                and member is not None
                and not hasattr(type(member), "__get__")
            ):
                self.add(f"self.{key}", member)
            else:
                self.add(*_narrowed("self", owner, read.steps))

    def add_values(self, holder: str, values: Mapping[str, Any]) -> None:
        self.add(holder, sorted(values))
        for name in sorted(values):
            self.add(name, values[name])
        self._follow_all()

    def definitions_in(self, value: Any) -> list[Any]:
        """Return the user's code in a point. The rest of it is in the point's key."""
        met: list[Any] = []
        digest_of(value, self._backends, met)
        return met

    def add_definitions(self, definitions: Sequence[Any]) -> None:
        self._met += definitions
        self._follow_all()

    def add_named_by_text(self, texts: Iterable[str]) -> None:
        """Add the script's globals that the code may look up by a string, of its own or among `texts`.

        With `globals()` or `eval` that could be any. But a script's start time, or a notebook's last results,
        is no input; so a value counts only if a string has its name, or the start or end of it.
        """
        classes = [each for each in self._followed.values() if isinstance(each, type)]
        self.by_text, _ = by_name.wanted(self._functions, classes)
        is_any = by_name.may_want_any(self._functions)
        words = tuple({word for text in (*self._texts, *texts) for word in re.findall(r"\w+", text)})
        for name, value in sorted(self.by_text.items()):
            is_spelt = name.startswith(words) or name.endswith(words)
            if not is_any or is_spelt or isinstance(value, (type, FunctionType)):
                self.add(name, value)
        self._follow_all()

    def add(self, name: str, value: Any) -> None:
        label = f"{name}()" if is_users_function(value) else name
        for number in itertools.count(2):
            if label not in self._labelled:
                break
            if self._labelled[label] is value:
                return
            label = f"{label.partition('#')[0]}#{number}"
        self._labelled[label] = value
        if is_users_function(value):
            own_code = value.__qualname__ if _is_in_a_file(value, self._calling) else value.__code__
            held = own_code, value.__defaults__, value.__kwdefaults__, anatomy.setting(vars(value))
            self.inputs[label] = digest_of(held, self._backends, self._met)
            self._follow(value, with_closure=True)
        else:
            self.inputs[label] = digest_of(value, self._backends, self._met)

    def _follow_all(self) -> None:
        while self._met:
            # Sorted, since a set yields them in another order in each run, and that would number them anew.
            met, self._met = sorted(self._met, key=_full_name), []
            for definition in met:
                if isinstance(definition, FunctionType) and not is_named(definition):
                    self._follow(definition, with_closure=False)  # the rest is in the value that holds it
                elif isinstance(definition, FunctionType):
                    self.add(_full_name(definition), definition)
                elif type(definition) is hidden.CACHED:  # trials get what it holds, and never read that anew
                    for *arguments, result in hidden.cached_calls(definition):
                        call = digest_of(arguments, self._backends, [])
                        self.inputs[f"what {_full_name(definition)}() holds#{call}"] = digest_of(
                            result, self._backends, self._met
                        )
                elif id(definition) not in self._followed:
                    self._followed[id(definition)] = definition
                    self._add_members(definition)

    def _add_members(self, holder: type | ModuleType) -> None:
        if isinstance(holder, type):
            members, bases = anatomy.members(holder), holder.__bases__
            if fields := vars(holder).get("__pydantic_fields__"):
                members["fields"] = fields
        else:
            members, bases = {k: v for k, v in vars(holder).items() if not k.startswith("__")}, ()
        name = _full_name(holder)
        self.add(f"{name}#members", (bases, sorted(members) if isinstance(holder, type) else ()))
        for key in sorted(members):
            if not isinstance(members[key], ModuleType):
                self.add(f"{name}.{key}", members[key])

    def _follow(self, fn: FunctionType, with_closure: bool) -> None:
        if id(fn) in self._followed:
            return
        self._followed[id(fn)] = fn
        self._functions.append(fn)
        names = code.names(fn.__code__)
        texts = {text for part in code.nested(fn.__code__) for text in part.co_consts if type(text) is str}
        self._texts |= texts - {fn.__doc__}
        self.names |= names | texts
        module, closure = fn.__globals__.get("__name__"), code.closure(fn) if with_closure else {}
        for read in bytecode.reads(fn.__code__):
            variables = fn.__globals__ if read.is_global else closure
            if read.name in variables and (read.name == "__class__" or not read.name.startswith("__")):
                prefix = f"{module}." if read.is_global and module != "__main__" else ""
                self.add(*_narrowed(prefix + read.name, variables[read.name], read.steps))
        for name in dict.fromkeys(filter(origins.is_users, imported_by(fn))):
            namespace = vars(sys.modules[name])
            for key in sorted(names & namespace.keys()):
                if not isinstance(namespace[key], ModuleType) and not key.startswith("__"):
                    self.add(f"{name}.{key}", namespace[key])

    def texts_in(self, arguments: Any) -> list[str]:
        """Return what may be paths. Within settings, only those whose names the code mentions."""
        top = arguments.values() if type(arguments) is dict else [arguments]
        texts = itertools.chain.from_iterable(_texts(value, self.names, 4) for value in top)
        return list(itertools.islice(texts, _MOST_TEXTS))


def shown(label: str) -> str:
    return label.partition("#")[0]


def _full_name(definition: Any) -> str:
    if isinstance(definition, ModuleType):
        return definition.__name__
    module = definition.__module__
    return str(definition.__qualname__ if module == "__main__" else f"{module}.{definition.__qualname__}")


def _is_in_a_file(fn: FunctionType, calling: Collection[str]) -> bool:
    if fn.__code__.co_filename in calling:
        return False
    module = sys.modules.get(fn.__module__)
    return (
        fn.__module__ != "__main__" and module is not None and is_named(fn) and parcel.is_importable(module)
    )


def _narrowed(name: str, value: Any, steps: Sequence[tuple[str, str]]) -> tuple[str, Any]:
    """Follow the steps for as long as each only picks a part."""
    for kind, key in steps:
        if kind == "item" and type(value) is dict and key in value:
            name, value = f"{name}[{key!r}]", value[key]
        elif kind == "attribute" and (part := _plain_attribute(value, key)) is not MISSING:
            name, value = f"{name}.{key}", part
        else:
            break
    return name, value


def _plain_attribute(holder: Any, key: str) -> Any:
    part = attributes(holder).get(key, MISSING)
    if issubclass(type(holder), ModuleType):
        return part if origins.is_own(attributes(holder).get("__name__")) else MISSING
    if type(holder) is type and anatomy.is_own(holder.__module__):
        return MISSING if hasattr(type(part), "__get__") else part
    is_bag = not isinstance(holder, type) and (
        anatomy.is_config(holder) or anatomy.is_own(type(holder).__module__)
    )
    return part if is_bag and not hasattr(getattr(type(holder), key, None), "__set__") else MISSING


def _texts(value: Any, names: Collection[str], depth: int) -> Iterator[str]:
    if isinstance(value, (str, os.PathLike)):
        if isinstance(text := os.fspath(value), str) and 0 < len(text) < 1024:
            yield text
    elif depth and type(value) not in SCALARS:
        parts: Any = ()
        if isinstance(value, (list, tuple)):
            parts = value[:_MOST_TEXTS]
        elif isinstance(value, dict) or anatomy.is_config(value):
            fields = itertools.islice(
                (value if isinstance(value, dict) else vars(value)).items(), _MOST_TEXTS
            )
            parts = [part for name, part in fields if name in names]
        for part in parts:
            yield from _texts(part, names, depth - 1)
