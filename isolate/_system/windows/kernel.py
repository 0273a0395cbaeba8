"""The calls of kernel32 that Python does not wrap."""

from __future__ import annotations

import ctypes
import sys
from ctypes import wintypes

assert sys.platform == "win32"

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_GIVE_HANDLES = ("CreateEventW", "CreateJobObjectW", "OpenEventW", "ReOpenFile")
for _name in _GIVE_HANDLES:
    getattr(_kernel, _name).restype = ctypes.c_ssize_t


def call(name: str, *arguments: object) -> int:
    """Raises OSError. Numbers go as machine words, which suits handles and flags alike."""
    words = (wintypes.HANDLE(each) if isinstance(each, int) else each for each in arguments)
    result: int = getattr(_kernel, name)(*words)
    if result in (0, -1):
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def is_loaded(library: str) -> bool:
    return bool(_kernel.GetModuleHandleW(library))
