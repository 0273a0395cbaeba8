"""What things are called here, how commands are written, and what cannot work."""

from __future__ import annotations

import os
import shlex
import shutil
import site
import sys
from collections.abc import Sequence
from typing import TextIO

CUDA_LIBRARY = "libcuda.so.1"
NO_GPUS = ""  # as a list of visible GPUs, it hides them all
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
UNSUPPORTED: dict[str, str] = {}  # options, each with its reason
UNWATCHED = ""  # why a program's GPU memory cannot be watched
ESCAPE = "\\"  # in a command
VARIABLE = r"\$\{?(\w+)"  # as a shell would find it


def package_folders() -> list[str]:
    return site.getsitepackages()


def temporary_folder() -> str:
    return os.environ.get("TMPDIR") or "/tmp"


def split_command(text: str) -> list[str]:
    return shlex.split(text)


def check_arguments(words: Sequence[str]) -> None:
    """Raise ValueError if the program would not get them unchanged."""


def shell() -> str:
    """Return a POSIX shell. Raises ValueError where there is none."""
    return shutil.which("bash") or "/bin/sh"


def can_draw_on(file: TextIO) -> bool:
    return file.isatty() and os.environ.get("TERM", "dumb") not in ("dumb", "unknown")


def is_in_foreground(file: TextIO) -> bool:
    return os.tcgetpgrp(file.fileno()) == os.getpgrp()
