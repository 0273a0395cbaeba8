"""Looking at any value without running its code."""

from __future__ import annotations

from typing import Any

MISSING: Any = type("Missing", (), {})()  # in place of a value that is not there
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
FILLABLE = (dict, list, set)  # the containers that a worker can fill in place


def attributes(obj: Any) -> Any:
    """Return an object's own attributes, without running any of its code."""
    try:
        return vars(obj) if issubclass(type(obj), type) else object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}


def is_namespace(kind: type) -> bool:
    """Tell a bag of settings by its name, as argparse's `Namespace` and `SimpleNamespace` have it."""
    return kind.__name__.endswith("Namespace")
