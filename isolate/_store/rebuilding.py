"""Loading a pickle whose classes may be gone: what needs one becomes text, and the rest stays exact."""

from __future__ import annotations

import io
import pickle
from typing import Any

from isolate._state.pickles import pickling
from isolate._state.values import SCALARS
from isolate._text import one_line, shorten

# Importing a module of the user's may read the command line, and exit.
_TROUBLE = (Exception, SystemExit)


class Rebuilder:
    def __init__(self) -> None:
        self.problem: str | None = None  # the first

    def load(self, data: bytes, shown: Any) -> Any:
        """`shown` is the value as JSON has it."""
        try:
            return pickle.loads(data)
        except _TROUBLE as error:
            self.problem = self.problem or shorten(one_line(f"{type(error).__name__}: {error}"), 200)
        try:
            return _mended(_Lenient(io.BytesIO(data)).load(), shown)
        except _TROUBLE:
            return shown


class _Missing:
    """Takes whatever a pickle does to an instance, and cannot be pickled again."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = __init__

    def __reduce__(self) -> Any:
        raise pickle.PicklingError


class _Lenient(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            found = super().find_class(module, name)
        except _TROUBLE:
            return _missing(name)
        return _find_sent if found is pickling._find_sent else found


def _find_sent(token: str, module: str, qualname: str) -> Any:
    try:
        return pickling._find_sent(token, module, qualname)
    except pickle.UnpicklingError:
        return _missing(qualname)


def _missing(name: str) -> type:
    return type(name, (_Missing,), {})  # which no module has, so it cannot be pickled either


def _mended(value: Any, shown: Any) -> Any:
    if type(value) in SCALARS:
        return value
    if type(value) is dict:
        known = shown if isinstance(shown, dict) else {}
        return {_mended(key, None): _mended(item, known.get(str(key))) for key, item in value.items()}
    if type(value) in (list, tuple):
        aligned = isinstance(shown, list) and len(shown) == len(value)
        return type(value)(map(_mended, value, shown if aligned else [None] * len(value)))
    try:
        pickle.dumps(value)  # fails if it holds anything that is missing
    except Exception:
        return f"<{getattr(value, '__name__', type(value).__name__)}>" if shown is None else shown
    return value
