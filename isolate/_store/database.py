"""The store's file: its one writer, and its readers.

- The writer takes the lease (`lease.py`) before it opens the file, and releases it after it has closed it.
- The file is in WAL mode, where no reader can hold up the writer. That mode shares the log's index in a mapped
  file, under locks. Where the file system refuses either, the writer keeps the index to itself, which its
  lease makes safe, and readers take a copy. So do readers on other machines.
- A reader without locks checks afterwards that the file has not changed under it, and else reads again.
- Only the writer migrates the file. A reader migrates a copy of its own.
- A file that is damaged, of a newer format or another program's is left as it is.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from isolate._errors import IsolateError
from isolate._system import files

from . import lease, migrations, schema
from .lease import InUse, Lease

NAME = "isolate.sqlite"
TROUBLE = (sqlite3.Error, OSError, ValueError, LookupError, TypeError)  # from the disk, or from damage
_LOGS = ("-wal", "-journal")  # the second is from a resume file of format 1 or 2
_TRIES = 10
_T = TypeVar("_T")


class _Marks(NamedTuple):
    """What changes when a read without locks may have gone wrong."""

    log_header: bytes | None
    # The file's time, or 0 with a log: while its header stays, it has every page that the file has gained.
    modified: int


class Location(NamedTuple):
    file: Path
    folder: Path | None  # of the trials' folders; a resume file has none

    @classmethod
    def of_folder(cls, folder: str | os.PathLike[str]) -> Location:
        return cls(Path(folder, NAME), Path(folder))

    @classmethod
    def of(cls, given: str | os.PathLike[str]) -> Location:
        """From what a sweep had as `directory=` or as `resume=`."""
        path = Path(os.path.abspath(os.path.expanduser(given)))
        if not path.is_file():
            return cls.of_folder(path)
        return cls.of_folder(path.parent) if path.name == NAME else cls(path, None)

    @property
    def path(self) -> Path:
        return self.folder or self.file

    @property
    def option(self) -> str:
        return f"{'directory' if self.folder else 'resume'}={str(self.path)!r}"

    def is_in_use(self) -> bool:
        return lease.is_in_use(self.file) or migrations.has_old_writer(self.file)


def explained(error: BaseException, where: Location) -> IsolateError:
    """Tell trouble with the disk, after which the record is as good as before, from damage."""
    reason = _disk_trouble(error, where.file)
    if reason is None:
        return IsolateError(
            f"The record {where.file} is damaged, and was left as it is: {error}. Restore it from a copy, or "
            "run the sweep in another place."
        )
    return IsolateError(f"{where.option} cannot be used, and was left as it is: {reason}.")


def _disk_trouble(error: BaseException, file: Path) -> str | None:
    if isinstance(error, FileExistsError):
        return f"{error.filename} is a file, not a folder"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    if isinstance(error, sqlite3.OperationalError) and not str(error).startswith(("no such", "Could not")):
        return str(error)
    try:  # SQLite calls a file malformed if reading it fails with EIO
        for part in filter(Path.exists, (file, *_beside(file, _LOGS))):
            with open(part, "rb") as opened:
                while opened.read(1 << 20):
                    pass
    except OSError as cause:
        return cause.strerror
    return None


def _beside(file: Path, endings: tuple[str, ...]) -> list[Path]:
    return [Path(f"{file}{ending}") for ending in endings]


@contextlib.contextmanager
def writing(where: Location, notice: Callable[[str], None]) -> Iterator[tuple[sqlite3.Connection, Lease]]:
    """Make the store if there is none, bring it up to date, and keep other sweeps out of it."""
    with contextlib.ExitStack() as held:
        try:
            if where.file.is_dir():
                raise IsADirectoryError(0, "it is a folder, not a file")
            where.file.parent.mkdir(parents=True, exist_ok=True)
            if migrations.has_old_writer(where.file):
                raise InUse("an older version of isolate")
            lease = Lease(where.file, notice)
            held.callback(lease.release)
            # An empty resume file is one that `mkstemp` has made.
            if not where.file.exists() or not (where.folder or where.file.stat().st_size):
                _create(where)
            db = _connect_to_write(where)
            held.callback(_close, db, lease)
        except InUse as user:
            raise IsolateError(
                f"{where.option} is in use by another sweep ({user}), or by an imap or Pool that is still "
                "open. Wait, or use another path. `isolate status` shows what runs there."
            ) from None
        except TROUBLE as error:
            raise explained(error, where) from None
        yield db, lease


def _connect_to_write(where: Location) -> sqlite3.Connection:
    try:
        return _prepared(_connect(where.file, ""), where)
    except sqlite3.OperationalError as error:
        if "locked" in str(error):
            raise InUse("another program") from None
    Path(f"{where.file}-shm").unlink(missing_ok=True)  # or a reader would trust it
    return _prepared(_connect_alone(where.file), where)


def _connect(file: Path, how: str) -> sqlite3.Connection:
    uri = f"{file.as_uri()}?{how}"
    return sqlite3.connect(uri, uri=True, timeout=1, isolation_level=None, check_same_thread=False)


def _connect_alone(file: Path) -> sqlite3.Connection:
    """Connect with no lock and no shared memory, to a file that nobody else has open."""
    db = _connect(file, f"vfs={files.SQLITE_WITHOUT_LOCKS}")
    db.execute("PRAGMA locking_mode = EXCLUSIVE")
    return db


def _prepared(db: sqlite3.Connection, where: Location) -> sqlite3.Connection:
    try:
        if _checked_format(db, where) < schema.FORMAT:
            migrations.migrate(db)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute(f"PRAGMA journal_size_limit = {16 << 20}")
        db.execute("BEGIN IMMEDIATE")  # which needs all that later writes will
        db.execute("COMMIT")
    except BaseException:
        db.close()
        raise
    return db


def _close(db: sqlite3.Connection, lease: Lease) -> None:
    with contextlib.suppress(OSError):
        if lease.is_held():
            return db.close()
    # Closing would copy our old log over what the next writer has done, and delete its log. So it stays open.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(db))


def _create(where: Location) -> None:
    """Have it appear whole, so that neither a reader nor a kill can meet half a store."""
    draft = Path(f"{where.file}.new")
    for stale in (draft, *_beside(where.file, (*_LOGS, "-shm"))):
        stale.unlink(missing_ok=True)
    try:
        with contextlib.closing(_connect_alone(draft)) as db:
            db.execute("PRAGMA journal_mode = OFF")
            db.execute("BEGIN")
            db.execute(
                f"PRAGMA application_id = {schema.RECORD_ID if where.folder else schema.RESUME_FILE_ID}"
            )
            schema.create_missing(db)
            db.execute("COMMIT")
            db.execute("PRAGMA journal_mode = WAL")
        draft.replace(where.file)
    finally:
        draft.unlink(missing_ok=True)


def read(where: Location, query: Callable[[sqlite3.Connection], _T]) -> _T:
    """Run `query` on the store as it is at one moment. Needs no right to write."""
    may_share = True
    for _ in range(_TRIES):
        try:
            before = _marks(where.file)
        except (FileNotFoundError, NotADirectoryError):
            found = "holds no record" if where.path.is_dir() else "does not exist"
            advice = "Give the path that a sweep had as directory= or resume=."
            raise IsolateError(f"{where.path} {found}. {advice}") from None
        except OSError as error:
            raise explained(error, where) from None
        is_shared = False
        try:
            is_shared = may_share and _can_share(where.file)
            with _reading(where, is_shared) as db:
                answer = query(db)
            if is_shared or _marks(where.file) == before:
                return answer
        except TROUBLE as error:
            if is_shared:  # the disk is full, say, and the index cannot grow
                may_share = False
            elif not where.file.exists() or _marks(where.file) == before:
                raise explained(error, where) from None
    raise IsolateError(f"The record {where.file} changes too fast to be read from this machine.")


def _marks(file: Path) -> _Marks:
    try:
        with open(f"{file}-wal", "rb") as log:
            header = log.read(32)
    except FileNotFoundError:
        header = None
    changed = file.stat().st_mtime_ns  # not opened: closing it would drop this process's locks on it
    if not os.access(file, os.R_OK):
        raise PermissionError(0, "Permission denied")
    return _Marks(header, 0 if header else changed)


def _can_share(file: Path) -> bool:
    """The log's index is shared memory. Another machine's reader would not see it change, and might undo it."""
    return lease.was_taken_here(file) and all(map(Path.exists, _beside(file, ("-wal", "-shm"))))


@contextlib.contextmanager
def _reading(where: Location, is_shared: bool) -> Iterator[sqlite3.Connection]:
    with contextlib.ExitStack() as held:
        logs = [log for log in _beside(where.file, _LOGS) if log.exists() and log.stat().st_size]
        if is_shared:
            db = _connect(where.file, "mode=ro")
        elif logs:
            copies = Path(held.enter_context(tempfile.TemporaryDirectory()))
            for part in (where.file, *logs):
                shutil.copyfile(part, copies / part.name)
            db = _connect_alone(copies / where.file.name)
        else:  # nobody is writing, and an ordinary reader would have to make a log
            db = _connect(where.file, "immutable=1")
        held.callback(db.close)
        db.execute("BEGIN")
        if _checked_format(db, where) < schema.FORMAT:
            old, db = db, held.enter_context(contextlib.closing(sqlite3.connect("", isolation_level=None)))
            old.backup(db)
            migrations.migrate(db)
        yield db


def _checked_format(db: sqlite3.Connection, where: Location) -> int:
    owner, version, pages = (
        db.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("application_id", "user_version", "page_count")
    )
    if not pages:
        raise ValueError("it is empty")
    if owner not in (schema.RECORD_ID, schema.RESUME_FILE_ID):
        raise IsolateError(f"{where.file} is another program's database, and was left as it is.")
    if version > schema.FORMAT:
        raise IsolateError(
            f"The record {where.file} has format {version}, and this isolate reads up to {schema.FORMAT}. "
            "It was left as it is; upgrade isolate."
        )
    if version == schema.FORMAT:
        db.execute(f"SELECT 1 FROM {', '.join(schema.TABLES)} LIMIT 0")  # that they are all there
    return int(version)
