"""What an objective gets from `debug` in place of its trial."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import optuna

from isolate._errors import IsolateError, warn

from .quiet import new_study


def _drawing(method: str) -> Callable[..., Any]:
    """Once its bug is mended, an objective goes on to parameters that the trial never reached."""

    def suggest(self: ReplayedTrial, name: str, *args: Any, **kwargs: Any) -> Any:
        if name not in self.given:
            self.given[name] = getattr(_scratch_trial(self.number + len(self.given)), method)(
                name, *args, **kwargs
            )
            warn(
                f"Trial {self.number} ended before it suggested {name!r}, so debug() drew {self.given[name]!r}."
            )
        return getattr(optuna.trial.FixedTrial, method)(self, name, *args, **kwargs)

    return suggest


def _scratch_trial(seed: int) -> Any:
    return new_study(sampler=optuna.samplers.RandomSampler(seed)).ask()


class ReplayedTrial(optuna.trial.FixedTrial):  # type: ignore[misc]
    """Suggests the same values again, is never pruned, and tells the study nothing."""

    def __init__(self, params: Mapping[str, Any], number: int, study: Any) -> None:
        self.given, self._study = dict(params), study
        super().__init__(self.given, number)

    suggest_float = _drawing("suggest_float")
    suggest_int = _drawing("suggest_int")
    suggest_categorical = _drawing("suggest_categorical")

    @property
    def study(self) -> Any:
        if self._study is None:
            raise IsolateError("the objective uses trial.study, so debug() needs it too: pass study=")
        return self._study
