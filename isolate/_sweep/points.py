"""What a point's identity decides: its seed, and which recorded result is its own."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._backend import Backend
from .._errors import warn
from .._options import Options
from .._shipping.reach import called_from
from .._text import keywords
from .fingerprint import NoFingerprint, Reading, digest_of_data, fingerprint, fingerprint_by_value, version
from .keys import digest, function_digest, sound_digest, trial_seed

if TYPE_CHECKING:
    from .._record.resume_file import ResumeFile, Stored


class Points:
    """Counts the repeats of each point in one sweep."""

    def __init__(self, options: Options, backends: Sequence[Backend]) -> None:
        self._options, self._all_backends = options, backends
        self._seeded: Counter[str] = Counter()
        self._looked_up: Counter[str] = Counter()
        self._lock = threading.RLock()
        self._said: set[str] = set()
        self._file: ResumeFile | None = None

    def seed(self, point: Any, name: str | None = None) -> int | None:
        """Return the seed of the point's next repeat; `name` stands for the point. Any thread may call this."""
        if self._options.seed is None:
            return None
        key = name or sound_digest(point, "seed") or self.fingerprint(point, "names") or "unknown"
        with self._lock:
            repeat = self._seeded[key]
            self._seeded[key] += 1
        return trial_seed(self._options.seed, key, repeat)

    def version(self, functions: Sequence[Any]) -> str:
        return version(functions, {**self._options.fixed, "#seed": self._options.seed}, self._backends())

    def version_of_inputs(self, functions: Sequence[Any]) -> str:
        """Cover what `version` leaves out."""
        given = {
            "env": self._options.env,
            "initargs": self._options.initargs,
            "data": digest_of_data(functions),
        }
        return version((), given, self._backends())

    def version_of_call(self, fn: Any) -> str:
        return version([fn, *called_from([fn])], {}, self._backends())

    def open_file(self, path: str, functions: Sequence[Any], current: str) -> ResumeFile:
        """`functions` are all that a trial can reach, and `current` is their `version`."""
        from .._record.resume_file import ResumeFile

        @functools.cache
        def as_in_format_1() -> str:
            with contextlib.suppress(Exception):  # then no such file was written with these values
                code = sorted(map(function_digest, functions))
                return digest((code, self._options.fixed, self._options.seed))
            return ""

        self._file = ResumeFile(path, current, as_in_format_1)
        return self._file

    def recorded(self, index: int, point: Any) -> Stored | None:
        """Return what the file holds for the point's next repeat. If trial `index` runs, it takes that place."""
        if self._file is None or (key := self.fingerprint(point, "whole")) is None:
            return None
        entry, shown = (key, self._looked_up[key]), keywords(point, 2000)
        self._looked_up[key] += 1
        stored = self._file.find(index, entry)
        if stored is None and self._file.has_old_entries:
            if old := sound_digest(point, "entry"):
                stored = self._file.adopt(index, entry, old, shown)
            if stored is None and self._file.has_old(_any_digest(point), shown):
                self._say_once(
                    "old",
                    f"Some results in {self._options.resume} were recorded by isolate 0.1.0 under keys that "
                    f"did not tell their points apart, so those trials run again. The first is trial {index}.",
                )
        self._file.expect(index, entry, shown)
        return stored

    def forget(self, index: int) -> None:
        if self._file:
            self._file.forget(index)

    def _backends(self) -> list[Backend]:
        return [
            backend for backend in self._all_backends if not backend.module or backend.module in sys.modules
        ]

    def fingerprint(self, point: Any, reading: Reading, known: dict[int, Any] | None = None) -> str | None:
        """Return None, and warn, if it has none. With `known` it is another digest, made value by value."""
        try:
            if known is None or type(point) is not dict:
                return fingerprint(point, self._backends(), reading)
            return fingerprint_by_value(point, self._backends(), reading, known)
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
        if subject not in self._said:
            self._said.add(subject)
            warn(text)


def point_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Return a call as the point that `map` would have made it from."""
    if args and not kwargs:
        return args[0] if len(args) == 1 else args
    return {**{f"#{position}": value for position, value in enumerate(args)}, **kwargs}


def _any_digest(point: Any) -> str:
    with contextlib.suppress(Exception):
        return digest(point)
    return ""
