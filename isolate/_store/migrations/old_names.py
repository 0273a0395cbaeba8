"""Where the first release had the definitions that are now called `isolate.Name`. Its pickles and keys say so."""

from __future__ import annotations

from typing import Any

_BY_MODULE = {
    "backend": ("Backend", "Fault", "Settings", "Usage", "register_backend"),
    "context": ("Context", "current", "device", "report"),
    "devices": ("Device", "devices"),
    "pickling": ("_cached", "_dispatching", "_find_sent"),
    "results": ("Results", "Trial"),
}
OLD_NAMES = {name: (f"isolate._parts.{file}", name) for file, names in _BY_MODULE.items() for name in names}
OLD_NAMES["AttemptRecord"] = "isolate._parts.results", "Span"


def as_in_keys(definition: Any) -> tuple[Any, str]:
    """Return the module and the name by which a stored key knows a class or a function."""
    name = definition.__module__, definition.__qualname__
    return OLD_NAMES.get(definition.__qualname__, name) if definition.__module__ == "isolate" else name
