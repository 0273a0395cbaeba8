"""From what a trial's processes were seen to do, to the files that are its inputs.

- An input is what the trial read and did not write, in any attempt since it last began afresh.
- Where nobody saw whether a file was read or written, a change during the attempt means that it was written.
- A trial that reads what another trial wrote, such as a cache, also depends on that one's inputs.
- A listed folder counts only by its entries like those that the trial went on to read, there or in the same search.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from pathlib import PurePath

from isolate._store.rows import Inputs, Output
from isolate._store.store import Store
from isolate._workers.wire.sightings import Sighting, Stamp, stamp_of

from .files import SUBFOLDERS, Files, pattern_of


class Observations:
    """Of one running trial."""

    def __init__(self, store: Store, files: Files, earlier: Inputs, is_remote: bool) -> None:
        """A remote trial's files have other times than the caller's copies of them."""
        self._store, self._files, self._is_remote = store, files, is_remote
        self._inputs = dict(earlier)
        self._written: dict[str, str] = {}  # names by path, like the next
        self._listed: dict[str, str] = {}
        self._found: dict[str, set[str]] = {}  # by listed folder: the suffixes that were read below it
        self._in_doubt: dict[str, Stamp | None] = {}  # by name
        self._fresh: set[str] = set()  # written during the trial, by whom nobody saw
        self._inherited: set[str] = set()
        self.has_news = True

    def named(self, paths: Iterable[str], began: float) -> None:
        """Note what the trial's arguments name. It has been running since `began`."""
        for path in paths:
            if stamp := stamp_of(self._files.path_of(path)):
                is_its_own = began <= stamp.modified / 1e9 <= time.time()
                self.add([Sighting("wrote" if is_its_own else "named", path, stamp)])

    def add(self, sightings: Iterable[Sighting]) -> None:
        self.has_news = True
        for how, seen, stamp, suffix in sightings:
            name = self._files.name_of(seen)
            path = self._files.path_of(name)
            if how == "variable":
                self._note(f"variable {seen}")
            elif path in self._written or self._files.is_left_out(path):
                continue
            elif how == "listed":
                self._listed[path] = name
                self._note_searched([path])
            elif how == "many":
                self._note(f"sizes {pattern_of(name, suffix)}")
            elif how in ("wrote", "appended"):
                self._wrote(name)
                if how == "wrote":
                    self._note(f"made {name}")
            else:
                # One that another trial has read as it was before has been edited, not written by this one.
                if how == "fresh" and (not self._files.was_read(path) or self._is_output(path)):
                    self._fresh.add(self._files.name_of(path))
                self._read({"ran": "module", "named": "named"}.get(how, "file"), name, stamp)
                if how in ("named", "opened"):
                    self._in_doubt.setdefault(name, stamp)
                elif how != "ran" and f"named {name}" in self._inputs:
                    self._in_doubt.pop(name, None)  # so an edit from now on is the user's

    def _read(self, kind: str, name: str, stamp: Stamp | None) -> None:
        self._note(f"{kind} {name}", None if self._is_remote else stamp)
        path = self._files.path_of(name)
        self._inherit(path)
        if kind == "file" and stamp and self._listed:
            suffix = os.path.splitext(path)[1]
            if name_of_folder := self._listed.get(os.path.dirname(path)):
                self._note(f"names {pattern_of(name_of_folder, suffix)}")
            for folder in self._listed_above(os.path.dirname(path)):
                self._note(f"names {pattern_of(self._listed[folder], SUBFOLDERS)}")
                if suffix not in self._found.setdefault(folder, set()):
                    self._found[folder].add(suffix)
                    self._note_searched(self._listed)

    def _note_searched(self, paths: Iterable[str]) -> None:
        """A folder in which a search found nothing counts like those in which it found files."""
        for path in paths:
            for folder in self._listed_above(path):
                for suffix in self._found.get(folder, ()):
                    self._note(f"names {pattern_of(self._listed[path], suffix)}")

    def _listed_above(self, path: str) -> list[str]:
        """The project's own folder is left out, since it gains other folders all the time."""
        project = self._files.path_of(os.curdir)
        return [
            folder
            for folder in map(str, PurePath(path).parents)
            if folder in self._listed and folder != project
        ]

    def _note(self, key: str, stamp: Stamp | None = None) -> None:
        if key not in self._inputs:
            self._inputs[key] = self._files.digest(key, stamp)

    def _is_output(self, path: str) -> bool:
        return self._files.name_of(path) in self._store.outputs

    def _inherit(self, path: str) -> None:
        """With today's digests: the writer may be a trial that has been replaced since."""
        output = self._store.outputs.get(self._files.name_of(path))
        if output and output.seen and output.seen not in self._inherited:
            self._inherited.add(output.seen)
            for key in self._store.inputs(output.seen):
                if not key.startswith("made "):
                    self._note(key)

    def _wrote(self, name: str) -> None:
        path = self._files.path_of(name)
        self._written[path] = self._files.name_of(path)
        self._in_doubt.pop(name, None)

    def settle(self) -> None:
        """Look at the files in doubt. This is also done while the attempt runs, since its caller may be killed."""
        for name, stamp in list(self._in_doubt.items()):
            if not self._is_remote and stamp_of(self._files.path_of(name)) != stamp:
                self.has_news = True
                self._wrote(name)

    def put(self) -> str:
        """Put the inputs and the outputs into the store, and return the inputs' digest."""
        self.has_news, now = False, time.time()
        for key in list(self._inputs) if self._written else ():
            kind, _, name = key.partition(" ")
            if kind in ("file", "named") and self._files.path_of(name) in self._written:
                del self._inputs[key]
        seen = self._store.put_inputs(self._inputs)
        for name in (*self._written.values(), *self._fresh):
            self._store.put_output(name, Output(now, seen))
        return seen
