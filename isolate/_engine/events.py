"""What the supervisor is given, and what it publishes."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from isolate._api.options import Request
from isolate._errors import TrialError
from isolate._results.results import AttemptRecord
from isolate._workers.protocol import GpuReading
from isolate._workers.wire.changes import Change, Target
from isolate._workers.wire.messages import State, StaticImports, Topic
from isolate._workers.wire.pieces import Parcel
from isolate._workers.wire.sightings import Sighting

LOOK_AHEAD = 64  # waiting trials of different sizes among which the scheduler can choose


class Past(NamedTuple):
    """What earlier calls in the same folder saw of a trial."""

    history: tuple[AttemptRecord, ...] = ()
    reports: bytes = b""  # packed


class Task(NamedTuple):
    trial: int
    call: Parcel
    seed: int | None
    imports: StaticImports
    state: State | None  # if not the job's
    request: Request
    timeout: float | None
    directory: str | None = None  # the trial's folder, which need not exist yet
    replay: Any = None
    past: Past = Past()
    parameters: str | None = None  # for its params.json
    watched: tuple[Target, ...] = ()


class Failure(NamedTuple):
    kind: type[TrialError]
    cause: str  # completes "Trial 3 ..."
    advice: str = ""
    traceback: str = ""
    stacks: tuple[str, ...] = ()  # by rank
    output: str = ""
    exception: bytes | None = None
    code: int | None = None
    at_start: bool = False
    raised_by_function: bool = False
    rank: int = 0


class Outcome(NamedTuple):
    """A trial has ended for good. Its values are still pickled, one for each rank."""

    trial: int
    values: list[bytes]
    failure: Failure | None
    history: tuple[AttemptRecord, ...] = ()
    peak: int | None = None
    metrics: dict[str, Any] | None = None
    where: str = ""
    replay: Any = None
    reports: bytes = b""  # packed
    directory: str | None = None  # it may not exist
    pruned: bool = False
    outdated: bool = False
    changes: tuple[Change, ...] = ()  # that it made to what it was given


class Retrying(NamedTuple):
    trial: int
    failure: Failure
    so_far: Outcome  # what stands if it does not run again


class Printed(NamedTuple):
    trial: int
    rank: int
    stream: int
    data: bytes


class Shown(NamedTuple):
    """See `messages.Shown`."""

    trial: int
    rank: int
    bundle: dict[str, Any]


class Reported(NamedTuple):
    """One `report` call of a trial's rank 0."""

    trial: int
    attempt: int
    time: float  # time.time()
    metrics: dict[str, Any]


class Observed(NamedTuple):
    """What a process of the trial has opened."""

    trial: int
    sightings: tuple[Sighting, ...]


class Started(NamedTuple):
    """An attempt has been given its slot. If it is our own restart, the same attempt comes again."""

    trial: int
    attempt: int
    time: float
    node: str
    gpus: tuple[str, ...]
    where: str  # such as "GPU 0,1"
    indices: tuple[int, ...]


class Progress(NamedTuple):
    """Comes a few times a second, with the latest metrics and the kept reports of trials that have reported since."""

    trials: dict[int, tuple[dict[str, Any], dict[int, str]]]
    running: frozenset[int]


class Asked(NamedTuple):
    """A trial waits for `Supervisor.answer`."""

    trial: int
    attempt: int
    slot: int
    rank: int
    data: bytes
    topic: Topic = "study"


class Hung(NamedTuple):
    trial: int
    where: str
    why: str
    stacks: tuple[str, ...]  # by rank


class Vacancy(NamedTuple):
    """There is room for one more trial, given that `submitted` have been."""

    submitted: int
    taken: frozenset[Request] = frozenset()  # but not for these requests


class Aborted(NamedTuple):
    """No more trials can run. Those that were waiting are reported as cancelled."""

    reason: str
    trial: int | None = None  # the one whose error explains it


class Closed(NamedTuple):
    """The last event. Nothing is running any more."""

    bug: BaseException | None = None


class Running(NamedTuple):
    trial: int
    node: str
    gpus: tuple[str, ...]
    since: float  # time.time()
    metrics: dict[str, Any]
    starting: bool = False  # its process is being forked, is loading, or is in the initializer


class Status(NamedTuple):
    running: tuple[Running, ...] = ()
    gpus: tuple[tuple[str, GpuReading], ...] = ()  # each with its node
    capacity: int = 1
    waiting: bool = False  # for memory that someone else has


Recordable = Started | Printed | Observed | Progress | Retrying | Outcome


class Recorder(Protocol):
    """Hears events on the supervisor's thread, before anyone else. It must not wait, for a disk least of all."""

    def record(self, event: Recordable) -> None: ...

    def close(self) -> None: ...
