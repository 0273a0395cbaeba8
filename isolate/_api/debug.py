"""`debug`: one trial again, in the caller's own process."""

from __future__ import annotations

import contextlib
import copy
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import psutil

from isolate import _context
from isolate._backend import Settings, imported, installed_plugins, known_backends, known_libraries
from isolate._errors import IsolateError, TrialError, warn
from isolate._external import External
from isolate._gpu.visibility import devices
from isolate._results.replay import Replay, facts_of
from isolate._results.results import Trial
from isolate._state.text import code
from isolate._state.text.calls import called_from
from isolate._store import names
from isolate._store.logs import LOG
from isolate._text import brief
from isolate._workers.child.frameworks import (
    Frameworks,
    Seeds,
    keeping_random,
    seeds_of_trial,
    unpredictable_seed,
)
from isolate._workers.child.imports import ImportHook

from .grid import CallBinder

_T = TypeVar("_T")
_SET_UP = {
    "initializer": "debug() does not run the sweep's initializer. If the function needs it, call it first.",
    "env": "debug() does not apply the sweep's env=. If the function needs those variables, set them first.",
}


def debug(
    fn: Callable[..., _T],
    trial: Trial[Any] | TrialError | Future[Any],
    *,
    fixed: Mapping[str, Any] | None = None,
    study: Any = None,
) -> _T:
    """Run a trial again in this process, so that `breakpoint()`, `pdb` and `%debug` work.

    It has the same parameters, `current()` and random streams as in its last attempt, but no memory cap and
    no timeout. Pass the sweep's `fixed` again, and its `study` if an objective uses `trial.study`. A Pool's
    future that failed stands for its trial. Returns the function's value, or raises what it raises.
    """
    __tracebackhide__ = True
    if isinstance(trial, Future):
        trial = getattr(trial, "trial_error", trial)
    if not isinstance(trial, (Trial, TrialError)):
        raise TypeError(
            "debug() needs a Trial or a TrialError, such as isolate.last_results().trials[3] after map or "
            f"optimize, or a Pool's future that failed; got {brief(trial)}"
        )
    fixed = dict(fixed or {})
    binder = CallBinder(fn, fixed, None)
    stored, gpus, directory = facts_of(trial)
    replay = Replay(*stored) if stored else _guessed(trial, binder)
    _check(fn, replay, fixed)
    _check_hashing(fn, replay)
    _check_folder(directory)
    index = trial.index if replay.number is None else replay.number
    args, kwargs = _call(replay, _copied(trial.params), index, study)
    gpus = gpus if gpus and devices() else ()  # on a machine with none, `device()` must say so
    context = _context.Context(
        index, replay.attempt, gpus, replay.memory_limit, replay.seed, replay.rank, replay.world_size
    )
    seeds = seeds_of_trial(replay.seed, replay.random, index, replay.rank, replay.failures)
    seeded = _seeded(seeds) if stored else contextlib.nullcontext()
    directory = directory or os.path.join(names.new_root(), names.folder_name(trial.params, str(index)))
    with _as_current(context.within(str(directory))), seeded:
        return fn(*args, **{**fixed, **kwargs})


def _guessed(trial: Trial[Any] | TrialError, binder: CallBinder) -> Replay:
    warn(
        f"Trial {trial.index} has no record of its seeds, because it never ran or was stored by an earlier "
        "version of isolate. It runs with this process's random streams."
    )
    return Replay("keywords" if binder.takes_keywords(trial.params) else "argument", None, {}, (), ())


def _check(fn: Any, replay: Replay, fixed: Mapping[str, Any]) -> None:
    if missing := [name for name in replay.fixed if name not in fixed]:
        listed = ", ".join(f"{name!r}: ..." for name in missing)
        raise TypeError(
            f"a trial does not keep its sweep's fixed values, so debug() needs fixed={{{listed}}}"
        )
    if isinstance(fn, External):
        warn(
            "A command runs in a process of its own under debug() too, so no debugger reaches it, and its "
            "{seed} is the trial's only if the sweep had seed=."
        )
    for option in replay.set_up:
        warn(_SET_UP[option])
    if replay.world_size > 1:
        warn(
            f"debug() runs rank {replay.rank} of {replay.world_size} alone, so it can join no process group."
        )


def _check_hashing(fn: Any, replay: Replay) -> None:
    """The order of a set of strings is settled when Python starts."""
    if replay.hash_seed in (None, psutil.Process().environ().get("PYTHONHASHSEED")):
        return
    for each in called_from([fn]):
        if code.global_names(each.__code__) & {"set", "frozenset", "hash"} or code.has(
            each.__code__, "BUILD_SET"
        ):
            warn(
                f"{each.__name__}() uses a set or hash(), and strings hash differently here than in the trial. If "
                f"their order matters, start Python with PYTHONHASHSEED={replay.hash_seed}, or use sorted()."
            )
            return


def _check_folder(directory: Path | None) -> None:
    found = set(os.listdir(directory)) if directory and os.path.isdir(directory) else set()
    if left := sorted(found - {_context.PARAMETERS, LOG}):
        warn(
            f"The trial left {brief(left)} in {directory}. The function finds that there, so it may go on "
            "from a checkpoint where the trial began afresh. Move it away to start from nothing."
        )


def _copied(params: Any) -> Any:
    """A trial changes only its own copy, so a second `debug` must find the parameters as they were."""
    unique = [
        value for value in vars(sys.modules["__main__"]).values() if type(value) in (object, ModuleType)
    ]
    try:
        return copy.deepcopy(params, {id(value): value for value in unique})
    except (TypeError, copy.Error, RuntimeError):  # more can be sent than copied
        return copy.copy(params)


def _call(replay: Replay, params: Any, number: int, study: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    for plugin in installed_plugins("isolate.replays"):  # a feature's own way to call a function
        if plugin.name == replay.call:
            return (plugin.load()(params, number, study),), {}
    if replay.call == "keywords":  # a Pool numbers the positional arguments among them
        args = tuple(value for name, value in params.items() if name.startswith("#"))
        return args, {name: value for name, value in params.items() if not name.startswith("#")}
    return (params,) if replay.call == "argument" else tuple(params), {}


@contextlib.contextmanager
def _seeded(seeds: Seeds) -> Iterator[None]:
    """Seed the global generators as a worker does, also those of a library that the function imports."""
    backends = list({row.name: row for row in (*known_libraries(), *known_backends().values())}.values())
    with keeping_random(lambda: imported(backends), unpredictable_seed):
        imports = ImportHook()
        try:
            Frameworks(backends, [], Settings(), seeds).install(imports)
            yield
        finally:
            sys.meta_path.remove(imports)


@contextlib.contextmanager
def _as_current(context: _context.Context) -> Iterator[None]:
    earlier, _context.worker = _context.worker, _InCaller(context)
    try:
        yield
    finally:
        _context.worker = earlier


class _InCaller:
    """Stands in for a worker. What the function reports goes nowhere."""

    def __init__(self, context: _context.Context) -> None:
        self.context = context

    def report(self, metrics: dict[str, Any]) -> None:
        pass

    def send(self, message: object) -> None:
        pass

    def ask(self, question: Any) -> Any:
        raise IsolateError("this stands in for an Optuna trial or study, and works only inside its trial")
