"""The record's file: its format, its one writer and its readers. docs/formats.md describes it.

The file is always in WAL mode, where no reader can hold up the writer. Changing the mode would need
the file alone, so a reader that stayed would keep the next sweep from starting.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import sqlite3
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from .._errors import IsolateError
from .._system import files, processes

NAME = "isolate.sqlite"
FORMAT = 1
DAMAGE = (sqlite3.Error, ValueError, LookupError, TypeError)  # what reading a damaged record raises
_LOCK = "isolate.lock"
_APPLICATION_ID = 0x69736F72  # "isor"
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE sweeps (
    number INTEGER PRIMARY KEY, name TEXT NOT NULL, function TEXT NOT NULL, host TEXT NOT NULL,
    pid INTEGER NOT NULL, total INTEGER, began REAL NOT NULL, written REAL NOT NULL, state TEXT NOT NULL
);
CREATE TABLE trials (
    id INTEGER PRIMARY KEY, point TEXT NOT NULL, repeat INTEGER NOT NULL,
    folder TEXT NOT NULL UNIQUE COLLATE NOCASE, params TEXT NOT NULL, exact TEXT NOT NULL,
    sweep INTEGER NOT NULL, position INTEGER NOT NULL, function TEXT NOT NULL, state TEXT NOT NULL,
    was TEXT, pruned INTEGER NOT NULL, value TEXT NOT NULL, metrics TEXT NOT NULL, error TEXT NOT NULL,
    attempts TEXT NOT NULL, facts TEXT NOT NULL, UNIQUE (point, repeat)
);
CREATE TABLE reports (
    trial INTEGER NOT NULL, number INTEGER NOT NULL, report TEXT NOT NULL, PRIMARY KEY (trial, number)
) WITHOUT ROWID;
CREATE TABLE pieces (
    trial INTEGER NOT NULL, part INTEGER NOT NULL, position INTEGER NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (trial, part, position)
);
CREATE TABLE parameters (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
PRAGMA journal_mode = WAL;
"""
_TRIES = 10
_T = TypeVar("_T")
_locks: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


def damaged(folder: Path, error: BaseException) -> IsolateError:
    advice = "Restore it from a copy, or run the sweep in another folder."
    return IsolateError(f"The record {folder / NAME} is damaged, and was left as it is: {error}. {advice}")


def unusable(folder: Path, error: BaseException) -> IsolateError:
    reason = "it is a file, not a folder" if isinstance(error, FileExistsError) else error
    return IsolateError(f"directory={str(folder)!r} cannot be used: {reason}.")


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[sqlite3.Connection]:
    """Make the record if there is none, and keep other sweeps out of it."""
    path = folder / NAME
    with contextlib.ExitStack() as held:
        try:
            if path.exists():
                read(folder, lambda db: None)  # first, so that a folder which is refused gains no file
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(_locked(folder))
            if not path.exists():
                _create(path)
            db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            held.callback(db.close)
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute(f"PRAGMA journal_size_limit = {16 << 20}")
        except (sqlite3.Error, OSError) as error:
            raise unusable(folder, error) from None
        yield db


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with open(folder / _LOCK, "a+b", buffering=0) as lock:
        deadline = time.monotonic() + 1  # a reader holds it for an instant, to see whether anyone does
        while not files.try_lock(lock.fileno(), exclusive=True):
            if time.monotonic() > deadline:
                raise IsolateError(
                    f"directory={str(folder)!r} is in use by another sweep, or by an imap or Pool that is "
                    "still open. Wait, or use another folder. `isolate status` shows what runs there."
                )
            time.sleep(0.005)
        _locks.add(lock)
        lock.truncate(0)
        lock.write(socket.gethostname().encode())
        yield


def _close_locks() -> None:
    """A forked child of the caller would otherwise keep a sweep that has ended looking alive."""
    for lock in list(_locks):
        lock.close()


processes.at_fork(after_in_child=_close_locks)


