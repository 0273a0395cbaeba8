"""The jobs of a Hydra multirun as trials. `hydra_plugins.isolate_launcher` is what Hydra finds."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, run_job, setup_globals
from hydra.errors import HydraException
from omegaconf import OmegaConf, open_dict

from .. import _context
from .._options import OPTIONS, checks
from .._results.results import SweepError, Trial
from .map import map as run_sweep

_log = logging.getLogger(__name__)


def launch(
    context: Any,
    task: Callable[[Any], Any],
    config: Any,
    settings: Mapping[str, Any],
    job_overrides: Sequence[Sequence[str]],
    first: int,
) -> list[Any]:
    """Return a JobReturn for each job, in order."""
    setup_globals()
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    os.makedirs(str(config.hydra.sweep.dir), exist_ok=True)
    options = _options(settings)
    jobs = _Jobs(context, config, Singleton.get_state(), [list(each) for each in job_overrides], first)
    _log.info(f"Launching {len(job_overrides)} jobs with isolate")
    for index, overrides in enumerate(job_overrides):
        _log.info(f"\t#{first + index} : {' '.join(filter_overrides(overrides))}")
    # For a resumed sweep to notice an edited config. The sweep's own folder is not part of that.
    shared = jobs.composed() if options.keys() & {"directory", "resume"} else ""
    try:
        results = run_sweep(_Runner(task, jobs, shared), list(map(_point, job_overrides)), **options)
    except SweepError as error:
        results = error.results
    return [trial.value if trial.ok else jobs.failed(trial) for trial in results.trials]


def _options(settings: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in settings.items() if value is not None}
    for name, value in options.items():
        if OmegaConf.is_config(value):
            options[name] = OmegaConf.to_container(value, resolve=True)
        elif name == "devices" or OPTIONS[name].check is checks.path:  # `devices=1` is that GPU
            options[name] = str(value)
    return options | {"unpack": False, "on_error": "stop" if options.get("on_error") == "stop" else "keep"}


def _point(overrides: Sequence[str]) -> dict[str, str]:
    """Return a job's own overrides, by which it is shown, seeded and resumed."""
    pairs = (override.partition("=") for override in overrides)
    return {
        key.lstrip("+"): value
        for key, _, value in pairs
        if not key.lstrip("+~").startswith(("hydra.", "hydra/"))
    }


class _Jobs:
    """Not a dataclass, so that resuming does not compare what it holds: that has the time of the launch."""

    def __init__(self, context: Any, config: Any, state: Any, overrides: list[list[str]], first: int) -> None:
        self.context, self.state = context, state
        self._config, self._overrides, self._first = config, overrides, first

    def config_of(self, index: int) -> Any:
        config = self.context.config_loader.load_sweep_config(self._config, self._overrides[index])
        with open_dict(config):
            config.hydra.job.id, config.hydra.job.num = str(self._first + index), self._first + index
        return config

    def composed(self) -> str:
        """Return the config as its files have it, since the overrides belong to the points."""
        try:
            config = self.context.config_loader.load_sweep_config(self._config, [])
        except HydraException:  # a config group must be chosen
            config = self._config
        return str(OmegaConf.to_yaml(_without_hydra(config)))

    def failed(self, trial: Trial[Any]) -> Any:
        assert trial.error
        config = self.config_of(trial.index)
        # As from Hydra's own launcher, the application's exception is the job's.
        own = trial.error.raised_by_function and isinstance(trial.error.__cause__, Exception)
        return JobReturn(
            overrides=list(config.hydra.overrides.task),
            cfg=_without_hydra(config),
            hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
            task_name=config.hydra.job.name,
            status=JobStatus.FAILED,
            _return_value=trial.error.__cause__ if own else trial.error,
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


@dataclass
class _Runner:
    task: Callable[[Any], Any]
    jobs: _Jobs
    config_text: str

    def __call__(self, point: dict[str, str]) -> Any:
        setup_globals()
        Singleton.set_state(self.jobs.state)
        config = self.jobs.config_of(_context.current().index or 0)
        HydraConfig.instance().set_config(config)
        returned = run_job(
            hydra_context=self.jobs.context,
            task_function=_leaving_quietly(self.task),
            config=config,
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
        )
        if returned.status is JobStatus.FAILED:  # or running out of memory would not be seen, nor retried
            raise returned._return_value
        return returned
