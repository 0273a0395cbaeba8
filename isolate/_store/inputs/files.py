"""Files as inputs: the names under which they are recorded, and their digests.

An input's key is "KIND NAME", with one of these kinds:

    module    as it ran: from the sweep's copy of the user's modules, if that has it
    file      that was seen to be read
    named     by an argument or a command's word
    names     of a folder's entries with one suffix; the name is a pattern, such as data/*.csv
    sizes     the same, with their sizes
    variable  of the environment
    made      no input, but a file outside its folder that the trial overwrote

A name follows the project if that is moved: it is relative to the working
folder if the trial opened it so, and else relative to the script if it lies beside that.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable

import xxhash

from isolate._system import origins
from isolate._text import MIB
from isolate._workers.wire.sightings import Stamp, stamp_of

LARGEST = 256 * MIB  # a larger file counts by its size and time
MISSING = "missing"
OTHER = "other"  # the digest of what is known to differ from anything
_SCRIPT = f"<script>{os.sep}"
_SHELL_COMMENT = re.compile(rb"^[ \t]*#(?!!).*\n?", re.MULTILINE)
SUBFOLDERS = ".*"  # stands for their suffix


class Files:
    """Reads each file once in a sweep, unless it changes. Any thread may use it."""

    def __init__(
        self, source_of: Callable[[str], bytes | None], stores: Iterable[str], calling: Iterable[str]
    ) -> None:
        """`source_of` has the text that trials run for a module's path. The sweep is started from `calling`."""
        self._source_of = source_of
        self._stores = tuple(stores)
        self._start = os.sep
        with contextlib.suppress(FileNotFoundError):
            self._start = os.getcwd()
        script = origins.location(sys.modules["__main__"])
        is_own = script and not origins.is_installed_path(script) and not origins.is_ours(_package_of_main())
        self._calling = set(map(os.path.abspath, calling))
        self._script = os.path.join(os.path.dirname(script) if script and is_own else self._start, "")
        self._digests: dict[tuple[str, str], tuple[object, str]] = {}

    def name_of(self, seen: str) -> str:
        return _SCRIPT + seen.removeprefix(self._script) if seen.startswith(self._script) else seen

    def path_of(self, name: str) -> str:
        inside = name.replace(_SCRIPT, self._script, 1) if name.startswith(_SCRIPT) else name
        return os.path.normpath(os.path.join(self._start, inside))

    def is_left_out(self, path: str) -> bool:
        """Opening a store would cost this process its locks. A calling file counts by what trials reach of it."""
        return path.startswith(self._stores) or path in self._calling

    def is_in_project(self, path: str) -> bool:
        return path.startswith((os.path.join(self._start, ""), self._script))

    def was_read(self, path: str) -> bool:
        return ("file", path) in self._digests

    def shown(self, key: str) -> str:
        kind, _, name = key.partition(" ")
        if kind == "variable":
            return f"the variable {name}"
        name = name.removeprefix(_SCRIPT)
        return f"the set of folders in {os.path.dirname(name)}" if name.endswith(f"*{SUBFOLDERS}") else name

    def digest(self, key: str, seen: Stamp | None = None) -> str:
        """With `seen`, it is that of the file as it was then."""
        kind, _, name = key.partition(" ")
        if kind == "made":
            return ""
        if kind == "variable":
            return _hash(ascii(os.environ.get(name)).encode())
        path = self.path_of(name)
        try:
            if kind in ("names", "sizes"):
                return self._remembered(kind, path, os.path.dirname(path), _of_folder)
            if kind == "module" and (text := self._source_of(path)) is not None:
                return _of_code(text)
            if (stamp := stamp_of(path)) is None:
                return OTHER if seen else MISSING
            if seen and seen != stamp:
                return OTHER
            return self._remembered("file", path, path, _of_file)
        except OSError:
            return MISSING

    def _remembered(self, kind: str, path: str, holder: str, read: Callable[[str, str], str]) -> str:
        info = os.stat(holder)
        marks = info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino
        known = self._digests.get((kind, path))
        if known is None or known[0] != marks:
            known = self._digests[kind, path] = marks, read(kind, path)
        return known[1]


def _package_of_main() -> str:
    return getattr(sys.modules["__main__"], "__package__", None) or ""


def pattern_of(folder: str, suffix: str) -> str:
    return os.path.join(folder, f"*{suffix}")


def _of_folder(kind: str, pattern: str) -> str:
    folder, suffix = os.path.dirname(pattern), os.path.basename(pattern)[1:]
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if not entry.name.startswith((".", "__pycache__"))]
    if suffix == SUBFOLDERS:
        found = [entry.name for entry in entries if entry.is_dir()]
    else:
        alike = (entry for entry in entries if entry.name.endswith(suffix) and entry.is_file())
        found = [f"{entry.name} {entry.stat().st_size}" if kind == "sizes" else entry.name for entry in alike]
    return _hash(os.fsencode("\0".join(sorted(found))))


def _of_file(kind: str, path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        info = os.fstat(file.fileno())
        if info.st_size > LARGEST:
            return f"{info.st_size} bytes of {info.st_mtime_ns // 10**9}"  # a copy may lose the fraction
        if path.endswith(".py"):
            return _of_code(file.readall())
        if path.endswith(".sh"):
            return _hash(_SHELL_COMMENT.sub(b"", file.readall()))
        digest = xxhash.xxh3_64()
        while piece := file.read(MIB):
            digest.update(piece)
        return digest.hexdigest()


@functools.lru_cache(maxsize=1024)
def _of_code(text: bytes) -> str:
    """Leave out comments, layout and docstrings. A program may read its own, as docopt's do."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # its import has had them
            tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return _hash(text)
    for node in () if b"__doc__" in text else ast.walk(tree):
        if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)):
            node.body = node.body[ast.get_docstring(node, clean=False) is not None :]
    return _hash(ast.unparse(tree).encode(errors="backslashreplace"))


def _hash(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)
