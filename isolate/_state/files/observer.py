"""The file observer: it sees what a trial's processes open, list and import, through Python's audit events.

That tells the caller a result's inputs, and `claims.py` which files a trial is about to overwrite.

- A trial that is killed may leave a checkpoint. So a sighting goes to the caller at once, or if it is one of
  a dataset's many, before the next write or report.
- It only looks at a file's size and time. The caller reads the content, once for all trials.
- A trial's children have no channel. They append to a file, which their parent passes on.
- The hook runs for every audited call in the process, and must never raise.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FrameType
from typing import Any

from isolate._backend import Backend
from isolate._errors import PACKAGE_FOLDER
from isolate._system import origins
from isolate._workers.child import patches
from isolate._workers.wire.sightings import SEEN, How, ObservedTrial, Saw, Sighting, Stamp, stamp_of

from .claims import Claims

MOST_FILES = 1000  # with one suffix; further ones count by their folder
MOST_FOLDERS = 100
_MOST_UNRECORDED = 50  # only to tell a file that is read, changed and written back
_MOST_IN_ALL = 10_000
_FEW = 16  # files with one suffix, after which they are sent in batches
_BATCH = 250
_WRITING = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL
_UNLOCK = 8  # fcntl.LOCK_UN, which Windows lacks
_SYSTEM = ("/proc/", "/sys/", "/etc/", "/usr/lib", "/usr/share/", "/usr/local/lib", "/usr/local/share/")
_CACHE_VARIABLES = ("_CACHE", "_CACHE_DIR", "_CACHE_HOME", "_CACHE_PATH")
# What these open is for their own books: an import's search, a traceback's lines, a tracker's runs.
_BOOKKEEPERS = (
    *("importlib._bootstrap.", "importlib.metadata.", "importlib_metadata.", "pkg_resources.", "linecache."),
    *("inspect.", "git.", "aim.", "clearml.", "comet_ml.", "mlflow.", "neptune.", "tensorboard.", "wandb."),
    "isolate._gpu.",
)
# These describe the job or the machine, and differ whenever a sweep goes on elsewhere.
_JOBS_VARIABLES = (
    "SLURM",
    "PBS_",
    "LSB_",
    "SGE_",
    "JOB_ID",
    "CUDA_",
    "ISOLATE_",
    "RAY_",
    "HOSTNAME",
    "TMPDIR",
)

active: Observer | None = None  # set in a trial's processes only


class Observer:
    def __init__(
        self, observed: ObservedTrial, send: Callable[[object], None] | None, is_loading: bool = False
    ) -> None:
        """Without `send`, this process is a child. One that `is_loading` a function calls `listen` afterwards."""
        global active
        active = self
        self._send, self._pid = send, os.getpid()
        self._busy: set[int] = set()  # threads that are inside the hook
        self._earlier: dict[Sighting, None] = {}  # what a reused process may still hold in memory
        self._held: list[Sighting] = []
        # Suffixes that need no more noting, by folder as the trial spells it.
        self._read_in_bulk: dict[str, tuple[str, ...]] = {}
        self._written_in_bulk: dict[str, tuple[str, ...]] = {}
        self._listens = False
        self._passed_on = 0  # bytes of the children's file
        self._system = (*_SYSTEM, os.path.expanduser("~") + os.sep + ".")
        self.begin(observed)
        if observed.is_recorded or not is_loading:
            self.listen()

    def listen(self) -> None:
        """Without a record this can wait until the function is loaded, which an audit hook would slow down."""
        if not self._listens:
            self._listens = True
            sys.addaudithook(self._hook())

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_spawned_child, (self.observed,)

    def extend(
        self, when_imported: Callable[[str, Callable[[], None]], None], backends: Sequence[Backend]
    ) -> None:
        """Also see variables, spawned children, and the files that frameworks open in C."""
        if self.observed.is_recorded:
            patches.watch_variables(self._variable_read)
        patches.watch_managers_locks(when_imported, self._count_lock)
        patches.send_with_processes(when_imported, self)
        for backend in backends:
            when_imported(backend.module, backend.reveal_files)

    def begin(self, observed: ObservedTrial) -> None:
        """Start on a trial."""
        self.observed, self._is_on = observed, True
        self._noted: set[tuple[How, str]] = set()
        self._counts: Counter[tuple[bool, str]] = Counter()  # by whether they were written, and by suffix
        self._folders = 0
        self._most = MOST_FILES if observed.is_recorded else _MOST_UNRECORDED
        self._as_read: dict[str, Stamp | None] = {}
        self._claims = Claims(observed, self._tell_caller)
        self._passed_over: tuple[str, ...] = (
            () if observed.is_recorded else (".py", ".pyc")
        )  # reads that do not count
        self._forget_spellings()
        if self._earlier:
            self._tell(list(self._earlier))

    def end(self, releasing: bool) -> None:
        """Without `releasing`, its files stay its own until its processes are gone: exit hooks may write too."""
        self.pass_on()
        if releasing:
            self._is_on = False
            self._claims.end()

    def reporting(self) -> None:
        self._claims.has_reported = True
        self.pass_on()

    def _count_lock(self, change: int) -> None:
        self._claims.other_locks += change

    def _tell_caller(self, message: object | None) -> bool:
        """Returns whether this process can."""
        if self._send is None or self._is_child():
            return False
        if message is not None:
            self._send(message)
        return True

    def _hook(self) -> Callable[[str, tuple[Any, ...]], None]:
        handlers: dict[str, Callable[..., None]] = {
            "open": self._opened,
            "os.rename": self._renamed,
            "fcntl.flock": lambda fd, how: self._claims.locking(fd, bool(how & _UNLOCK)),
            "fcntl.lockf": lambda fd, how, *_: self._claims.locking(fd, bool(how & _UNLOCK)),
            "msvcrt.locking": lambda fd, how, size: self._claims.locking(fd, not how),
            "os.chdir": lambda folder: self._forget_spellings(),
        }
        for_the_record: dict[str, Callable[..., None]] = {
            "exec": self._executed,
            "import": lambda module, file, *_: self._note("read", file),  # only an extension has one here
            "sqlite3.connect": lambda file: self._note("opened", file),
            "os.listdir": self._listed,
            "os.scandir": self._listed,
            "os.link": lambda source, target, *_: self._note("wrote", target),
            "os.symlink": lambda source, target, *_: self._note("wrote", target),
            "os.truncate": lambda file, size: self._note("wrote", file),
            "os.remove": lambda file, folder: self._note("wrote", file if folder in (None, -1) else None),
            "subprocess.Popen": self._spawning,
            "os.system": lambda line: self._spawning(None, line, None, None),
        }
        handlers |= for_the_record if self.observed.is_recorded else {}
        separator, read, written = os.sep, self._read_in_bulk, self._written_in_bulk

        def hook(event: str, args: tuple[Any, ...]) -> None:
            if event == "open":
                path, _, flags = args
                if type(path) is str:  # a dataset's files, as quickly as can be
                    if not flags & _WRITING and path.endswith(self._passed_over):
                        return
                    bulk = written if flags & _WRITING else read
                    if bulk and path.endswith(bulk.get(path.rpartition(separator)[0], ())):
                        return
            elif event not in handlers:
                return
            if self._is_on and (thread := threading.get_ident()) not in self._busy:
                self._busy.add(thread)
                try:
                    with contextlib.suppress(OSError, ValueError, TypeError):  # the call itself will say so
                        handlers[event](*args)
                finally:
                    self._busy.discard(thread)

        return hook

    def _opened(self, file: Any, mode: str | None, flags: int) -> None:
        if isinstance(file, int):
            return
        path = os.path.abspath(os.fsdecode(file))
        if not flags & _WRITING:
            self._claims.reading(path)
            return self._note("opened" if flags & os.O_RDWR else "read", file)
        if flags & os.O_EXCL:
            if os.path.lexists(path):
                return  # it is about to fail
            self._claims.creating(path)
        elif not flags & os.O_APPEND and not self._claims.is_settled(path):
            if not self._is_left_out("wrote", path) and not _is_bookkeeping():
                self._claims.overwriting(path, self._as_read.get(path))
        self.pass_on()
        self._note("wrote", file, is_appending=bool(flags & os.O_APPEND))

    def _renamed(self, source: Any, target: Any, *folders: Any) -> None:
        old, new = (os.path.abspath(os.fsdecode(each)) for each in (source, target))
        self._claims.release(old)
        if not self._is_left_out("wrote", new) and not _is_bookkeeping():
            self._claims.placing(old, new)
        self._note("wrote", target)

    def _executed(self, code: Any) -> None:
        if type(code) is CodeType and code.co_name == "<module>" and code.co_filename.endswith(".py"):
            self._note("ran", code.co_filename)

    def _listed(self, folder: Any) -> None:
        self._note("listed", "." if folder is None else folder)

    def _forget_spellings(self) -> None:
        self._read_in_bulk.clear()
        self._written_in_bulk.clear()

    def _variable_read(self, name: str, frame: FrameType) -> None:
        # Copying the environment reads every variable, so only those that the code spells out count.
        if name in frame.f_code.co_consts and _is_users(frame):
            self._note_variable(name)

    def _note_variable(self, name: str) -> None:
        if self._is_on and ("variable", name) not in self._noted and not name.startswith(_JOBS_VARIABLES):
            self._noted.add(("variable", name))
            self._tell([Sighting("variable", name)])

    def _spawning(self, program: Any, words: Any, folder: Any, environment: Any) -> None:
        words = [words] if isinstance(words, (str, bytes, os.PathLike)) else words
        self.command_starts(list(map(os.fsdecode, words)), False, os.fsdecode(folder or os.curdir))

    def command_starts(self, words: Sequence[str], is_observed: bool, folder: str = os.curdir) -> None:
        if not self.observed.is_recorded:
            return
        from .named_files import named_by  # few trials need it

        was_busy = (thread := threading.get_ident()) in self._busy
        self._busy.add(thread)  # looking into its scripts is not the trial's reading
        try:
            for how, file in named_by(words, is_observed, folder):
                if how == "variable":
                    self._note_variable(file)
                else:
                    self._note(how, file)
        finally:
            if not was_busy:
                self._busy.discard(thread)

    def _note(self, how: How, file: Any, is_appending: bool = False) -> None:
        if (
            file is None
            or isinstance(file, int)
            or not (self.observed.is_recorded or how in ("read", "wrote"))
        ):
            return
        folder, spelling = os.getcwd(), os.fsdecode(file)
        path = os.path.normpath(os.path.join(folder, spelling))
        if how == "read" and path in self._as_read:
            self._as_read[path] = stamp_of(path)
        if (how, path) in self._noted or ("wrote", path) in self._noted or self._is_left_out(how, path):
            return
        if how not in ("wrote", "ran") and _is_bookkeeping():
            return
        is_from_start = not os.path.isabs(spelling) and folder == self.observed.start
        name = os.path.normpath(spelling) if is_from_start else path
        suffix = "" if how == "listed" else os.path.splitext(path)[1]
        kind = how == "wrote", os.sep if how == "listed" else suffix
        if how != "ran" and (self._counts[kind] >= self._most or len(self._noted) >= _MOST_IN_ALL):
            return None if how == "listed" else self._note_in_bulk(how, spelling, name, suffix)
        self._counts[kind] += 1
        self._noted.add((how, path))
        stamp = None if how in ("wrote", "listed") else stamp_of(path)
        if how == "read":
            self._as_read[path] = stamp
        if how in ("read", "opened"):
            how = self._way_of_reading(how, stamp)
        self._held.append(Sighting("appended" if is_appending else how, name, stamp))
        if how != "read" or self._counts[kind] <= _FEW or len(self._held) >= _BATCH or self._is_child():
            self._tell([])

    def _way_of_reading(self, how: How, stamp: Stamp | None) -> How:
        if stamp is None:
            return "opened"
        return "fresh" if self.observed.began <= stamp.modified <= time.time_ns() else how

    def _note_in_bulk(self, how: How, spelling: str, name: str, suffix: str) -> None:
        bulk = self._written_in_bulk if how == "wrote" else self._read_in_bulk
        folder = spelling.rpartition(os.sep)[0]
        if suffix not in bulk.get(folder, ()):
            bulk[folder] = (*bulk.get(folder, ()), suffix)
            if how != "wrote" and self.observed.is_recorded and self._folders < MOST_FOLDERS:
                self._folders += 1
                self._tell([Sighting("many", os.path.dirname(name) or ".", suffix=suffix)])
            elif how != "wrote" and suffix and suffix not in self._passed_over:
                self._passed_over += (suffix,)

    def _is_left_out(self, how: How, path: str) -> bool:
        inside = path + os.sep
        if inside.startswith((self.observed.own_folder + os.sep, PACKAGE_FOLDER)) or "__pycache__" in path:
            return True
        if origins.is_installed_path(path):
            return True
        if path.startswith(os.path.dirname(self.observed.scratch)) or f"{os.sep}.git{os.sep}" in inside:
            return True
        start = self.observed.start + os.sep
        # A project may itself lie in such a folder.
        folders = [*(() if how == "ran" else self._system), *(() if path.startswith(start) else _caches())]
        return any(path.startswith(folder) and not start.startswith(folder) for folder in folders)

    def add(self, sightings: Iterable[Sighting]) -> None:
        """Take over what a command's script has seen."""
        self._tell(list(sightings))

    def pass_on(self) -> None:
        """Send what has been held back, and what the trial's children have left."""
        if self._is_on:
            self._tell([])

    def _is_child(self) -> bool:
        return self._send is None or os.getpid() != self._pid

    def _tell(self, sightings: list[Sighting]) -> None:
        held, self._held = self._held, []
        sightings = held + sightings
        if not self.observed.is_recorded:
            return
        if self._send is None or self._is_child():
            return self._leave_for_parent(sightings)
        sightings += self._of_children()
        self._earlier.update(
            (each, None) for each in sightings if each.how not in ("wrote", "appended", "named")
        )
        if sightings:
            self._send(Saw(tuple(sightings)))

    def _leave_for_parent(self, sightings: list[Sighting]) -> None:
        if sightings:
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(self.observed.scratch), 0o700, exist_ok=True)
                with open(self.observed.scratch + SEEN, "ab", buffering=0) as file:
                    file.write("".join(json.dumps(each) + "\n" for each in sightings).encode())

    def _of_children(self) -> list[Sighting]:
        stamp = stamp_of(self.observed.scratch + SEEN)
        if stamp is None or stamp.size <= self._passed_on:
            return []
        with open(self.observed.scratch + SEEN, "rb") as file:
            start = file.seek(self._passed_on)
            whole_lines = file.read().rpartition(b"\n")[0].splitlines()
        self._passed_on = start + sum(len(line) + 1 for line in whole_lines)
        found = []
        for line in whole_lines:
            with contextlib.suppress(ValueError):  # its writer was killed
                how, name, seen, suffix = json.loads(line)
                found.append(Sighting(how, name, seen and Stamp(*seen), suffix))
        # So that the next epoch's forks do not say it all again.
        self._noted.update((each.how, os.path.join(self.observed.start, each.name)) for each in found)
        return found


def _in_spawned_child(observed: ObservedTrial) -> Observer:
    return active or Observer(observed, None)


def _caches() -> list[str]:
    names = [name for name in os.environ if name.endswith(_CACHE_VARIABLES)]
    return [os.path.join(folder, "") for name in names if os.path.isabs(folder := os.environ[name])]


def _is_bookkeeping() -> bool:
    """Look at the callers, as far as the nearest one that is the user's."""
    frame: FrameType | None = sys._getframe()
    while frame and not _is_users(frame):
        if f"{frame.f_globals.get('__name__')}.".startswith(_BOOKKEEPERS):
            return True
        frame = frame.f_back
    return False


def _is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not file.startswith((PACKAGE_FOLDER, "<frozen")) and not origins.is_installed_path(file)
