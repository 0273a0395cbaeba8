"""What identifies a layer, an optimizer or anything else that Keras rebuilds from its `get_config()`.

Objects are known by their methods, so this serves `tf_keras` too, and imports neither.
Seeds and stored keys follow what it returns, so that must not change.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from .common import is_installed

_PACKAGES = ("keras.", "tf_keras.", "tensorflow.")


def read(obj: Any) -> Mapping[str, Any] | None:
    if not _has_config(type(obj)):
        return None
    config = obj.get_config()
    return {
        "config": _unnumbered([config, getattr(obj, "get_compile_config", list)()], type(obj)),
        "parts": [getattr(obj, name, None) for name in ("layers", "optimizer", "loss")],
        "weights": _weights(obj),
        "pickle_varies": hasattr(obj, "variables") or _has_drawn_a_seed(obj, config),
    }


def _has_config(kind: type) -> bool:
    """A `get_config` that only the user has written may mean anything."""
    if not hasattr(kind, "from_config"):
        return False
    modules = [base.__module__ for base in kind.__mro__ if "get_config" in vars(base)]
    return any(module.startswith(_PACKAGES) or is_installed(module) for module in modules)


def _has_drawn_a_seed(obj: Any, config: Any) -> bool:
    """An initializer that was given none draws one, which only its pickle holds."""
    return not isinstance(config, Mapping) or getattr(obj, "seed", None) != config.get("seed")


def _weights(obj: Any) -> Iterator[Any]:
    for weight in obj.weights if hasattr(obj, "weights") else getattr(obj, "variables", ()):
        yield weight.numpy()


def _unnumbered(config: Any, kind: type) -> Any:
    """Rename `dense_3`, whose number counts the objects made before it, by its place in this configuration."""
    texts = list(_texts(config))
    classes = {kind.__name__.lower(), *(text.lower() for key, text in texts if key == "class_name")}
    names: dict[str, str] = {}
    for key, text in texts:
        if key == "name" and re.sub(r"_\d+$|_", "", text).lower() in classes:
            names.setdefault(text, f"#{len(names)}")

    def renamed(item: Any, key: Any = None) -> Any:
        if isinstance(item, dict):
            return {name: renamed(inner, name) for name, inner in item.items() if name != "shared_object_id"}
        if isinstance(item, (list, tuple)):
            return [renamed(inner) for inner in item]
        return names.get(item, item) if isinstance(item, str) and key in (None, "name") else item

    return renamed(config)


def _texts(item: Any, key: Any = None) -> Iterator[tuple[Any, str]]:
    if isinstance(item, str):
        yield key, item
    elif isinstance(item, (dict, list, tuple)):
        for name, inner in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _texts(inner, name)
