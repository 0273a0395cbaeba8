"""A trial's seed under `seed=`, which follows the spelling of its point.

Sweeps are promised their numbers, so a spelling must never change. It is coarser than a fingerprint, so that
a tidied script keeps them: a list is spelt as a tuple is, and a named function by its name. A point that
would lose too much has no spelling, and its seed follows its fingerprint.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import numbers
import pathlib
import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from isolate._backend import Backend
from isolate._state.text.code import global_names

from . import anatomy
from .anatomy import SCALARS, is_named, is_own, is_tensor

_DEEPEST = 60


def trial_seed(seed: int, point: str, repeat: int) -> int:
    """Return a seed that fits every generator, and depends on nothing but these three."""
    return int(digest((seed, point, repeat))[:8], 16) >> 1


def digest(value: Any) -> str:
    return _hashed(Speller(()).spell(value))


class _Misread(Exception):
    pass


class Speller:
    def __init__(self, backends: Sequence[Backend]) -> None:
        self._backends = backends

    def digest(self, point: Any) -> str | None:
        """Return None if unlike points would share the digest, or equal ones would not."""
        try:
            return _hashed(self.spell(point))
        except Exception:
            return None

    def spell(self, value: Any, parents: tuple[int, ...] = ()) -> str:
        if type(value) not in SCALARS and self._is_misread(value):
            raise _Misread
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
        if id(value) in parents or len(parents) > _DEEPEST:
            raise _Misread
        spell = functools.partial(self.spell, parents=(*parents, id(value)))
        if isinstance(value, Mapping):
            return "{" + ",".join(sorted(f"{spell(key)}:{spell(item)}" for key, item in value.items())) + "}"
        if isinstance(value, (set, frozenset)):
            return "{" + ",".join(sorted(map(spell, value))) + "}"
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return spell(value._asdict())
        if isinstance(value, (list, tuple)):
            return "[" + ",".join(map(spell, value)) + "]"
        return spell(self._parts(value))

    def _is_misread(self, value: Any) -> bool:
        """Tell whether a spelling drops what this object is, or takes in what differs between processes."""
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
        if model := anatomy.read_model(value, self._backends):
            return model.pickle_varies
        if _looks_like_array(value):
            return self._is_misread_array(value)
        wrapper = callable(value) and hasattr(value, "__wrapped__") and not hasattr(value, "__self__")
        return bool(anatomy.shared_generator(value)) or (wrapper and not is_named(value))

    def _is_misread_array(self, value: Any) -> bool:
        numpy = sys.modules["numpy"]
        if isinstance(value, numpy.generic):
            return bool(value.dtype.kind == "m")  # read as an integer, without its unit
        if not is_tensor(value):
            return not self._is_storage(value)
        subclassed = isinstance(value, numpy.ndarray) and type(value).__module__ != "numpy"
        return subclassed and bool(getattr(value, "__dict__", None))

    def _is_storage(self, value: Any) -> bool:
        """Tell whether it is the memory in a tensor's pickle, and a backend can read it."""
        return anatomy.read_tensor(value, self._backends) is not None

    def _parts(self, value: Any) -> Any:
        """Take an object apart into simpler ones, leaving out addresses, file names and line numbers."""
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, FunctionType) and "<" in value.__qualname__:  # many can share such a name
            held = value.__defaults__, value.__kwdefaults__, anatomy.cells(value)
            return value.__code__, *held, _constants(value)
        if isinstance(value, (type, FunctionType)):
            return self._name(value)
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, pathlib.PurePath):
            return "path", str(value)
        if _looks_like_array(value):
            tensor = anatomy.read_tensor(value, self._backends) or anatomy.Tensor(value)
            array = sys.modules["numpy"].asarray(tensor.elements)
            if array.ndim == 0 or array.dtype.hasobject:
                return array.tolist()
            return str(array.dtype), array.shape, array.tobytes()
        return self._pickled(value)

    def _name(self, definition: Any) -> tuple[Any, str]:
        return definition.__module__, definition.__qualname__

    def _pickled(self, value: Any) -> Any:
        try:
            reduced = value.__reduce_ex__(2)
        except Exception:
            if "__qualname__" in vars(value) and is_named(value):  # as NumPy's ufuncs have
                return type(value), vars(value)
            raise
        if isinstance(reduced, str):
            return reduced
        return [list(part) if hasattr(part, "__next__") else part for part in reduced]


def _hashed(spelling: str) -> str:
    return hashlib.sha256(spelling.encode("utf-8", "backslashreplace")).hexdigest()[:32]


def _constants(fn: FunctionType) -> dict[str, Any]:
    used = {name: fn.__globals__.get(name) for name in global_names(fn.__code__) if not name.startswith("__")}
    return {name: value for name, value in used.items() if isinstance(value, (int, float, str))}


def _looks_like_array(value: Any) -> bool:
    if not hasattr(value, "__array__") and (anatomy.is_config(value) or is_own(type(value).__module__)):
        return False  # settings with a `dtype` are spelt alike whether NumPy is imported or not
    labelled = hasattr(value, "index") or hasattr(value, "mask")
    return "numpy" in sys.modules and hasattr(value, "dtype") and not labelled
