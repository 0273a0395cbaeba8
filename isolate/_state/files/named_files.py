"""The files that a command's words name. Another program cannot be observed, so these stand for its inputs."""

from __future__ import annotations

import ast
import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from isolate._workers.wire.sightings import How, stamp_of

_LONGEST_SCRIPT = 1 << 20
_PYTHON = re.compile(r"python[\d.]*t?(\.exe)?")
_SETTING = re.compile(r"\$\{(?!\w*PATH\b)([A-Za-z_]\w*):?[-=?]")  # as in ${EPOCHS:-10}
_COMMENT = re.compile(r"(?<!\S)#.*")
_WORD = re.compile(r"""[^\s;&|<>()'"`=,\[\]]+""")


def named_by(words: Sequence[str], is_observed: bool, folder: str = os.curdir) -> Iterator[tuple[How, str]]:
    """`is_observed` is whether it is a script for our own Python, whose imports are seen as it runs."""
    seen: set[str] = set()
    for path in _existing(words, folder):
        if is_observed:
            yield "named", path
        else:
            yield from _with_what_it_runs(path, seen)


def _existing(words: Iterable[str], folder: str) -> Iterator[str]:
    """A word may be a path, end in one as `--config=a.yaml` does, or be a whole line for a shell."""
    folders, previous = [folder], ""
    for word in words:
        for part in dict.fromkeys([*_WORD.findall(word), word.partition("=")[2], word]):
            if previous == "cd":
                folders.append(os.path.join(folders[-1], part))
            names = _files_of_module(part) if previous == "-m" else [part]
            paths = (os.path.normpath(os.path.join(each, name)) for each in folders for name in names)
            yield from (
                path for path in paths if stamp_of(path) and not _PYTHON.fullmatch(os.path.basename(path))
            )
            previous = part or previous


def _with_what_it_runs(path: str, seen: set[str]) -> Iterator[tuple[How, str]]:
    if path in seen:
        return
    seen.add(path)
    text = _script_text(path)
    if path.endswith(".py"):
        yield "ran", path
        inner = _imported(text, path)
    elif path.endswith(".sh") or text.startswith("#!"):
        yield "read", path
        yield from (("variable", name) for name in _SETTING.findall(text))
        inner = _existing([_COMMENT.sub("", text)], os.curdir)
    else:
        yield "named", path
        return
    for each in inner:
        yield from _with_what_it_runs(each, seen)


def _script_text(path: str) -> str:
    with contextlib.suppress(OSError):
        if os.path.getsize(path) <= _LONGEST_SCRIPT:
            return Path(path).read_text("utf-8-sig", errors="replace")
    return ""


def _imported(text: str, path: str) -> Iterator[str]:
    """Yield the modules that a script's import statements find beside it, or in the working folder."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            modules, level = [alias.name for alias in node.names], 0
        elif isinstance(node, ast.ImportFrom):
            package, level = node.module or "", node.level
            modules = [f"{package}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        beside = os.path.join(os.path.dirname(path), *[os.pardir] * (level - 1))
        for folder in [beside] if level else [beside, os.curdir]:
            files = (os.path.join(folder, file) for module in modules for file in _files_of_module(module))
            yield from (os.path.normpath(file) for file in files if stamp_of(file))


def _files_of_module(name: str) -> list[str]:
    """Return where it and the packages above it could be."""
    steps = name.split(".")
    stems = [os.path.join(*steps[: depth + 1]) for depth in range(len(steps))]
    inside = [os.path.join(stem, "__init__.py") for stem in stems] + [os.path.join(stems[-1], "__main__.py")]
    return [f"{stem}.py" for stem in stems] + inside
