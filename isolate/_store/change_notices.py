"""The lines that tell what a sweep does with its recorded trials. They are notices, which no filter hides."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from isolate._store.inputs.changes import Changes
from isolate._store.inputs.files import Files
from isolate._text import count, one_line, shorten

from .inputs import given

_MOST_NAMES = 8


class ChangeNotices:
    """Names each change once."""

    def __init__(self, files: Files, notice: Callable[[str], None], keep: str) -> None:
        """`keep` is on_change="keep", as this sweep's user would type it."""
        self._files, self._notice, self._keep = files, notice, keep
        self._said: set[str] = set()

    def rerun(self, changes: Sequence[Changes], trials: str) -> None:
        if what := self._new(changes):
            verb = "runs again, in a new folder" if len(changes) == 1 else "run again, in new folders"
            self._notice(
                f"{what}, so {trials} {verb}. Nothing is deleted: {self._keep} keeps what was recorded."
            )

    def kept(self, changes: Sequence[Changes], trials: str) -> None:
        if what := self._new(changes):
            self._notice(
                f"{what}. As {self._keep} asks, what was recorded of {trials} is used, and marked outdated."
            )

    def _new(self, changes: Sequence[Changes]) -> str:
        distinct = dict.fromkeys(changes)
        names = [self._files.shown(key) for each in distinct for key in each.seen]
        names = [given.shown(label) for each in distinct for label in each.given] + names
        names = [shorten(one_line(name), 200) for name in dict.fromkeys(names)]
        if self._said.issuperset(names):
            return ""
        self._said.update(names)
        if len(names) > _MOST_NAMES:
            names[_MOST_NAMES - 1 :] = [count(len(names) - _MOST_NAMES + 1, "other input")]
        if len(names) == 1:
            return f"{names[0]} has changed"
        return f"{', '.join(names[:-1])} and {names[-1]} have changed"


def share(number: int, total: int | None) -> str:
    return f"{number} of {count(total, 'trial')}" if total else count(number, "trial")
