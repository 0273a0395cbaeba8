"""The IPython shell that this process runs in, if any. IPython is never imported from here."""

from __future__ import annotations

import sys
from typing import Any


def shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def is_notebook() -> bool:
    return hasattr(shell(), "kernel")


def cell_name(filename: str) -> str | None:
    """Return "Cell In[8]" for the made-up file that holds a cell's code."""
    name = getattr(getattr(shell(), "compile", None), "format_code_name", lambda _: None)(filename)
    return " ".join(name) if name else None
