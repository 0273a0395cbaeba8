"""`hydra/launcher=isolate`. Every Hydra program imports this file, so isolate is imported only to launch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.plugins.launcher import Launcher

# The options that can be written as text, but for `fixed`: the config is that. A test keeps this in step.
SETTINGS = (
    *("devices", "per_device", "memory", "context_overhead", "n_jobs", "gpus_per_trial", "ranks", "cluster"),
    *("mps", "backend", "reuse", "preload", "env", "threads", "seed", "may_differ"),
    *("trial_timeout", "stall_timeout", "exit_timeout", "stop_timeout", "retries", "on_error"),
    *("resume", "directory", "on_change", "progress", "output", "log_dir", "minimize", "maximize", "prune"),
)

# Hydra runs this file again whenever it looks for plugins.
if ConfigStore.instance().get_type("hydra/launcher/isolate.yaml") is ObjectType.NOT_FOUND:
    ConfigStore.instance().store(
        group="hydra/launcher",
        name="isolate",
        provider="isolate",
        node=dataclasses.make_dataclass(
            "IsolateLauncherConf",
            [
                ("_target_", str, f"{__name__}.IsolateLauncher"),
                *(
                    (name, Any, dataclasses.field(default_factory=dict) if name == "env" else None)
                    for name in SETTINGS
                ),
            ],
        ),
    )


class IsolateLauncher(Launcher):  # type: ignore[misc]
    """Runs each job of a multirun as a trial. A setting that is null keeps isolate's default."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self._application = hydra_context, task_function, config
        self._multirun: Any = None

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[Any]:
        from isolate._integrations.hydra import Multirun

        self._multirun = self._multirun or Multirun(*self._application, self._settings)
        return list(self._multirun.launch(job_overrides, initial_job_idx))
