"""Every private name of Optuna's that isolate uses. `check` and tests/integrations/test_optuna_contract.py pin them."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
import warnings
from collections.abc import Iterator
from importlib import import_module
from types import FunctionType, MethodType
from typing import Any

import optuna
from optuna.trial import TrialState

from isolate._errors import IsolateError
from isolate._state.text.code import global_names
from isolate._store.inputs.anatomy import cells, is_own

TESTED = "4.0 to 5.1"
STUDY_NAMES = (
    "_storage",
    "_study_id",
    "_stop_flag",
    "_thread_local.in_optimize_loop",
    "_thread_local.cached_all_trials",
)
GRID_NAMES = ("_get_unvisited_grid_ids", "_same_search_space")
MODULE_NAMES = (
    ("optuna.storages._heartbeat", "get_heartbeat_thread"),
    ("optuna.storages._heartbeat", "is_heartbeat_enabled"),
    ("optuna.progress_bar", "_ProgressBar"),
)
# System attributes that describe one run of the objective, not the point that it ran on.
_GIVEN_BACK = "isolate:grid_id"
_OF_ONE_RUN = ("completed_rung_", "constraints", "artifacts:", "isolate:")


def check(study: Any) -> None:
    """Refuse a version of Optuna that lacks something we need, before any trial is made."""
    wanted = [(study, name) for name in STUDY_NAMES]
    wanted.append((optuna.trial.create_trial(state=TrialState.WAITING), "_trial_id"))
    if isinstance(study.sampler, optuna.samplers.GridSampler):
        wanted += [(study.sampler, name) for name in GRID_NAMES]
    absent = [f"{type(owner).__name__}.{name}" for owner, name in wanted if not _has(owner, name)]
    for module, name in MODULE_NAMES:
        try:
            getattr(import_module(module), name)
        except (ImportError, AttributeError):
            absent.append(f"{module}.{name}")
    if absent:
        raise IsolateError(
            f"isolate cannot drive Optuna {optuna.__version__}, which has no {', '.join(absent)}. "
            f"It was tested with Optuna {TESTED}: install one of those, or upgrade device-isolate."
        )


def _has(owner: Any, path: str) -> bool:
    name, _, rest = path.partition(".")
    return hasattr(owner, name) and (not rest or _has(getattr(owner, name), rest))


@contextlib.contextmanager
def optimizing(study: Any) -> Iterator[None]:
    """Let `study.stop()` work on this thread, as it does inside `study.optimize`."""
    if study._thread_local.in_optimize_loop:
        raise RuntimeError("Nested invocation of `Study.optimize` method isn't allowed.")
    study._stop_flag = False
    study._thread_local.in_optimize_loop = True
    try:
        yield
    finally:
        study._thread_local.in_optimize_loop = False
        study._storage.remove_session()


def is_stopped(study: Any) -> bool:
    return bool(study._stop_flag)


def carry_on(study: Any) -> None:
    study._stop_flag = False


def ask(study: Any, key: str, mark: dict[str, Any]) -> Any:
    """Do as `study.ask`, but the trial has `mark` from the moment it is RUNNING, whenever we are killed."""
    if type(study).ask is not optuna.Study.ask:
        return study.ask()
    storage = study._storage
    study._thread_local.cached_all_trials = None
    for waiting in storage.get_all_trials(study._study_id, deepcopy=False, states=(TrialState.WAITING,)):
        with contextlib.suppress(RuntimeError):  # another process has taken it, and finished it
            set_system_attr(study, waiting, key, ours := {**mark, "trial": waiting.number})
            if storage.set_trial_state_values(waiting._trial_id, TrialState.RUNNING):
                break
            if stored(study, waiting).system_attrs.get(key) == ours:
                set_system_attr(study, waiting, key, None)
    else:
        return _begin(study, optuna.trial.create_trial(state=TrialState.RUNNING, system_attrs={key: mark}))
    return _as_trial(study, waiting._trial_id)


def _begin(study: Any, template: Any) -> Any:
    return _as_trial(study, study._storage.create_new_trial(study._study_id, template))


def _as_trial(study: Any, trial_id: int) -> Any:
    try:
        return optuna.Trial(study, trial_id)
    except BaseException:  # the sampler's
        with contextlib.suppress(Exception):
            study._storage.set_trial_state_values(trial_id, TrialState.FAIL)
        raise


def progress_bar(shown: bool, n_trials: int | None, timeout: float | None) -> Any:
    """Return Optuna's own bar, which has `update(seconds, study)` and `close()`."""
    return import_module("optuna.progress_bar")._ProgressBar(shown, n_trials, timeout)


def stored(study: Any, trial: Any) -> Any:
    """Return the trial as the storage has it now. It may be the storage's own object: do not change it."""
    return study._storage.get_trial(trial._trial_id)


def set_system_attr(study: Any, trial: Any, key: str, value: Any) -> None:
    study._storage.set_trial_system_attr(trial._trial_id, key, value)


def set_user_attr(study: Any, trial: Any, key: str, value: Any) -> None:
    study._storage.set_trial_user_attr(trial._trial_id, key, value)


def _heartbeats() -> Any:
    return import_module("optuna.storages._heartbeat")


def heartbeat(study: Any, trial: Any) -> Any:
    """Return a context manager inside which the trial's heartbeat is recorded, if the storage has one."""
    return _heartbeats().get_heartbeat_thread(trial._trial_id, study._storage)


def fail_stale_trials(study: Any) -> None:
    if _heartbeats().is_heartbeat_enabled(study._storage):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            optuna.storages.fail_stale_trials(study)


