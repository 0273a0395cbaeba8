"""What several backends need."""

from __future__ import annotations

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Callable
from typing import Any

from isolate import Settings

_UNITS = {"bytes": 0, "KiB": 10, "MiB": 20, "GiB": 30}


def is_users(definition: Any) -> bool:
    """Tell a class or a function of the user's from one that its own package will register again."""
    module = str(getattr(definition, "__module__", ""))
    has_file = bool(getattr(sys.modules.get(module), "__file__", None))
    return module == "__main__" or (has_file and not is_installed(module))


def is_installed(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    in_library = f"-packages{os.sep}" in path or path.startswith(sysconfig.get_path("stdlib"))
    return in_library and module != "__main__"


def requested(text: str) -> int:
    """Return the size of the allocation that an error says has failed, or 0."""
    asked = re.search(r"allocate (\d+(?:\.\d+)?) ?(bytes|[KMG]iB)", text)
    return int(float(asked[1]) * 2 ** _UNITS[asked[2]]) if asked else 0


class CapBreakers:
    """Variables that choose an allocator which ignores a cap. A capped trial runs without them."""

    def __init__(self, *names: str) -> None:
        self._names = names
        self._found: list[str] = []

    def remove(self) -> dict[str, str | None]:
        harmless = ("", "0", "false", "default", "bfc")
        self._found = [name for name in self._names if os.environ.get(name, "").lower() not in harmless]
        return dict.fromkeys(self._names)

    def mention(self, settings: Settings) -> None:
        """Call it once the framework is in use: to other trials the variables mean nothing."""
        for name in self._found:
            settings.warn(f"{name} is unset in trials that have a memory cap, which it would lift.")


def reveal_opening(kind: Any, flags: Callable[..., int], method: str = "__init__") -> None:
    """Have a method that opens its first argument in C say so. `flags` gets its other arguments."""
    original = getattr(kind, method)

    @functools.wraps(original)
    def revealing(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(path := next(iter([*args, *kwargs.values()]), None), (str, bytes, os.PathLike)):
            sys.audit("open", os.fspath(path), None, flags(*args[1:], **kwargs))
        return original(self, *args, **kwargs)

    setattr(kind, method, revealing)
