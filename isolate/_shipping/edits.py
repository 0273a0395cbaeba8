"""Noticing that a module's file is no longer what the caller imported."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import struct
import sys
from types import ModuleType
from typing import Any

import psutil

_first_seen: dict[str, tuple[Any, int | None]] = {}  # by file: the import's spec, and the file's hash then


def is_edited(module: ModuleType) -> bool:
    spec, path = module.__spec__, module.__dict__.get("__file__")
    if not isinstance(path, str):
        return False
    try:
        with open(path, "rb") as file:
            now = hash(file.read())
    except OSError:
        return False
    if path not in _first_seen or _first_seen[path][0] is not spec:  # a reload makes a new spec
        _first_seen[path] = spec, None if _is_newer_than_its_bytecode(path) else now
    return _first_seen[path][1] != now


def _is_newer_than_its_bytecode(path: str) -> bool:
    """The import wrote down the file's time and size, unless it was told to write nothing."""
    with contextlib.suppress(OSError, struct.error):
        info = os.stat(path)
        if not sys.dont_write_bytecode and info.st_mtime > psutil.Process().create_time():
            with open(importlib.util.cache_from_source(path), "rb") as file:
                by_hash, *recorded = struct.unpack("<4x3I", file.read(16))
            return not by_hash and recorded != [int(info.st_mtime) & 0xFFFFFFFF, info.st_size]
    return False