def fail_as_stale(study: Any, trial: Any) -> bool:
    """Fail a trial as a missed heartbeat would: without telling the sampler."""
    return bool(study._storage.set_trial_state_values(trial._trial_id, TrialState.FAIL))


def offer_for_retry(study: Any, trial: Any, before: Any) -> None:
    """Call the storage's retry callback, if it has one, with the failed trial.

    The callback copies attributes to the retry, so they are those from `before` our notes on the failure.
    """
    names = ("get_heartbeat_stale_trial_callback", "get_failed_trial_callback")  # the first since 4.9
    getter = next((getattr(study._storage, name) for name in names if hasattr(study._storage, name)), None)
    if getter and (callback := getter()):
        failed = copy.deepcopy(stored(study, trial))
        failed.user_attrs = before.user_attrs
        failed.system_attrs = {k: v for k, v in before.system_attrs.items() if not k.startswith("isolate:")}
        callback(study, failed)


def retry_is_waiting(study: Any) -> bool:
    waiting = study.get_trials(deepcopy=False, states=(TrialState.WAITING,))
    return any("failed_trial" in trial.system_attrs for trial in waiting)


def has_results(study: Any, trial: Any) -> bool:
    """Tell whether the trial has recorded something that Optuna lets nobody replace."""
    frozen = stored(study, trial)
    return bool(frozen.intermediate_values) or any(k.startswith("constraints") for k in frozen.system_attrs)


def successor(study: Any, trial: Any, user_attrs: dict[str, Any], **marks: Any) -> Any:
    """Start a new trial on the same point, marked as Optuna marks its own retries."""
    old = stored(study, trial)
    attrs = {key: value for key, value in old.system_attrs.items() if not key.startswith(_OF_ONE_RUN)}
    attrs.setdefault("failed_trial", old.number)
    attrs["retry_history"] = [*attrs.get("retry_history", ()), old.number]
    template = optuna.trial.create_trial(
        state=TrialState.RUNNING, user_attrs=dict(user_attrs), system_attrs=attrs | marks
    )
    # Set afterwards: create_trial refuses an enqueued or grid value outside its range, which a trial may have.
    template.params, template.distributions = dict(old.params), dict(old.distributions)
    return _begin(study, template)


def first_of_its_retries(study: Any, trial: Any) -> Any:
    """Return the stored trial that this one runs again, or else itself."""
    frozen = stored(study, trial)
    attrs = frozen.system_attrs
    if "failed_trial" not in attrs and "grid_id" not in attrs:
        return frozen
    for earlier in study.get_trials(deepcopy=False, states=(TrialState.FAIL,)):
        theirs = earlier.system_attrs
        retried = (
            earlier.number == attrs.get("failed_trial") and earlier.params.items() <= frozen.params.items()
        )
        point = attrs.get(_GIVEN_BACK, attrs.get("grid_id"))
        given_back = (
            _GIVEN_BACK in theirs
            and theirs[_GIVEN_BACK] == point
            and theirs["search_space"] == attrs.get("search_space")
        )
        if earlier.number < frozen.number and (retried or given_back):
            return first_of_its_retries(study, earlier)
    return frozen


def give_back_grid_point(study: Any, trial: Any) -> None:
    """Leave the trial's point for a later call. A GridSampler counts even a failed trial's as visited."""
    if (point := stored(study, trial).system_attrs.get("grid_id", -1)) != -1:
        set_system_attr(study, trial, _GIVEN_BACK, point)
        set_system_attr(study, trial, "grid_id", -1)


def grid_is_taken(study: Any) -> bool:
    """Tell whether asking now would repeat a point of a GridSampler, finished or still running."""
    sampler = study.sampler
    if not isinstance(sampler, optuna.samplers.GridSampler):
        return False
    unfinished = study.get_trials(deepcopy=False, states=(TrialState.WAITING, TrialState.RUNNING))
    if any(trial.state == TrialState.WAITING for trial in unfinished):
        return False
    running = {
        attrs["grid_id"]
        for attrs in (trial.system_attrs for trial in unfinished)
        if "grid_id" in attrs and sampler._same_search_space(attrs["search_space"])
    }
    return set(sampler._get_unvisited_grid_ids(study)) <= running


@contextlib.contextmanager
def trackers_sendable(study: Any, objective: Any) -> Iterator[None]:
    """Let `@MLflowCallback.track_in_mlflow()` travel. Its lock only keeps threads apart, so each gets a new one."""
    with contextlib.ExitStack() as undo:
        for tracker in _trackers(objective):
            tracker._initialize_experiment(study)  # or the first trials would race to create it
            state = {name: value for name, value in vars(tracker).items() if name != "_lock"}
            reduced = _with_new_lock, (type(tracker), state)
            tracker.__reduce_ex__ = lambda protocol, reduced=reduced: reduced
            undo.callback(delattr, tracker, "__reduce_ex__")
        yield


def _trackers(objective: Any) -> list[Any]:
    """Find them in the closures of the objective, and of the functions that it wraps or calls."""
    seen: dict[int, Any] = {}
    stack = [objective]
    while stack:
        if id(item := stack.pop()) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, functools.partial):
            stack.append(item.func)
        elif isinstance(item, MethodType):
            stack.append(item.__func__)
        elif isinstance(item, FunctionType):
            stack += cells(item)
            if is_own(item.__globals__.get("__name__")):
                stack += [item.__globals__.get(name) for name in global_names(item.__code__)]
        elif callable(item) and is_own(type(item).__module__):
            stack.append(type(item).__call__)
    return [item for item in seen.values() if hasattr(type(item), "_initialize_experiment")]


def _with_new_lock(kind: Any, state: dict[str, Any]) -> Any:
    tracker = kind.__new__(kind)
    vars(tracker).update(state, _lock=threading.Lock())
    return tracker
