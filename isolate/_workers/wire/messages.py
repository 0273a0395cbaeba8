"""What the caller and a worker say to each other. Users' objects travel only as bytes or parcels."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from isolate._backend import Fault

from .blob import Descriptor
from .changes import Change, Target
from .pieces import Parcel, Pieces

if TYPE_CHECKING:
    from .frames import End

SCRIPT_VARIABLE = "ISOLATE_SCRIPT"  # the file that started the sweep; it must not be run again


class Script(NamedTuple):
    """The caller's surroundings, which a trial takes over."""

    argv: list[str]
    path: list[str]
    folder: str | None
    main: dict[str, Any]  # __file__ and its like


class Sources(NamedTuple):
    paths: tuple[str, ...]
    texts: Pieces
    modules: dict[str, str]  # the paths of those that the caller has imported
    homes: tuple[str, ...]  # folders of packages that an editable install finds without sys.path


Path = tuple[Any, ...]  # a module's name, then the steps from there to a value


class State(NamedTuple):
    """What the caller has changed since it started, which a new process would not have."""

    modules: dict[str, bytes]  # pickled entries of the user's own modules
    others: bytes  # those assigned on other modules, looked up by name, and captured by backends
    pieces: Pieces  # the pickles and buffers that all those entries refer to
    whole: frozenset[str]  # the user's modules that the function uses
    assigned_names: frozenset[Any]  # what the program assigns in those: globals' paths, attributes and keys
    imports: tuple[str, ...]  # made only for their effect
    texts: tuple[str, ...]  # the script, or the notebook's cells
    surroundings: bytes  # logging, warning filters and the recursion limit
    random: dict[str, int]  # stands for each global generator's state, by backend name
    variables: dict[str, str | None]  # changed since the sweep began
    pid: int  # the caller's


class Pruning(NamedTuple):
    goal: str  # the metric whose reports the caller judges
    grace: float  # seconds that a pruned trial has to end by itself


class Job(NamedTuple):
    """What all trials of a sweep share."""

    script: Script
    sources: Sources
    backends: Parcel  # every backend, and those that configure their framework
    frameworks: tuple[str, ...]  # the backends' modules
    import_variables: dict[str, str | None]  # those that the backends' modules read, with defaults
    state: State
    code: Parcel  # the function, the fixed keywords, the initializer and its arguments
    environment: dict[str, str]  # the caller's, whole
    env: Mapping[str, str | None]  # the `env` option
    threads: int | None  # the `threads` option
    preload: bool
    reuse: bool
    is_recorded: bool = False  # the sweep has a store, so it needs to know what trials read
    may_differ: tuple[str, ...] = ()
    pruning: Pruning | None = None
    stop_timeout: float | None = None
    mps: bool = False


class WorkerStart(NamedTuple):
    """A worker that has loaded nothing of the caller's yet. This never leaves its process."""

    setup: Setup
    channel: End
    stacks_fd: int
    preloaded: dict[str, set[str]]
    unseeded: Iterable[random.Random]


class Host(Protocol):
    """In a worker: whoever runs other programs for its trials, and so knows more of how those ended."""

    def complete(self, returned: Returned) -> Returned: ...
    def explain(self, error: BaseException, raised: Raised) -> Raised: ...


class Guests(Protocol):
    """The other programs that a function runs."""

    @property
    def modules(self) -> tuple[str, ...]:
        """What to preload for them."""

    def move_in(self, start: WorkerStart) -> tuple[Host, Setup]:
        """Also returns the set-up that is left for the worker itself."""


class StaticImports(NamedTuple):
    """What is known of a function's imports before it runs."""

    key: str
    modules: tuple[str, ...]  # "package.module", or "package:member" for a possible submodule
    commands: Guests | None = None


class OpenContext(NamedTuple):
    """Comes before `Setup`, to a worker that has no trial yet."""

    pinned: dict[str, str | None]


class Setup(NamedTuple):
    job: Job
    variables: dict[str, str | None]
    pinned: dict[str, str | None]
    settings: dict[str, Any]  # the fields of Settings
    rendezvous: Descriptor | None
    imports: StaticImports
    measure: bool  # the context overhead is still to be measured
    linger: bool  # the worker waits for another message after its trial
    scratch: str = ""  # see `ObservedTrial`
    is_mps_client: bool = False  # it must be, if it uses a GPU


class Run(NamedTuple):
    number: int
    attempt: int
    seed: int | None
    call: Parcel  # the function if it is not the job's, positional arguments, and keywords
    state: State | None  # if not the job's
    failures: int  # earlier attempts that used up one of `retries`
    directory: str | None = None  # the trial's folder, which need not exist yet
    parameters: str | None = None  # for its params.json, if the sweep has a folder
    watched: tuple[Target, ...] = ()


class Answer(NamedTuple):
    data: Parcel


class Leave(NamedTuple):
    pass


class Stopping(NamedTuple):
    """A SIGTERM has come. A worker says so of its own, and the supervisor tells a node of the caller's.

    A node passes on only those that it did not send itself.
    """


class Ready(NamedTuple):
    pass


class Loading(NamedTuple):
    """Loading the trial's own values has begun to import a package. `Ready` comes again after that."""


class Report(NamedTuple):
    metrics: dict[str, Any]


class Shown(NamedTuple):
    """Something that the trial displayed, as plain data. `bundle["size"]` is its length."""

    bundle: dict[str, Any]


# A call on an Optuna trial; a variable of a reference import; whether a report of the goal ends the trial
Topic = Literal["study", "reference", "goal"]


class Question(NamedTuple):
    data: bytes
    topic: Topic = "study"


class Warn(NamedTuple):
    text: str


class Imported(NamedTuple):
    """Installed modules that a trial imported, and whether the user's own code asked for each."""

    modules: tuple[tuple[str, bool], ...]


class Stale(NamedTuple):
    """The trial changed a variable and then imported a package that had been preloaded without it."""

    package: str | None  # None: it was the context that had been opened too early


class Paused(NamedTuple):
    """The trial waits for another, or has stopped waiting. That time is not its own."""

    is_waiting: bool
    notice: str = ""


class StartAgain(NamedTuple):
    """The trial has picked the name of another trial's file, and may pick a new one."""


class Raised(NamedTuple):
    stage: str  # "starting", "loading", "running" or "returning"
    summary: str
    traceback: str
    exception: bytes | None
    fault: Fault | None
    at: float  # the node's monotonic clock: the earliest rank to fail is the cause
    code: int | None = None  # how a command exited; below 0, by a signal


class Returned(NamedTuple):
    value: bytes | None
    error: Raised | None
    peak: int | None
    overhead: int | None
    pruned: bool = False
    suits_early_context: bool = False
    was_refused_memory: bool = False  # even if it caught the error
    changes: tuple[Change, ...] = ()  # to the values that it was to watch
    is_last: bool = False  # the process exits now, even with `reuse`


class Pruned(BaseException):
    """Raised in any rank, it ends the whole trial as pruned, with its argument or None as the value."""
