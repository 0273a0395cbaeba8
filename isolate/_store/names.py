"""A trial's folder: its name."""

from __future__ import annotations

import contextlib
import enum
import itertools
import numbers
import os
import pathlib
import re
import time
from collections.abc import Collection, Mapping
from types import FunctionType
from typing import Any

from isolate._notes import without_notes
from isolate._text import brief

_LONGEST = 60
_LONGEST_WORD = 24
_DEVICE = re.compile(r"^(con|prn|aux|nul|com\d|lpt\d)\.", re.IGNORECASE)  # to Windows, whatever follows
_UNSAFE = re.compile(r"[^A-Za-z0-9.+_-]+|\.{2,}")


def new_root() -> str:
    """Name a folder for the trials of one sweep that has no `directory=`. Nothing is made yet."""
    root = os.path.join("isolate-runs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(4).hex()}")
    with contextlib.suppress(FileNotFoundError):  # the working folder has been deleted
        root = os.path.abspath(root)
    return root


def folder_name(point: Any, ending: str, constants: Collection[str] = ()) -> str:
    """Name a folder after the point. Only `ending` tells it from others: the rest is for people."""
    if isinstance(point, Mapping):
        varying = (item for item in without_notes(point).items() if item[0] not in constants)
        # With no = or comma, at which flags and Hydra's overrides are split.
        label = "_".join(f"{_word(name)}-{_word(value)}" for name, value in itertools.islice(varying, 16))
    else:
        label = _word(point)
    # A name that starts with a dot is hidden, and one with a dash is taken for a flag.
    label = re.sub(r"^[.-]", "_", label[:_LONGEST].rstrip("_"))
    label = _DEVICE.sub(r"\1_", label)
    return f"{label or 'trial'}-{ending}"


def _word(value: Any) -> str:
    return _UNSAFE.sub("_", _text(value)[:_LONGEST_WORD])


def _text(value: Any, nested: bool = False) -> str:
    if isinstance(value, (enum.Enum, pathlib.PurePath)):
        return str(value.name)
    if isinstance(value, str):
        return value
    if value is None or isinstance(value, numbers.Number):
        return brief(value)
    if isinstance(value, (list, tuple)) and not nested:
        return "_".join(_text(item, nested=True) for item in value[:8])
    return value.__name__ if isinstance(value, (type, FunctionType)) else type(value).__name__
