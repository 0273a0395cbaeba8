"""`optimize`: Optuna's loop, with each objective in a process of its own.

The study, its sampler, its pruner and its storage stay in the caller (`driver`), which serves the
calls (`server`) that a worker makes on its stand-in for the trial (`proxy`). Every worker imports
this file, so it loads the rest only when called.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from isolate._api.options import StudyOptions, takes
from isolate._errors import require

if TYPE_CHECKING:
    from optuna import Study
    from optuna.trial import FrozenTrial
    from typing_extensions import Unpack


@takes(StudyOptions, by_point=False)
def optimize(
    study: Study,
    objective: Callable[..., Any],
    n_trials: int | None = None,
    *,
    timeout: float | None = None,
    catch: Iterable[type[Exception]] | type[Exception] = (),
    callbacks: Iterable[Callable[[Study, FrozenTrial], object]] | None = None,
    gc_after_trial: bool = False,
    show_progress_bar: bool = False,
    **options: Unpack[StudyOptions],
) -> None:
    """Do what `study.optimize` does, with each trial in its own process on its own device.

    An exception that is not in `catch` ends the study and is raised as itself. A crash, a timeout
    or running out of GPU memory marks that trial FAIL and the study goes on, until ten in a row
    have ended so. With `minimize=` or `maximize=`, reports of that metric go to the study's pruner.
    See docs/optuna.md.
    """
    __tracebackhide__ = True
    require("optuna", "optimize()")
    from isolate._results.live.interrupt import KEPT, PlainInterrupt

    from .driver import Driver
    from .plan import make_plan

    plan = make_plan(
        study, objective, n_trials, timeout, catch, callbacks, gc_after_trial, show_progress_bar, options
    )
    with PlainInterrupt(KEPT):
        Driver(study, plan).run()


def replayed_trial(params: Mapping[str, Any], number: int, study: Study | None) -> Any:
    """Return what `debug` gives an objective. It finds this by entry point."""
    require("optuna", "debug()")
    from .replayed import ReplayedTrial

    return ReplayedTrial(params, number, study)
