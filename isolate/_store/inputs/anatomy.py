"""What makes up the objects whose pickles say too little, or hold names and caches that vary."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import pathlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from isolate._backend import Backend
from isolate._state.text.code import global_names, nested
from isolate._system import origins

SCALARS = frozenset({type(None), bool, int, float, complex, str})
_HEAP_TYPE = 1 << 9
_SMALL = 1000  # items in a container or an array that still counts as a setting
_PIECE = 1 << 16  # elements that are gathered at a time, of an array with gaps
_DEFINITIONS = (type, FunctionType, BuiltinFunctionType, ModuleType)
_SETTINGS = (*_DEFINITIONS, bytes, range, slice, enum.Enum, pathlib.PurePath, re.Pattern)


class Tensor(NamedTuple):
    """What `Backend.read_tensor` returns."""

    elements: Any
    traits: tuple[Any, ...] = (None, None)  # stored keys have two for every tensor


class Model(NamedTuple):
    """What `Backend.read_model` returns."""

    config: Any
    parts: Any
    weights: Iterable[Any]
    pickle_varies: bool


def is_config(value: Any) -> bool:
    """Tell whether an object is just a bag of settings, such as argparse's result or a dataclass."""
    kind = type(value)
    named = kind.__name__ in ("Namespace", "SimpleNamespace") or hasattr(kind, "__dataclass_fields__")
    return named and hasattr(value, "__dict__")


def is_named(definition: Any) -> bool:
    """Tell whether its module and name lead to it, and so to nothing else."""
    if isinstance(definition, type) and not definition.__flags__ & _HEAP_TYPE:
        return True
    try:
        path = definition.__qualname__.split(".")
        return functools.reduce(getattr, path, sys.modules[definition.__module__]) is definition
    except (AttributeError, KeyError):
        return False


def is_own(module: Any) -> bool:
    return isinstance(module, str) and (module == "__main__" or origins.is_users(module))


def is_tensor(value: Any) -> bool:
    return hasattr(type(value), "__dlpack__") and hasattr(value, "dtype")


def read_tensor(value: Any, backends: Sequence[Backend]) -> Tensor | None:
    for backend in backends:
        if answer := backend.read_tensor(value):
            return Tensor(*answer)
    return None


def read_model(value: Any, backends: Sequence[Backend]) -> Model | None:
    for backend in backends:
        if answer := backend.read_model(value):
            return Model(**answer)
    return None


def shared_generator(value: Any) -> str | None:
    """Name a process's global generator, which a trial replaces with its own."""
    for module, name in (("random", "_inst"), ("numpy.random.mtrand", "_rand")):
        if value is getattr(sys.modules.get(module), name, shared_generator):
            return module
    return None


def cells(fn: FunctionType) -> list[Any]:
    filled = []
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):
            filled.append(cell.cell_contents)
    return filled


def setting(value: Any, depth: int = 5) -> Any:
    """Keep what reads as a setting. Of data, models and other live objects, keep only the type."""
    kind = type(value)
    if kind in SCALARS or isinstance(value, _SETTINGS):
        return value
    inner = functools.partial(setting, depth=depth - 1)
    if depth and isinstance(value, (dict, list, tuple, set, frozenset)) and len(value) <= _SMALL:
        if isinstance(value, dict):
            return {key: inner(item) for key, item in value.items()}
        return value if isinstance(value, (set, frozenset)) else (kind.__name__, *map(inner, value))
    if depth and isinstance(value, functools.partial):
        return inner((value.func, value.args, value.keywords))
    if depth and isinstance(value, MethodType):
        return inner((value.__func__, value.__self__))
    if depth and hasattr(value, "__dict__") and (is_config(value) or is_own(kind.__module__)):
        return kind, inner(vars(value))
    if depth and callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        return kind, inner(value.__wrapped__)
    if kind.__module__ == "numpy" and isinstance(getattr(value, "shape", None), tuple):
        return value if math.prod(value.shape) <= _SMALL else kind
    return kind


