"""The jobs of a Hydra multirun as trials. `hydra_plugins.isolate_launcher` is what Hydra finds."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, run_job, setup_globals
from hydra.experimental.callback import Callback
from omegaconf import OmegaConf, open_dict, read_write

from isolate._api.options import OPTIONS, checks, parse, spelt
from isolate._api.sweep.roles import HYDRA
from isolate._api.sweep.sweep import Extras, Sweep
from isolate._errors import TrialCancelled
from isolate._goal import Goal
from isolate._results.live.interrupt import PlainInterrupt
from isolate._results.results import Trial

_log = logging.getLogger(__name__)
_VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)")


class _Job(NamedTuple):
    trial: int
    point: dict[str, str]
    config: Any
    extras: Extras


class Multirun(Callback):  # type: ignore[misc]
    """One sweep for all of a sweeper's batches. A launcher is not told of the last, but a callback is."""

    def __init__(
        self, context: Any, task: Callable[[Any], Any], config: Any, settings: Mapping[str, Any]
    ) -> None:
        setup_globals()
        configure_log(config.hydra.hydra_logging, config.hydra.verbose)
        os.makedirs(str(config.hydra.sweep.dir), exist_ok=True)
        self._context, self._config = context, config
        self._launched = 0
        self._owner = contextlib.ExitStack()
        weakref.finalize(self, self._owner.close)  # a sweeper that raises calls no callback
        runner = _Runner(task, context, Singleton.get_state())
        with spelt("hydra.launcher.{name}={value}"):
            options = parse("hydra.launcher", _options(settings))
            self._sweep = Sweep(self._owner, options, runner, entry=task, role=HYDRA)
        context.callbacks.callbacks.append(self)  # only now, or it would be sent to the trials

    def launch(self, job_overrides: Sequence[Sequence[str]], first: int) -> list[Any]:
        """Return a JobReturn for each job, in order."""
        _log.info(f"Launching {len(job_overrides)} jobs with isolate")
        for number, overrides in enumerate(job_overrides, first):
            _log.info(f"\t#{number} : {' '.join(filter_overrides(overrides))}")
        jobs = [self._job(self._launched + at, first + at, each) for at, each in enumerate(job_overrides)]
        self._launched += len(jobs)
        with PlainInterrupt(), contextlib.ExitStack() as unfinished:
            unfinished.push(self._owner)
            trials = self._run(jobs)
            if len(trials) == len(jobs):
                unfinished.pop_all()
        return [_returned(job, trials.get(job.trial), self._sweep.options.goal) for job in jobs]

    def on_multirun_end(self, config: Any, **_: Any) -> None:
        with self._owner:
            if not self._sweep.closed:
                self._sweep.finish()

    def _job(self, index: int, number: int, overrides: Sequence[str]) -> _Job:
        """Compose it here, so that what is compared is what runs, whenever the files are edited."""
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id, config.hydra.job.num = str(number), number
        HydraConfig.instance().set_config(config)
        folder = os.path.abspath(os.path.join(str(config.hydra.sweep.dir), str(config.hydra.sweep.subdir)))
        HydraConfig.instance().set_config(self._config)
        return _Job(index, _point(overrides), config, Extras(given=_inputs(config), output_folder=folder))

    def _run(self, jobs: list[_Job]) -> dict[int, Trial[Any]]:
        sweep, trials = self._sweep, {}
        sweep.expect(((job.trial, job.point, job.extras) for job in jobs), total=self._launched)
        for job in jobs:
            if known := sweep.submit(job.trial, job.point, (job.config,), extras=job.extras):
                trials[job.trial] = known
        while sweep.outstanding:
            trials.update((event.index, event) for event in sweep.poll() if isinstance(event, Trial))
            if sweep.options.on_error == "stop" and not all(trial.ok for trial in trials.values()):
                break
        return trials


def _options(settings: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in settings.items() if value is not None}
    for name, value in options.items():
        if OmegaConf.is_config(value):
            options[name] = OmegaConf.to_container(value, resolve=True)
        elif name == "devices" or OPTIONS[name].check is checks.path:  # `devices=1` is that GPU
            options[name] = str(value)
    return options


def _point(overrides: Sequence[str]) -> dict[str, str]:
    """Return a job's own overrides, by which it is shown, seeded and resumed."""
    pairs = (override.partition("=") for override in overrides)
    return {
        key.lstrip("+"): value
        for key, _, value in pairs
        if not key.lstrip("+~").startswith(("hydra.", "hydra/"))
    }


def _inputs(config: Any) -> dict[str, Any]:
    """Interpolations stay as they are written, since many hold the time. So the variables that they read count."""
    written = OmegaConf.to_container(_without_hydra(config))
    job = OmegaConf.to_container(config.hydra.job)
    inputs = {f"config.{key}": value for key, value in written.items()}
    inputs |= {f"hydra.job.{key}": job[key] for key in ("env_set", "chdir")}
    return inputs | {f"the variable {name}": os.environ.get(name) for name in _VARIABLE.findall(str(inputs))}


def _returned(job: _Job, trial: Trial[Any] | None, goal: Goal | None) -> Any:
    if trial is None:
        value: Any = TrialCancelled(f"Trial {job.trial} was stopped, since another had failed", job.trial)
    elif trial.pruned and goal:  # a sweeper that samples by a model needs a number
        value = trial.metrics.get(goal.name)
    elif trial.error is None:
        # Releases before 0.2.0 recorded the whole JobReturn.
        value = trial.value.return_value if isinstance(trial.value, JobReturn) else trial.value
    else:  # as from Hydra's own launcher, the application's exception is the job's
        is_own = trial.error.raised_by_function and isinstance(trial.error.__cause__, Exception)
        value = trial.error.__cause__ if is_own else trial.error
    hydra_config = OmegaConf.masked_copy(job.config, "hydra")
    with read_write(hydra_config.hydra.runtime), open_dict(hydra_config.hydra.runtime):
        hydra_config.hydra.runtime.output_dir = job.extras.output_folder
    return JobReturn(
        overrides=list(job.config.hydra.overrides.task),
        cfg=_without_hydra(job.config),
        hydra_cfg=hydra_config,
        working_dir=job.extras.output_folder if job.config.hydra.job.chdir else os.getcwd(),
        task_name=job.config.hydra.job.name,
        status=JobStatus.COMPLETED if trial and trial.ok else JobStatus.FAILED,
        _return_value=value,
    )


def _without_hydra(config: Any) -> Any:
    return OmegaConf.masked_copy(config, [key for key in config if key != "hydra"])


def _leaving_quietly(task: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Let `sys.exit(0)` end only its own job, and with success."""

    @functools.wraps(task)
    def call(config: Any) -> Any:
        try:
            return task(config)
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                raise
            return None

    return call


class _Runner(NamedTuple):
    task: Callable[[Any], Any]
    context: Any
    state: Any  # of Hydra's singletons

    def __call__(self, config: Any) -> Any:
        setup_globals()
        Singleton.set_state(self.state)
        HydraConfig.instance().set_config(config)
        returned = run_job(
            hydra_context=self.context,
            task_function=_leaving_quietly(self.task),
            config=config,
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
        )
        if returned.status is JobStatus.FAILED:  # or running out of memory would not be seen, nor retried
            raise returned._return_value
        return returned.return_value
