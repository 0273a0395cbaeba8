"""A copy of the user's own modules, so that edits made during a sweep do not reach its trials."""

from __future__ import annotations

import itertools
import os
import sys
from collections import deque
from collections.abc import Iterator

from isolate._system import origins
from isolate._workers.wire.messages import Sources
from isolate._workers.wire.pieces import Pieces

from . import edits

# A home folder can be on sys.path, so the search for modules that are not loaded yet is bounded.
_MAX_ENTRIES = 20_000
_MAX_BYTES = 32 << 20
_GLANCE = 200  # entries read in a folder that is not a package


def snapshot(search_path: list[str]) -> tuple[Sources, set[str]]:
    """Read every loaded module of the user's, and the others that an import could find.

    Also returns the modules that have been edited since their import, and cannot be had as they were.
    """
    loaded = {name: origins.location(sys.modules.get(name)) or "" for name in origins.users_modules()}
    packages = [os.path.dirname(path) for path in loaded.values() if path.endswith("__init__.py")]
    roots = [folder for folder in search_path if not origins.is_installed_path(folder)]
    texts = {path: _read(path) for path in loaded.values() if path.endswith(".py")}
    edited, total = set(), 0
    for name, path in loaded.items():
        if (text := texts.get(path)) is not None:
            in_use = edits.text_in_use(sys.modules[name], path, text)
            texts[path] = text if in_use is None else in_use
            edited.update([name] if in_use is None else [])
    for path in _python_files([*packages, *roots]):
        if path not in texts and not origins.is_installed_path(path) and total < _MAX_BYTES:
            text = texts[path] = _read(path)
            total += len(text or b"")
    found = {path: memoryview(text) for path, text in texts.items() if text is not None}
    tops = (path for name, path in loaded.items() if "." not in name and path.endswith("__init__.py"))
    homes = tuple({os.path.dirname(os.path.dirname(path)) for path in tops})
    return Sources(tuple(found), Pieces.of(list(found.values()), share_from=0), loaded, homes), edited


def _python_files(roots: list[str]) -> Iterator[str]:
    folders, budget = deque((root, 0) for root in dict.fromkeys(roots)), _MAX_ENTRIES
    seen = set(roots)
    while folders and budget > 0:
        folder, bare = folders.popleft()  # bare: how many folders in a row held no Python
        is_package = folder in roots or os.path.exists(os.path.join(folder, "__init__.py"))
        try:
            with os.scandir(folder) as listing:
                entries = list(itertools.islice(listing, budget if is_package else _GLANCE))
            files = [e.path for e in entries if e.name.endswith(".py") and e.name[:-3].isidentifier()]
            inner = [e.path for e in entries if e.name.isidentifier() and e.is_dir()]
        except OSError:
            continue
        budget -= len(entries) + 20
        yield from files
        bare = 0 if files or is_package else bare + 1
        for path in inner:
            if (
                bare < 2
                and path not in seen
                and not origins.is_installed_path(path)
                and os.path.basename(path) not in ("__pycache__", "node_modules")
            ):
                seen.add(path)
                folders.append((path, bare))


def _read(path: str) -> bytes | None:
    try:
        if not os.path.isfile(path):  # reading a named pipe would wait for ever
            return None
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return None
