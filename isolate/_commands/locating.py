"""Finding what a command runs, as a shell would, and telling whether that is a script for our own Python."""

from __future__ import annotations

import ast
import functools
import importlib.util
import os
import re
import shutil
import site
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

from isolate._system import origins
from isolate._text import suggestion

from .scripts import Head, PythonScript

_PYTHON = re.compile(r"python[\d.]*t?(?i:\.exe)?")
_SHELLS = ("sh", "bash", "zsh")
_SCRIPTS = (".py", ".sh")
_FLAGS = re.compile(r"-([bBdEIOPqRsSuv]*)(?:([WXm])(.*))?", re.DOTALL)
_ASK = "import sys; print(ascii((sys.prefix, sys.executable, sys.path, list(sys.modules))))"


class PythonLine(NamedTuple):
    flags: tuple[str, ...]
    target: str  # empty with -c, standard input, or a flag that we do not know
    is_module: bool
    length: int  # words up to and including the target


def python_line(words: Sequence[str]) -> PythonLine:
    """Read an interpreter's arguments."""
    flags: list[str] = []
    rest = list(words[1:])
    while rest and (word := rest.pop(0)) != "-":
        if not word.startswith("-"):
            return PythonLine(tuple(flags), word, False, len(words) - len(rest))
        if not (match := _FLAGS.fullmatch(word)):
            break
        flags += [f"-{letter}" for letter in match[1]]
        value = match[3] or (rest.pop(0) if match[2] and rest else "")
        if match[2] == "m":
            return PythonLine(tuple(flags), value, True, len(words) - len(rest))
        flags += [f"-{match[2]}{value}"] if match[2] else []
    return PythonLine(tuple(flags), "", False, 1)


def is_python(program: str) -> bool:
    return program == sys.executable or bool(_PYTHON.fullmatch(os.path.basename(program)))


def shell_line_at(words: Sequence[str]) -> int | None:
    """Return which word a shell will run, as in `bash -c LINE`."""
    for at in range(2, len(words)):
        if os.path.basename(words[at - 2]) in _SHELLS and re.fullmatch("-[a-z]*c", words[at - 1]):
            return at
    return None


def head_of(variables: Mapping[str, str], words: Sequence[str]) -> Head:
    if is_python(words[0]):
        length = python_line(words).length
    else:
        length = next((at + 1 for at, word in enumerate(words) if word.endswith(_SCRIPTS)), 1)
    # Other values may differ from trial to trial, and it is still the same program.
    kept = [(name, text if name.startswith(("PATH", "PYTHON")) else "") for name, text in variables.items()]
    return Head(tuple(kept), tuple(words[:length]))


def locate(head: Head, environment: Mapping[str, str]) -> PythonScript | None:
    """Return the script if our own Python runs it, and None for any other program. Raises OSError."""
    environment, words = {**environment, **dict(head.variables)}, head.words
    program = _find_program(words[0], environment)
    line = python_line(words) if is_python(words[0]) else None
    if line and line.target and not line.is_module:
        _require_script(line.target)
    elif os.path.basename(program) in _SHELLS and len(words) == 2:
        _require_script(words[1])
    if not line or not line.target:
        return None
    if not line.is_module and (os.path.isdir(line.target) or line.target.endswith((".pyc", ".pyz", ".zip"))):
        return None
    if (found := as_ours(program, line.flags, environment)) is None:
        return None
    home = os.getcwd() if line.is_module else os.path.dirname(os.path.realpath(line.target))
    path = tuple(entry or home for entry in found.path)
    for folder in path:  # it may have been written to within the last tick of the clock
        if not origins.is_installed_path(folder):
            sys.path_importer_cache.pop(folder, None)
    if line.is_module and not find_module(line.target, path) and not _is_below_installed(line.target, path):
        raise FileNotFoundError(f"{words[0]} finds no module {line.target!r} from {os.getcwd()}")
    return PythonScript(head, os.getcwd(), sys.executable, *line[:3], path, frozenset(found.modules))


