"""What the user adds to a library's classes and objects, which the library's own pickling knows nothing of."""

from __future__ import annotations

import dataclasses
import enum
import functools
import sys
from collections.abc import Callable
from typing import Any

from cloudpickle import Pickler

from isolate._public import public
from isolate._system import origins

_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__")


class OwnAttributes:
    """Adds to one pickle the user's attributes that a class's own way of pickling may leave out."""

    def __init__(self) -> None:
        self._authors: dict[type, list[type]] = {}

    @functools.cached_property
    def _assigned(self) -> frozenset[str]:
        from isolate._state.text.program import assigned_attributes  # few pickles need it

        return assigned_attributes()

    def reduce(self, obj: Any) -> Any:
        if (kind := type(obj)) not in self._authors:
            # Even looking at the attributes of some built-in objects changes their pickles, and so their seeds.
            is_pythons = origins.top(str(kind.__module__)) in sys.stdlib_module_names
            bases = (
                ()
                if is_pythons or issubclass(kind, enum.Enum) or not kind.__dictoffset__
                else kind.__mro__[:-1]
            )
            self._authors[kind] = [base for base in bases if any(name in vars(base) for name in _PICKLING)]
        if not (authors := self._authors[kind]) or not (attributes := getattr(obj, "__dict__", None)):
            return NotImplemented
        names = [name for name in attributes if isinstance(name, str) and name[:1] != "_"]
        if not origins.is_own(kind.__module__) or any(origins.is_own(base.__module__) for base in authors):
            names = [name for name in names if name in self._assigned]  # its author knew of the others
        own = {name: attributes[name] for name in names if _is_data(attributes[name])}
        if (
            not own
            or kind in Pickler.dispatch_table
            or isinstance(reduced := obj.__reduce_ex__(5), str)
            or len(reduced) > 5
        ):
            return NotImplemented
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if isinstance(state, dict) and own.keys() <= state.keys():
            return reduced
        return make, arguments, (state, own), items, pairs, _restore


def _is_data(value: Any, depth: int = 4) -> bool:
    """Tell numbers, text and arrays from the handles and caches that a library leaves out on purpose."""
    if type(value) in (list, tuple, set, dict):
        items = value.values() if type(value) is dict else value
        return depth > 0 and all(_is_data(item, depth - 1) for item in items)
    return value is None or isinstance(value, (int, float, str, bytes)) or hasattr(type(value), "__array__")


@public
def _restore(obj: Any, both: tuple[Any, dict[str, Any]]) -> None:
    state, own = both
    if state is not None and hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(obj).update(attributes or {})
        for name, value in slots.items():
            setattr(obj, name, value)
    vars(obj).update(own)


def with_fields(cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Show a dataclass's fields to the base class that registers it.

    cloudpickle makes the class empty and fills it afterwards, when `__init_subclass__` has run.
    """
    if "__dataclass_fields__" not in vars(cls) or not any(
        "__init_subclass__" in vars(b) for b in cls.__mro__[1:-1]
    ):
        return reduced
    own = [field for field in dataclasses.fields(cls) if field.name in vars(cls).get("__annotations__", ())]
    namespace: dict[str, Any] = {"__annotations__": {field.name: "object" for field in own}}
    for field in own:
        # The real default may refer to the class itself, and comes with the rest.
        default: Any = {} if field.default is field.default_factory else {"default_factory": tuple}
        if default or field.metadata:
            metadata = dict(field.metadata)
            namespace[field.name] = dataclasses.field(
                **default, kw_only=bool(field.kw_only), metadata=metadata
            )
    return _make_with_fields, (*reduced[:2], namespace), *reduced[2:]


def _make_with_fields(make: Callable[..., type], arguments: tuple[Any, ...], fields: dict[str, Any]) -> type:
    metaclass, name, bases, namespace, *rest = arguments
    try:
        return make(metaclass, name, bases, namespace | fields, *rest)
    except Exception:  # a base class may add fields of its own, and refuse to find them there already
        return make(*arguments)
