"""Digests that are equal for equal values, in any process. Seeds and resume files depend on them."""

from __future__ import annotations

import enum
import functools
import hashlib
import numbers
import pathlib
import sys
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .._parts import OLD_SPELLING
from .._shipping.code import global_names
from .._shipping.pickling import is_plain


def digest(value: Any) -> str:
    return hashlib.sha256(_spell(value, ()).encode("utf-8", "backslashreplace")).hexdigest()[:32]


def is_config(value: Any) -> bool:
    """Tell whether an object is just a bag of settings, such as argparse's result or a dataclass."""
    kind = type(value)
    named = kind.__name__ in ("Namespace", "SimpleNamespace") or hasattr(kind, "__dataclass_fields__")
    return named and hasattr(value, "__dict__")


def function_digest(fn: Any) -> str:
    """Digest what an edit or a rerun usually changes: the code, and the settings that are bound to it."""
    if isinstance(fn, functools.partial):
        return digest((function_digest(fn.func), _settings(fn.args), _settings(fn.keywords.values())))
    if not isinstance(fn, FunctionType):
        return digest(_settings(getattr(getattr(fn, "__self__", fn), "__dict__", {}).values()))
    used = [
        fn.__globals__.get(name) for name in sorted(global_names(fn.__code__)) if not name.startswith("__")
    ]
    cells = [cell.cell_contents for cell in fn.__closure__ or () if _is_filled(cell)]
    defaults = [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    return digest((fn.__code__, _settings([*defaults, *cells, *used])))


def _settings(values: Iterable[Any]) -> list[Any]:
    spread = (item for value in values for item in (vars(value).values() if is_config(value) else [value]))
    return [item for item in spread if item is not None and is_plain(item)]


def _constants(fn: FunctionType) -> dict[str, Any]:
    used = {name: fn.__globals__.get(name) for name in global_names(fn.__code__) if not name.startswith("__")}
    return {name: value for name, value in used.items() if isinstance(value, (int, float, str))}


def trial_seed(seed: int, point: str, repeat: int) -> int:
    """Return a seed that fits every generator, and depends on nothing but these three."""
    return int(digest((seed, point, repeat))[:8], 16) >> 1


def _spell(value: Any, parents: tuple[int, ...]) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__qualname__}.{value.name}"
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, str):
        return str.__repr__(value)
    if isinstance(value, numbers.Integral):
        return repr(int(value))
    if isinstance(value, float):
        return repr(float(value))
    if isinstance(value, (bytes, bytearray)):
        return hashlib.sha256(value).hexdigest()
    if id(value) in parents or len(parents) > 60:
        return "..."
    inside = (*parents, id(value))
    if isinstance(value, Mapping):
        items = (f"{_spell(key, inside)}:{_spell(item, inside)}" for key, item in value.items())
        return "{" + ",".join(sorted(items)) + "}"
    if isinstance(value, (set, frozenset)):
        return "{" + ",".join(sorted(_spell(item, inside) for item in value)) + "}"
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return _spell(value._asdict(), inside)
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(_spell(item, inside) for item in value) + "]"
    return _spell(_parts(value), inside)


def _parts(value: Any) -> Any:
    """Take an object apart into simpler ones, leaving out addresses, file names and line numbers."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames
    if isinstance(value, FunctionType) and "<" in value.__qualname__:  # many can share such a name
        cells = [cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell)]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, _constants(value)
    if isinstance(value, (type, FunctionType)):
        return OLD_SPELLING.get(value) or (value.__module__, value.__qualname__)
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, pathlib.PurePath):
        return "path", str(value)
    if (array := _as_array(value)) is not None:
        if array.ndim == 0 or array.dtype.hasobject:
            return array.tolist()
        return str(array.dtype), array.shape, array.tobytes()
    try:
        reduced = value.__reduce_ex__(2)
    except Exception:
        return type(value), getattr(value, "__dict__", None)
    if isinstance(reduced, str):
        return reduced
    return [list(part) if hasattr(part, "__next__") else part for part in reduced]


def _as_array(value: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy is None or not hasattr(value, "dtype") or hasattr(value, "index") or hasattr(value, "mask"):
        return None
    try:
        return numpy.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except TypeError:  # a type that NumPy lacks, such as bfloat16
        return numpy.asarray(value.tolist())


def _is_filled(cell: Any) -> bool:
    try:
        return cell.cell_contents is cell.cell_contents
    except ValueError:
        return False
