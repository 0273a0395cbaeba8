"""What things are called here, how commands are written, and what cannot work."""

from __future__ import annotations

import ctypes
import msvcrt
import os
import re
import shlex
import shutil
import site
import sys
import tempfile
from collections.abc import Sequence
from ctypes import wintypes
from typing import TextIO

from .kernel import call

assert sys.platform == "win32"

CUDA_LIBRARY = "nvcuda.dll"
NO_GPUS = "-1"  # an empty value would remove the variable, and show every GPU
LOOPBACK = ""
UNSUPPORTED = {
    "ranks": "Windows has no NCCL, and cannot hand a rank its listening port. Use WSL 2.",
    "cluster": "a Windows machine's paths and programs mean nothing on a cluster's nodes. Use WSL 2.",
}
UNWATCHED = "Windows does not tell how much GPU memory a process holds"
ESCAPE = ""  # a backslash is part of a path
VARIABLE = r"(?:\$(?:env:|\{)?|%(?=\w+%))(\w+)"  # as a shell would find it
_READ_BY_CMD = re.compile(r'[&|<>^%"!\r\n]')
_ENABLE_VIRTUAL_TERMINAL_PROCESSING = 4


def package_folders() -> list[str]:
    # The list also has the environment's root, which may be the project's folder.
    named = [folder for folder in site.getsitepackages() if folder.endswith("-packages")]
    return [*named, os.path.join(sys.base_prefix, "DLLs")]


def temporary_folder() -> str:
    return tempfile.gettempdir()


def split_command(text: str) -> list[str]:
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""
    return list(words)


def is_batch_file(program: str) -> bool:
    return program.lower().endswith((".bat", ".cmd"))


def check_arguments(words: Sequence[str]) -> None:
    """Raise ValueError if the program would not get them unchanged."""
    for word in filter(_READ_BY_CMD.search, words[1:]):
        if is_batch_file(shutil.which(words[0]) or ""):
            raise ValueError(
                f"{words[0]} is a batch file, so cmd.exe would interpret its argument {word!r}. "
                "Run the program that it starts."
            )


def shell() -> str:
    """A bash.exe on PATH may be WSL's, whose processes could be neither pinned nor ended."""
    raise ValueError(
        "it needs a POSIX shell, which Windows lacks. Write a program and its arguments, and put the rest "
        "in a script"
    )


def can_draw_on(file: TextIO) -> bool:
    """Have the console take escape codes, which it does only when asked."""
    try:
        console, mode = msvcrt.get_osfhandle(file.fileno()), wintypes.DWORD()
        call("GetConsoleMode", console, ctypes.byref(mode))
        call("SetConsoleMode", console, mode.value | _ENABLE_VIRTUAL_TERMINAL_PROCESSING)
    except OSError:
        return False
    return True


def is_in_foreground(file: TextIO) -> bool:
    return True
