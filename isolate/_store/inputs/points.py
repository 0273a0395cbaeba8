"""What a point's identity decides: its seed, and which recorded result is its own."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from isolate._api.options import Options
from isolate._backend import Backend
from isolate._errors import warn
from isolate._notes import without_notes
from isolate._store.migrations.old_keys import key_of_format_1
from isolate._text import Once, keywords

from .fingerprint import NoFingerprint, Reading, fingerprint, fingerprint_by_value
from .seeds import Speller, trial_seed

if TYPE_CHECKING:
    from isolate._store.migrations.resume_file import OldRows
    from isolate._store.rows import TrialRow


class Points:
    """Counts the repeats of each point in one sweep."""

    def __init__(self, options: Options, backends: Sequence[Backend]) -> None:
        self._options, self._backends = options, backends
        self._seeded: Counter[str] = Counter()
        self._lock = threading.RLock()
        self._warnings = Once()

    def seed(self, point: Any, name: str | None = None) -> int | None:
        """Return the seed of the point's next repeat; `name` stands for the point. Any thread may call this."""
        if self._options.seed is None:
            return None
        point = without_notes(point)
        key = name or Speller(self._backends).digest(point) or self.fingerprint(point, "names") or "unknown"
        with self._lock:
            repeat = self._seeded[key]
            self._seeded[key] += 1
        return trial_seed(self._options.seed, key, repeat)

    def under_old_key(self, index: int, point: Any, repeat: int, old: OldRows) -> TrialRow | None:
        """Take the row that an earlier release's resume file has for the point."""
        if (key := self.fingerprint(point, "whole")) and (row := old.take_of_format_2(key, repeat)):
            return row
        shown = keywords(point, 2000)
        if (key := key_of_format_1(point, self._backends)) and (row := old.take_of_format_1(key, shown)):
            return row
        if old.is_in_doubt(key, shown):
            self._say_once(
                "old",
                f"Some results in {self._options.resume} were recorded by isolate 0.1.0 under keys that "
                f"did not tell their points apart, so those trials run again. The first is trial {index}.",
            )
        return None

    def fingerprint(self, point: Any, reading: Reading, known: dict[int, Any] | None = None) -> str | None:
        """Return None, and warn, if it has none. With `known` it is another digest, made value by value."""
        point = without_notes(point)
        try:
            if known is None or type(point) is not dict:
                return fingerprint(point, self._backends, reading)
            return fingerprint_by_value(point, self._backends, reading, known)
        except NoFingerprint as problem:
            effects = (
                ["runs again on every resume"] if self._options.resume or self._options.directory else []
            )
            effects += ["gets a new folder each time"] if self._options.directory else []
            effects += ["gets its seed by its place in the order"] if self._options.seed is not None else []
            self._say_once(
                "unknown",
                f"The point ({keywords(point, 80)}) cannot be recognised in another run, because it holds "
                f"{problem}. Such a point {' and '.join(effects)}. Put a name for that value in the point, "
                "and look the value up in the function.",
            )
            return None

    def _say_once(self, subject: str, text: str) -> None:
        if self._warnings.is_new(subject):
            warn(text)


def point_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Return a call as the point that `map` would have made it from."""
    if args and not kwargs:
        return args[0] if len(args) == 1 else args
    return {**{f"#{position}": value for position, value in enumerate(args)}, **kwargs}