def used_globals(fn: FunctionType) -> dict[str, Any]:
    """Return the settings that the function reads from its globals, and from the user's modules there."""
    names = global_names(fn.__code__) & fn.__globals__.keys()
    used = {name: fn.__globals__[name] for name in names if not name.startswith("__")}
    for name, module in list(used.items()):
        if isinstance(module, ModuleType) and is_own(module.__name__):
            read = {word for code in nested(fn.__code__) for word in code.co_names} & vars(module).keys()
            used.update({f"{name}.{word}": vars(module)[word] for word in read if not word.startswith("__")})
    return {name: setting(value) for name, value in used.items()}


def members(cls: type) -> dict[str, Any]:
    """Return what a class's body defined, without Python's own bookkeeping."""
    found = {}
    for name, member in vars(cls).items():
        if isinstance(member, property):
            found[name] = member.fget, member.fset
        elif isinstance(member, (staticmethod, classmethod)):
            found[name] = member.__func__, None
        elif isinstance(member, functools.cached_property):
            found[name] = member.func, None
        elif isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
            found[name] = member
    return found


def attributes(owner: Any, state: dict[Any, Any]) -> dict[Any, Any]:
    """Return an object's state without the addresses of its own parts, and in order where it has one."""
    addresses = {id(item) for item in state.values()}
    # What can be iterated, such as a sequence of layers, may keep its order in a plain dict.
    ordered = hasattr(type(owner), "__iter__") and hasattr(type(owner), "__getitem__")
    return {
        name: list(item.items()) if ordered and type(item) is dict else item
        for name, item in state.items()
        if not (type(item) is int and item in addresses)
    }


def data(value: Any, backends: Sequence[Backend], column: Callable[[Any], Any]) -> Any:
    """Return the content of an array, tensor, table or sparse matrix, however it is laid out; else None.

    `column` gives that of a table's column or index.
    """
    numpy, kind = sys.modules.get("numpy"), type(value)
    if numpy is None:
        return None
    if kind in (numpy.ndarray, numpy.memmap) or isinstance(value, numpy.generic):
        return _elements(numpy.asarray(value))
    if is_tensor(value) and not isinstance(value, numpy.ndarray):
        with contextlib.suppress(TypeError, RuntimeError, AttributeError):  # sparse, say: its pickle will do
            tensor = read_tensor(value, backends) or Tensor(value)
            extra = vars(value) if is_own(kind.__module__) else None
            return (str(value.dtype), *tensor.traits), extra, _elements(numpy.asarray(tensor.elements))
    if hasattr(kind, "nnz") and hasattr(kind, "tocoo"):
        entries = value.tocoo()
        places = getattr(entries, "coords", None) or (entries.row, entries.col)
        return value.shape, entries.data, [axis.astype("int64") for axis in places]
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame):
        return value.columns, value.index, value.attrs, [(c.dtype, column(c)) for _, c in value.items()]
    if pandas and isinstance(value, pandas.Series):
        return value.name, value.index, value.attrs, value.dtype, column(value)
    if pandas and isinstance(value, pandas.Index):
        return list(value.names), value.dtype, getattr(value, "freqstr", None), column(value)
    return None


def _elements(array: Any) -> Any:
    if array.dtype.names:  # the padding between fields is arbitrary
        return str(array.dtype), array.shape, [array[name] for name in array.dtype.names]
    if array.dtype.char in "gG":  # so is that of a long double
        return str(array.dtype), array.shape, [str(item) for item in array.flat]
    if array.dtype.hasobject:
        return str(array.dtype), array.shape, array.ravel().tolist()
    return str(array.dtype), array.shape, Elements(array)


class Elements:
    """The bytes of an array in C's order, which are never all copied at once."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def pieces(self) -> Iterator[Any]:
        array, numpy = self._array, sys.modules["numpy"]
        if not array.nbytes:
            return
        if array.flags.c_contiguous:
            yield array.ravel().view("uint8")
            return
        for piece in numpy.nditer(array, ["external_loop", "buffered"], order="C", buffersize=_PIECE):
            yield numpy.ascontiguousarray(piece).view("uint8")


def configuration(value: Any, model: Model) -> Any:
    """Return what a model was made from, and its weights."""
    # A configuration only names its functions, and a subclass's may leave settings out.
    own = is_own(type(value).__module__)
    held = {
        name: setting(item)
        for name, item in getattr(value, "__dict__", {}).items()
        if (own or isinstance(item, FunctionType)) and not name.startswith("_") and name != "name"
    }
    return model.config, held, model.parts, list(model.weights)
