"""Importing a module of the user's again, without undoing what has been written since the caller's import.

Such a module may empty a log, clear an output folder, or insist on making it. Once was enough.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from . import patches
from .environment import inside_installed_import


@contextlib.contextmanager
def sparing_files() -> Iterator[None]:
    files = _Files()
    try:
        with patches.file_operations(files.open, files.make, files.remove):
            yield
    finally:
        files.reconnect()


class _Files:
    """Leaves alone the paths that were there before the import."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._made: set[str] = set()
        self._muted: list[tuple[weakref.ref[Any], str, int]] = []

    def _is_old(self, path: Any, options: dict[str, Any]) -> bool:
        ours = threading.get_ident() == self._thread and not inside_installed_import(sys._getframe())
        if not ours or not isinstance(path, (str, bytes, os.PathLike)) or options.get("dir_fd") is not None:
            return False
        path = os.path.abspath(os.fsdecode(path))
        if not os.path.lexists(path):
            self._made.add(path)
        return not any(path == made or path.startswith(made + os.sep) for made in self._made)

    def open(self, real: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if not (set(mode) & set("wxa") and self._is_old(file, {}) and os.path.isfile(file)):
            return real(file, mode, *args, **options)
        if set(mode) >= set("b+"):  # it may be mapped next, and then the caller's map takes its place
            spare = tempfile.TemporaryFile()  # noqa: SIM115
            self._muted.append((weakref.ref(spare), os.path.abspath(file), spare.fileno()))
            return spare
        # What the import writes is in the file already. What the trial writes goes after it.
        opened = real(file, mode.replace("w", "a").replace("x", "a"), *args, **options)
        self._muted.append((weakref.ref(opened), os.path.abspath(file), opened.fileno()))
        _redirect(opened.fileno(), os.devnull)
        return opened

    def make(self, real: Callable[..., Any], position: int, *args: Any, **options: Any) -> None:
        if not self._is_old(args[position] if args[position:] else None, options):
            real(*args, **options)

    def remove(self, real: Callable[..., Any], *args: Any, **options: Any) -> None:
        if not (args and os.path.lexists(args[0]) and self._is_old(args[0], options)):
            real(*args, **options)

    def reconnect(self) -> None:
        for reference, path, fd in self._muted:
            if (file := reference()) is not None and not file.closed:
                file.flush()
                _redirect(fd, path)


def _redirect(fd: int, path: str) -> None:
    with io.FileIO(path, "a+") as other:
        os.dup2(other.fileno(), fd, inheritable=False)
