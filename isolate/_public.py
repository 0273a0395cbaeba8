"""Names that stored pickles may hold."""

from typing import TypeVar

_T = TypeVar("_T")


def public(definition: _T) -> _T:
    """Have pickles and tracebacks say `isolate.Name`, so that its file can move."""
    definition.__module__ = "isolate"
    return definition
