"""The keys of a resume file of format 1. They are the spellings that seeds follow, but for three things."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from isolate._backend import Backend, Fault, Settings, Usage
from isolate._store.inputs.seeds import Speller

from .old_names import as_in_keys

# Fields that version 0.1.0 lacked, which count only if they are not as here.
_NEWER_FIELDS: dict[type, dict[str, Any]] = {
    Fault: {"certain": True, "by_driver": False, "keeps_reserve": False},
    Settings: {"measuring": False},
    Usage: {"refused": False},
}


def key_of_format_1(point: Any, backends: Sequence[Backend]) -> str | None:
    """Return None if another point may have had the same key."""
    return _OldSpeller(backends).digest(point)


class _OldSpeller(Speller):
    def _is_storage(self, value: Any) -> bool:
        return False  # every width of number was read as the widest, so the row may be another tensor's

    def _name(self, definition: Any) -> tuple[Any, str]:
        return as_in_keys(definition)

    def _pickled(self, value: Any) -> Any:
        parts = super()._pickled(value)
        if newer := _NEWER_FIELDS.get(type(value)):
            fields = vars(value).items()
            parts[2] = {name: item for name, item in fields if name not in newer or item != newer[name]}
        return parts