def _create(path: Path) -> None:
    """Have it appear whole, so that neither a reader nor a kill can meet half a record."""
    draft = path.with_suffix(".new")
    for stale in (draft, *(Path(f"{file}-{end}") for file in (path, draft) for end in ("wal", "shm"))):
        stale.unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect(draft)) as db:
        db.executescript(f"PRAGMA journal_mode = OFF; {_SCHEMA}")
    draft.rename(path)


def is_in_use(folder: Path) -> bool:
    try:
        with open(folder / _LOCK, "rb") as lock:
            return not files.try_lock(lock.fileno(), exclusive=False)
    except OSError:
        return False


def read(folder: Path, query: Callable[[sqlite3.Connection], _T]) -> _T:
    """Run `query` on the record as it is at one moment. Needs no right to write."""
    path = folder / NAME
    for _ in range(_TRIES):
        try:
            before = _marks(path)
            try:
                with _connected(folder, has_log=before[0] is not None) as (db, shared):
                    db.execute("BEGIN")
                    _check(db, path)
                    answer = query(db)
                if shared or _marks(path) == before:
                    return answer
            except (*DAMAGE, FileNotFoundError) as error:
                if _marks(path) == before:
                    raise damaged(folder, error) from None
        except (FileNotFoundError, NotADirectoryError):
            found = "holds no record" if folder.is_dir() else "is not a folder"
            raise IsolateError(f"{folder} {found}. Give the path that a sweep had as directory=.") from None
        except OSError as error:
            raise IsolateError(f"The record {path} cannot be read: {error.strerror}.") from None
    raise IsolateError(f"The record {path} changes too fast to be read from this machine.")


def _marks(path: Path) -> tuple[bytes | None, int]:
    """Return what changes when a read without locks may have gone wrong.

    While the log's header stays, the log still has every page that the file has gained.
    """
    try:
        with open(f"{path}-wal", "rb") as log:
            header = log.read(32)
    except FileNotFoundError:
        header = None
    changed = path.stat().st_mtime_ns  # not opened: closing it would drop this process's locks on it
    if not os.access(path, os.R_OK):
        raise PermissionError(0, "Permission denied")
    return header, 0 if header else changed


@contextlib.contextmanager
def _connected(folder: Path, has_log: bool) -> Iterator[tuple[sqlite3.Connection, bool]]:
    """Yield a connection, and whether SQLite's own locks protect it."""
    with contextlib.ExitStack() as held:
        # With no log nobody is writing, and an ordinary reader would have to make one.
        path, how = folder / NAME, "mode=ro" if has_log else "immutable=1"
        if copied := has_log and not _can_share(folder):
            path = Path(held.enter_context(tempfile.TemporaryDirectory())) / NAME
            for name in (NAME, f"{NAME}-wal"):
                shutil.copyfile(folder / name, path.with_name(name))
        db = sqlite3.connect(f"{path.as_uri()}?{how}", uri=True, isolation_level=None)
        held.callback(db.close)
        yield db, has_log and not copied


def _can_share(folder: Path) -> bool:
    """The log's index is shared memory. Another machine's reader would not see it change, and might undo it."""
    try:
        host = (folder / _LOCK).read_bytes()
    except OSError:
        return False
    return host in (socket.gethostname().encode(), b"") and (folder / f"{NAME}-shm").exists()


def _check(db: sqlite3.Connection, path: Path) -> None:
    owner, version, pages = (
        db.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("application_id", "user_version", "page_count")
    )
    if not pages:
        raise ValueError("it is empty")
    if owner != _APPLICATION_ID:
        raise IsolateError(f"{path} is another program's database, and was left as it is.")
    if version > FORMAT:
        raise IsolateError(
            f"The record {path} has format {version}, and this isolate reads up to {FORMAT}. "
            "It was left as it is; upgrade isolate."
        )
    db.execute("SELECT 1 FROM sweeps, trials, reports, pieces, parameters LIMIT 0")  # that they are all there