def _find_program(name: str, environment: Mapping[str, str]) -> str:
    if program := shutil.which(name, path=environment.get("PATH", os.defpath)):
        return program
    if os.path.isfile(name):
        problem = "is not executable" if os.sep in name else "is not on PATH"
        fix = (
            f"write `python {name}`"
            if name.endswith(".py")
            else f"make it executable, and write {Path(name).absolute()}"
        )
        raise FileNotFoundError(f"the program {name!r} {problem}: {fix}")
    where = f"does not exist in {os.getcwd()}" if os.sep in name else "is not on PATH"
    hint = f" The Python that runs isolate is {sys.executable}." if is_python(name) else ""
    raise FileNotFoundError(
        f"the program {name!r} {'does not exist' if os.path.isabs(name) else where}.{hint}"
    )


def _require_script(path: str) -> None:
    if not os.path.exists(path):
        folder, name = os.path.split(os.path.abspath(path))
        hint = suggestion(name, os.listdir(folder)) if os.path.isdir(folder) else ""
        raise FileNotFoundError(
            f"the script {path!r} does not exist: there is no {name!r} in {folder}.{hint}"
        )


class _Interpreter(NamedTuple):
    prefix: str
    path: list[str]  # an empty entry stands for the script's folder
    modules: list[str]


def as_ours(program: str, flags: tuple[str, ...], environment: Mapping[str, str]) -> _Interpreter | None:
    """Return what this Python starts with, if it is the one that runs isolate.

    A virtual environment's Python is a link to the same file as any other's, so it must be asked.
    """
    is_shim = os.path.basename(os.path.dirname(program)) == "shims"  # of pyenv and its like
    beside = os.path.samefile(os.path.dirname(program) or ".", os.path.dirname(sys.executable))
    if not (is_shim or beside or os.path.samefile(program, sys.executable)):
        return None
    variables = frozenset(item for item in environment.items() if item[0].startswith(("PY", "HOME", "PATH")))
    installed = tuple(os.stat(each).st_mtime_ns for each in site.getsitepackages() if os.path.isdir(each))
    found = _ask(program, flags, os.getcwd(), variables, installed)
    return found if found and os.path.realpath(found.prefix) == os.path.realpath(sys.prefix) else None


@functools.lru_cache(maxsize=64)
def _ask(
    program: str,
    flags: tuple[str, ...],
    folder: str,
    variables: frozenset[tuple[str, str]],
    installed: object,
) -> _Interpreter | None:
    """Ask a new interpreter what it starts with. This one's `sys.path` has been added to.

    `installed` changes with the packages, which may add to a new interpreter's path too.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PY")}
    done = subprocess.run(
        [program, *flags, "-c", _ASK],
        env=inherited | dict(variables),
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    try:
        prefix, executable, path, modules = ast.literal_eval(done.stdout.splitlines()[-1].decode())
    except (IndexError, ValueError, SyntaxError):  # run as any other program, it will say what is wrong
        return None
    return _Interpreter(prefix, path, modules) if os.path.samefile(executable, sys.executable) else None


def find_module(name: str, path: Sequence[str]) -> ModuleSpec | None:
    """Find a module as an interpreter with this path would, without importing its package."""
    package, _, last = name.rpartition(".")
    if package:
        parent = find_module(package, path)
        folders = list(parent.submodule_search_locations or ()) if parent else []
        return _find_in(last, folders) if folders else None
    spec = _find_in(name, path)
    if spec is None or spec.origin is None:  # an editable install has a finder of its own
        others = (finder for finder in sys.meta_path if "editable" in str(getattr(finder, "__module__", "")))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), spec)
    return spec


def _find_in(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, list(folders))
    if spec and spec.origin is None:  # a namespace package would look itself up again in our own sys.path
        inner = (os.path.join(folder, name) for folder in folders)
        spec.submodule_search_locations = [folder for folder in inner if os.path.isdir(folder)]
    return spec


def _is_below_installed(name: str, path: Sequence[str]) -> bool:
    """Such a package may make its modules as it is imported, or come from a finder that only it knows."""
    package = name.partition(".")[0]
    return not _find_in(package, path) and package.isidentifier() and bool(importlib.util.find_spec(package))
