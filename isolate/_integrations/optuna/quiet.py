"""A study of isolate's own, of which the user hears nothing."""

from __future__ import annotations

from typing import Any

import optuna

from isolate._goal import Mode

DIRECTIONS = {"min": "minimize", "max": "maximize"}


def new_study(mode: Mode = "min", **settings: Any) -> Any:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)  # it would announce the study
    try:
        settings = {"sampler": optuna.samplers.RandomSampler(), **settings}
        return optuna.create_study(study_name="isolate", direction=DIRECTIONS[mode], **settings)
    finally:
        optuna.logging.set_verbosity(verbosity)
