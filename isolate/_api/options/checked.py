"""A sweep's checked options, and what each of its trials asks for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from isolate._backend import Backend
from isolate._goal import VALUE, Goal
from isolate._system import conventions
from isolate._text import suggestion

from .table import OPTIONS, SizeOptions

_SIZES = tuple(SizeOptions.__annotations__)
# The command line and the Hydra launcher set their own.
_spelling = ContextVar("spelling", default='{name}="{value}"')


class Request(NamedTuple):
    """The room that one trial asks for."""

    memory: int | float | None = None  # bytes, or a share of the card
    gpus_per_trial: int = 1
    ranks: int = 0  # one process, in no process group

    @property
    def processes(self) -> int:
        return self.ranks or 1

    @property
    def width(self) -> int:
        """GPUs that the trial takes."""
        return self.processes * self.gpus_per_trial


class Options:
    """Has each option of the table as an attribute. One that was given as a function keeps its default."""

    # As they are once checked. The table has what users may pass.
    memory: int | float | None  # bytes, or a share of the card
    gpus_per_trial: int
    ranks: int
    trial_timeout: float | None
    devices: str | tuple[int | str, ...]
    per_device: int | Literal["auto"] | None
    mps: bool
    context_overhead: int | None
    n_jobs: int | None
    cluster: str | None
    backend: str | Backend | None
    reuse: bool
    preload: bool
    initializer: Callable[..., Any] | None
    initargs: tuple[Any, ...]
    env: dict[str, str | None]
    threads: int | None
    seed: int | None
    fixed: dict[str, Any]
    may_differ: tuple[str, ...]
    stall_timeout: float | None
    exit_timeout: float
    stop_timeout: float | None
    retries: int
    directory: str | None
    on_change: Literal["rerun", "keep"]
    progress: bool | Literal["auto"]
    output: Literal["stream", "quiet"]
    log_dir: str | None
    minimize: str | None
    maximize: str | None
    prune: Any  # True, an Optuna pruner, or None
    unpack: bool | None
    on_error: Literal["raise", "stop", "keep"]
    resume: str | None

    def __init__(self, **checked: Any) -> None:
        self.is_ranked_by_value = False  # whatever metric its pruner goes by, as a study is
        self.by_point = {name: checked.pop(name) for name in _SIZES if callable(checked.get(name))}
        defaults = {name: option.default for name, option in OPTIONS.items()}
        vars(self).update(defaults | {"fixed": {}, "env": {}} | checked)
        self.request = Request(self.memory, self.gpus_per_trial, self.ranks)

    @property
    def shuns_others(self) -> bool:
        """Whether it takes only GPUs on which nobody else computes."""
        return self.devices == "free" or self.mps

    @property
    def goal(self) -> Goal | None:
        if self.minimize:
            return Goal(self.minimize, "min")
        return Goal(self.maximize, "max") if self.maximize else None

    @property
    def ranking(self) -> Goal | None:
        """What makes a trial the best."""
        goal = self.goal
        return goal._replace(name=VALUE) if goal and self.is_ranked_by_value else goal

    def with_sizes(self, caller: str, given: Mapping[str, Any]) -> Options:
        """Return these options with other sizes. None leaves one as it is."""
        sizes = {name: value for name, value in given.items() if value is not None or name not in _SIZES}
        others = [name for name in OPTIONS if name not in _SIZES]
        values = {name: getattr(self, name) for name in OPTIONS} | self.by_point
        options = Options(**values | _check(caller, sizes, without=others))
        _check_request(options.request, options)
        return options

    def sizes_of(self, point: Any) -> tuple[Request, float | None]:
        """Return the point's request and its `trial_timeout`. This calls the user's functions."""
        if not self.by_point:
            return self.request, self.trial_timeout
        # Each gets a copy, since `point.pop(...)` would otherwise change the trial.
        answers = {
            name: function(dict(point) if type(point) is dict else point)
            for name, function in self.by_point.items()
        }
        sizes = {name: OPTIONS[name].check(name, size) for name, size in answers.items() if size is not None}
        timeout = sizes.pop("trial_timeout", self.trial_timeout)
        request = self.request._replace(**sizes)
        _check_request(request, self)
        return request, timeout


def as_typed(name: str, value: str) -> str:
    """Spell a setting for a message, as the user of this sweep would give it."""
    return _spelling.get().format(name=name, flag=name.replace("_", "-"), value=value)


@contextlib.contextmanager
def spelt(pattern: str) -> Iterator[None]:
    token = _spelling.set(pattern)
    try:
        yield
    finally:
        _spelling.reset(token)


def parse(caller: str, given: Mapping[str, Any], without: Collection[str] = ()) -> Options:
    """Check the options passed to `caller`, which has no use for those in `without`."""
    o = Options(**_check(caller, given, without))
    _check_request(o.request, o)
    if o.memory is not None and o.per_device == "auto":
        raise ValueError("per_device='auto' chooses the caps itself; memory= alone packs as many as fit")
    if o.initargs and o.initializer is None:
        raise ValueError("initargs= was given without initializer=")
    if o.minimize and o.maximize:
        raise ValueError("a sweep has one goal: give minimize or maximize, not both")
    if o.prune and not o.goal:
        raise ValueError(
            f"pruning needs a goal to judge trials by, such as {as_typed('minimize', 'val_loss')}"
        )
    if o.cluster and isinstance(o.devices, tuple):
        raise ValueError("a cluster hands out the GPUs itself: devices must be 'auto', 'free' or 'cpu'")
    return o


def _check(caller: str, given: Mapping[str, Any], without: Collection[str]) -> dict[str, Any]:
    names, values = [name for name in OPTIONS if name not in without], {}
    for name, value in given.items():
        if name in without:
            raise TypeError(f"{caller}() has no option {name!r}: it does not apply here")
        if name not in names:
            hint = " Did you mean 'trial_timeout'?" if name == "timeout" else suggestion(name, names)
            raise TypeError(f"{caller}() has no option {name!r}.{hint}")
        if name in _SIZES and callable(value):
            values[name] = value
        elif value is not None or (OPTIONS[name].default is not None and name not in _SIZES):
            values[name] = OPTIONS[name].check(name, value)
    return values


def _check_request(request: Request, options: Options) -> None:
    for name, is_used in (("ranks", request.ranks), ("cluster", options.cluster)):
        if is_used and name in conventions.UNSUPPORTED:
            raise ValueError(f"{name}= cannot work here: {conventions.UNSUPPORTED[name]}")
    if request.memory is not None and options.backend is None:
        raise ValueError("memory= needs a backend to enforce the cap; leave out backend=None")
    if request.ranks > 1 and request.gpus_per_trial > 1:
        raise ValueError("each rank has one GPU: give ranks= or gpus_per_trial=, not both")
    if request.ranks > 1 and options.reuse:
        raise ValueError("ranks= needs new processes for each trial's process group; leave out reuse=True")
