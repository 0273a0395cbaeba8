"""What several backends need."""

from __future__ import annotations

import sys
import sysconfig
from typing import Any


def is_users(definition: Any) -> bool:
    """Tell a class or a function of the user's from one that its own package will register again."""
    module = str(getattr(definition, "__module__", ""))
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    installed = "-packages/" in path or path.startswith(sysconfig.get_path("stdlib"))
    return module == "__main__" or (bool(path) and not installed)
