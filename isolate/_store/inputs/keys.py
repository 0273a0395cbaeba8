"""Digests as version 0.1.0 made them. Seeds and its resume files depend on them, so they must not change.

They lose too much of some values. `sound_digest` has none for those, and `fingerprint` tells all apart.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import hashlib
import numbers
import pathlib
import sys
from collections import OrderedDict
from collections.abc import Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, Literal

from isolate._backend import Fault, Settings, Usage
from isolate._state.text.code import global_names
from isolate._store.migrations.old_names import as_in_keys

from .anatomy import cells, has_config, is_config, is_named, is_own, is_tensor, shared_generator

Use = Literal["seed", "entry"]  # an entry of a resume file must be beyond doubt
# Every width of number in a tensor's storage was read as the widest. The usual width keeps that seed.
_USUAL = {"float32": "float64", "int64": "int64", "bool": "bool"}
# Fields that version 0.1.0 lacked, which count only if they are not as here.
_NEWER_FIELDS: dict[type, dict[str, Any]] = {
    Fault: {"certain": True, "by_driver": False, "keeps_reserve": False},
    Settings: {"measuring": False},
    Usage: {"refused": False},
}


def digest(value: Any, strict: Use | None = None) -> str:
    return hashlib.sha256(_spell(value, (), strict).encode("utf-8", "backslashreplace")).hexdigest()[:32]


def sound_digest(value: Any, use: Use) -> str | None:
    """Return None if unlike values would share the digest, or equal ones would not."""
    try:
        return digest(value, use)
    except Exception:
        return None


def trial_seed(seed: int, point: str, repeat: int) -> int:
    """Return a seed that fits every generator, and depends on nothing but these three."""
    return int(digest((seed, point, repeat))[:8], 16) >> 1


def _constants(fn: FunctionType) -> dict[str, Any]:
    used = {name: fn.__globals__.get(name) for name in global_names(fn.__code__) if not name.startswith("__")}
    return {name: value for name, value in used.items() if isinstance(value, (int, float, str))}


class _Unsound(Exception):
    pass


def _is_misread(value: Any, use: Use) -> bool:
    """Tell whether `_spell` drops what this object is, or takes in what differs from process to process."""
    if isinstance(value, type) and not issubclass(type(value), type):  # list[int], on Python 3.10
        return True
    if isinstance(value, (type, FunctionType)):
        return not is_named(value) and (isinstance(value, type) or "<" not in value.__qualname__)
    if isinstance(value, enum.Enum):
        return value.name is None  # combined flags
    if isinstance(value, OrderedDict):
        return len(value) > 1
    if isinstance(value, (str, Mapping, list, tuple, ModuleType)):
        return False
    if has_config(value):
        return hasattr(value, "variables") or getattr(value, "seed", None) != value.get_config().get("seed")
    if _looks_like_array(value, use):
        if _usual_storage(value):
            return use != "seed"
        if isinstance(value, sys.modules["numpy"].generic):
            return bool(value.dtype.kind == "m")  # read as an integer, without its unit
        subclassed = isinstance(value, sys.modules["numpy"].ndarray) and type(value).__module__ != "numpy"
        return not is_tensor(value) or (subclassed and bool(getattr(value, "__dict__", None)))
    wrapper = callable(value) and hasattr(value, "__wrapped__") and not hasattr(value, "__self__")
    return bool(shared_generator(value)) or (wrapper and not is_named(value))


def _spell(value: Any, parents: tuple[int, ...], strict: Use | None) -> str:
    if strict and _is_misread(value, strict):
        raise _Unsound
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
        if strict:
            raise _Unsound
        return "..."
    spell = functools.partial(_spell, parents=(*parents, id(value)), strict=strict)
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(f"{spell(key)}:{spell(item)}" for key, item in value.items())) + "}"
    if isinstance(value, (set, frozenset)):
        return "{" + ",".join(sorted(map(spell, value))) + "}"
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return spell(value._asdict())
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(spell, value)) + "]"
    return spell(_parts(value, strict))


def _parts(value: Any, strict: Use | None) -> Any:
    """Take an object apart into simpler ones, leaving out addresses, file names and line numbers."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames
    if isinstance(value, FunctionType) and "<" in value.__qualname__:  # many can share such a name
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells(value), _constants(value)
    if isinstance(value, (type, FunctionType)):
        return as_in_keys(value)
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, pathlib.PurePath):
        return "path", str(value)
    if _looks_like_array(value, strict):
        array = _as_array(value, strict)
        if array.ndim == 0 or array.dtype.hasobject:
            return array.tolist()
        return str(array.dtype), array.shape, array.tobytes()
    try:
        reduced = value.__reduce_ex__(2)
    except Exception:
        if strict and not ("__qualname__" in vars(value) and is_named(value)):  # as NumPy's ufuncs have
            raise
        return type(value), getattr(value, "__dict__", None)
    if isinstance(reduced, str):
        return reduced
    if newer := _NEWER_FIELDS.get(type(value)):
        state = {name: item for name, item in vars(value).items() if name not in newer or item != newer[name]}
        reduced = (*reduced[:2], state, *reduced[3:])
    return [list(part) if hasattr(part, "__next__") else part for part in reduced]


def _looks_like_array(value: Any, strict: Use | None) -> bool:
    if strict and not hasattr(value, "__array__") and (is_config(value) or is_own(type(value).__module__)):
        return False  # settings with a `dtype` had a sound digest as long as NumPy was not imported
    labelled = hasattr(value, "index") or hasattr(value, "mask")
    return "numpy" in sys.modules and hasattr(value, "dtype") and not labelled


def _usual_storage(value: Any) -> str | None:
    width = str(value.dtype).rpartition(".")[2]
    raw = getattr(value, "_untyped_storage", None)
    return (
        width if width in _USUAL and raw is not None and raw.data_ptr() and raw.nbytes() < 1 << 31 else None
    )


def _as_array(value: Any, strict: Use | None) -> Any:
    numpy = sys.modules["numpy"]
    if width := _usual_storage(value):  # reading it as a sequence takes 0.1 ms for each number
        raw = value._untyped_storage.cpu()
        return numpy.frombuffer(ctypes.string_at(raw.data_ptr(), raw.nbytes()), width).astype(_USUAL[width])
    try:
        return numpy.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except TypeError:  # a type that NumPy lacks, such as bfloat16
        if strict:
            raise
        return numpy.asarray(value.tolist())
