"""Which of a recorded trial's inputs are no longer what they were."""

from __future__ import annotations

import os
from typing import NamedTuple

from isolate._store.rows import Inputs, TrialRow
from isolate._store.store import Store
from isolate._workers.wire.sightings import stamp_of

from .files import MISSING, OTHER, SUBFOLDERS, Files, pattern_of

FOR_GOOD = "outdated before inputs were known"  # an input that no call has, so it never changes


class Changes(NamedTuple):
    given: tuple[str, ...] = ()  # code and values, by name
    seen: tuple[str, ...] = ()  # files and variables, by key

    def __bool__(self) -> bool:
        return bool(self.given or self.seen)


class Comparison:
    """Looks at each file once, so make a new one whenever the program may have written to them."""

    def __init__(self, store: Store, files: Files) -> None:
        self._store, self._files = store, files
        self._of_seen: dict[str | None, tuple[str, ...]] = {}
        self._digests: dict[str, str] = {}
        self._written_patterns: set[str] | None = None

    def changes(self, row: TrialRow, given: Inputs) -> Changes:
        """A name that only one side has is no change: what holds the name has changed, if anything has."""
        recorded = self._store.inputs(row.given)
        if row.seen not in self._of_seen:
            seen = self._store.inputs(row.seen)
            self._of_seen[row.seen] = tuple(key for key in seen if self._has_changed(key, seen[key]))
        differing = (name for name, digest in given.items() if recorded.get(name, digest) != digest)
        return Changes(() if recorded == given else tuple(differing), self._of_seen[row.seen])

    def overwritten(self, row: TrialRow) -> Changes:
        """Return the files that the row's trial made, and that something has made anew since its last call."""
        ended = self._store.ended(row.sweep)
        made = (key for key in self._store.inputs(row.seen) if key.startswith("made "))
        stamps = {key: stamp_of(self._files.path_of(key.partition(" ")[2])) for key in made}
        return Changes(
            seen=tuple(key for key, stamp in stamps.items() if stamp and stamp.modified / 1e9 > ended)
        )

    def _has_changed(self, key: str, recorded: str) -> bool:
        if key not in self._digests:
            self._digests[key] = self._files.digest(key)
        now, (kind, _, name) = self._digests[key], key.partition(" ")
        if now == recorded or kind == "variable":
            return now != recorded
        path = self._files.path_of(name)
        if kind in ("names", "sizes"):
            return path not in self._patterns() and not self._may_vanish(now, path)
        if output := self._store.outputs.get(self._files.name_of(path)):
            stamp = stamp_of(path)
            return stamp is not None and (kind == "module" or stamp.modified / 1e9 > output.until)
        return recorded == OTHER or not self._may_vanish(now, path)

    def _may_vanish(self, now: str, path: str) -> bool:
        """Scratch space is purged, caches are emptied, and a cluster's node has files that the caller lacks."""
        if now != MISSING:
            return False
        return not self._files.is_in_project(path) or "cache" in self._files.name_of(path).lower()

    def _patterns(self) -> set[str]:
        """Return those to which trials have added entries themselves."""
        if self._written_patterns is None:
            self._written_patterns = found = set[str]()
            for path in map(self._files.path_of, list(self._store.outputs)):
                folder, suffix = os.path.dirname(path), os.path.splitext(path)[1]
                found.update(pattern_of(folder, each) for each in (suffix, ""))
                while folder != (folder := os.path.dirname(folder)):
                    found.add(pattern_of(folder, SUBFOLDERS))
        return self._written_patterns


def mixed(inputs: Inputs, changed: tuple[str, ...]) -> Inputs:
    """Return the inputs of a trial that goes on from files which were made before these changed."""
    return inputs | dict.fromkeys(changed, OTHER)
