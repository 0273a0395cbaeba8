"""The folders in which this user has lately run sweeps on this machine, for `isolate status`."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from isolate._gpu.bookings import state_folder

from . import database

_MOST_ENDED = 10


def remember(folder: Path) -> None:
    """The list is a convenience, so no sweep fails for it."""
    with contextlib.suppress(OSError):
        links = state_folder() / "sweeps"
        links.mkdir(exist_ok=True)
        name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]
        # A file that holds the path, since on Windows a symbolic link needs a privilege.
        (new := links.with_name(f"{name}.new")).write_bytes(os.fsencode(folder))
        new.replace(links / name)
        for unwanted in set(links.iterdir()) - set(_wanted(links)):
            unwanted.unlink(missing_ok=True)


def folders() -> list[Path]:
    """Return those of all running sweeps and of the latest others, newest first."""
    links = state_folder() / "sweeps"
    return list(_wanted(links).values()) if links.is_dir() else []


def _wanted(links: Path) -> dict[Path, Path]:
    found = []
    for link in links.iterdir():
        with contextlib.suppress(OSError):  # it has been removed, or its folder has
            folder = Path(os.fsdecode(link.read_bytes()))
            if (folder / database.NAME).exists():
                found.append((link.stat().st_mtime, link, folder))
    found.sort(reverse=True)
    ended = [link for _, link, folder in found if not database.Location.of_folder(folder).is_in_use()]
    return {link: folder for _, link, folder in found if link not in ended[_MOST_ENDED:]}
