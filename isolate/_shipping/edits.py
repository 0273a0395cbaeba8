"""Noticing that a module's file is no longer what the caller imported."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import struct
import sys
from types import ModuleType
from typing import Any, NamedTuple

import psutil


class _Seen(NamedTuple):
    spec: Any  # a reload makes a new one
    stamp: tuple[int, int]
    text: int | None  # its hash; None if it was edited already


_first_seen: dict[str, _Seen] = {}


def is_edited(module: ModuleType) -> bool:
    path = str(module.__dict__.get("__file__"))
    try:
        info, seen = os.stat(path), _first_seen.get(path)
        stamp = info.st_mtime_ns, info.st_size
        if seen and seen.spec is module.__spec__ and seen.stamp == stamp:
            return seen.text is None
        with open(path, "rb", buffering=0) as file:
            text = hash(file.read())
    except OSError:
        return False
    if not seen or seen.spec is not module.__spec__:
        seen = _first_seen[path] = _Seen(
            module.__spec__, stamp, None if _is_newer_than_its_bytecode(path) else text
        )
    return seen.text != text


@functools.cache
def _began() -> float:
    return psutil.Process().create_time()


def _is_newer_than_its_bytecode(path: str) -> bool:
    """The import wrote down the file's time and size, unless it was told to write nothing."""
    with contextlib.suppress(OSError, struct.error):
        info = os.stat(path)
        if not sys.dont_write_bytecode and info.st_mtime > _began():
            with open(importlib.util.cache_from_source(path), "rb") as file:
                by_hash, *recorded = struct.unpack("<4x3I", file.read(16))
            return not by_hash and recorded != [int(info.st_mtime) & 0xFFFFFFFF, info.st_size]
    return False
