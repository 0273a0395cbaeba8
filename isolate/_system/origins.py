"""Telling installed code, which may be preloaded, from the user's own, which may be edited."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import site
import sys
import sysconfig
from types import ModuleType

from . import conventions

_users: dict[str, tuple[int, bool]] = {}  # each module's id, and whether it is the user's
_PACKAGES = [f"{os.sep}{name}-packages{os.sep}" for name in ("site", "dist")]
_DEPENDENCIES = ("cloudpickle", "psutil", "pynvml", "tblib")


@functools.cache
def installed_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = {paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")}
    folders.update(conventions.package_folders(), [site.getusersitepackages()])
    return tuple(os.path.normcase(os.path.join(folder, "")) for folder in sorted(folders))


@functools.lru_cache(maxsize=1 << 14)
def is_installed_path(path: str) -> bool:
    path = os.path.normcase(os.path.join(path, ""))
    if path.startswith(installed_folders()) or any(name in path for name in _PACKAGES):
        return True
    return path.startswith(_installed_on(tuple(root for root in sys.path if isinstance(root, str))))


@functools.lru_cache(maxsize=8)
def _installed_on(search_path: tuple[str, ...]) -> tuple[str, ...]:
    """Return what `pip install --target`, or a cluster's module system, has put into folders on the path."""
    roots = {os.path.normcase(os.path.join(os.path.abspath(root), "")) for root in search_path}
    found: set[str] = set()
    for root in [root for root in roots if not root.startswith(installed_folders())]:
        for record in glob.glob(os.path.join(glob.escape(root), "*.dist-info", "RECORD")):
            with contextlib.suppress(OSError), open(record, encoding="utf-8", errors="replace") as lines:
                tops = {line.partition(",")[0].partition("/")[0].strip() for line in lines}
                found.update(os.path.join(root, top, "") for top in tops - {"", "..", "__pycache__"})
    return tuple(map(os.path.normcase, found))


def location(module: object) -> str | None:
    """Return a module's file, or its folder if it is a namespace. Lazy modules are not woken."""
    if not issubclass(type(module), ModuleType):
        return None
    namespace = object.__getattribute__(module, "__dict__")
    path = namespace.get("__file__")
    if path is None and type(namespace.get("__path__")).__name__ == "_NamespacePath":
        path = next(iter(namespace["__path__"]._path), None)
    return path if isinstance(path, str) and os.path.isabs(path) else None


def top(name: str) -> str:
    return name.partition(".")[0]


def is_ours(name: str) -> bool:
    """These count as installed even in an editable checkout."""
    return top(name) in ("isolate", "isolate_backends")


def is_installed(name: str) -> bool:
    """Tell whether an imported module belongs to the standard library, an installed package or isolate."""
    path = location(sys.modules.get(top(name)))
    return is_ours(name) or (bool(path and is_installed_path(path)) and name != "__main__")


def is_users(name: str) -> bool:
    module = sys.modules.get(name)
    if (known := _users.get(name)) is None or known[0] != id(module):
        path = location(module)
        known = id(module), bool(path and not is_installed_path(path)) and not is_ours(name)
        _users.update({name: known} if path else {})
    return known[1]


def users_modules() -> list[str]:
    """Return the names of the user's imported modules, without the script."""
    return _among(tuple(sys.modules))


@functools.lru_cache(maxsize=1)
def _among(names: tuple[str, ...]) -> list[str]:
    script = sys.modules.get("__main__")  # which multiprocessing also lists as `__mp_main__`
    return [name for name in names if sys.modules.get(name) is not script and is_users(name)]


def is_own(name: object) -> bool:
    """Tell whether a module is the script or one of the user's."""
    return isinstance(name, str) and (name == "__main__" or is_users(name))


def is_third_party(name: str) -> bool:
    """Tell whether a package is there only because of what the user's function does."""
    return top(name) not in sys.stdlib_module_names and top(name) not in _DEPENDENCIES and not is_ours(name)
