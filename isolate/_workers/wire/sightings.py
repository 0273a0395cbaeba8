"""What the observer in a trial's processes tells the caller."""

from __future__ import annotations

import os
import stat
from typing import Literal, NamedTuple

How = Literal[
    "ran",  # a module of the user's
    "read",
    "opened",  # for reading and writing, or in vain: whether it changes tells which it was
    "named",  # by an argument or a command's word, for code that we cannot see into
    "appended",
    "wrote",
    "fresh",  # read, after something that we did not see wrote it during this trial
    "listed",  # a folder
    "many",  # a folder's files with one suffix, too many to note one by one
    "variable",  # of the environment
]
# The endings of a rank's files: what its children have seen, its trial's marker, and what that waits for.
SEEN, ALIVE, WAITING = ".seen", ".alive", ".waiting"


class Stamp(NamedTuple):
    size: int
    modified: int  # nanoseconds


def stamp_of(path: str) -> Stamp | None:
    """Return None for anything but a regular file."""
    try:
        info = os.stat(path)
    except (OSError, ValueError):
        return None
    return Stamp(info.st_size, info.st_mtime_ns) if stat.S_ISREG(info.st_mode) else None


class Sighting(NamedTuple):
    how: How
    name: str  # a path is relative if the trial gave it so, from the caller's working folder
    stamp: Stamp | None = None  # of a file, at that moment
    suffix: str = ""


class Saw(NamedTuple):
    sightings: tuple[Sighting, ...]


class ObservedTrial(NamedTuple):
    """What every process of a trial needs in order to observe it."""

    start: str  # the caller's working folder
    own_folder: str
    began: int  # time.time_ns()
    scratch: str  # how the paths of this rank's files begin, in the node's folder for the sweep
    number: int
    holder: str  # the same in all ranks, and another after a restart
    is_recorded: bool  # or else the caller needs no sightings
    may_differ: tuple[str, ...]
