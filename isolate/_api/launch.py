"""`launch`: one trial of several processes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from isolate._api.sweep.roles import LAUNCH
from isolate._api.sweep.sweep import Sweep
from isolate._results.live.interrupt import PlainInterrupt
from isolate._results.results import Trial

from .options import ONLY_FOR_GRIDS, LaunchOptions, parse, takes, whole

if TYPE_CHECKING:
    from typing_extensions import Unpack

_T = TypeVar("_T")


@takes(LaunchOptions)
def launch(fn: Callable[..., _T], *args: Any, ranks: int, **options: Unpack[LaunchOptions]) -> list[_T]:
    """Run `fn(*args)` in `ranks` processes, one GPU each, with torchrun's variables set.

    Returns their values in rank order, or raises the `TrialError` of the first rank to fail.
    """
    whole("ranks", ranks)
    # With one slot, the ranks share all the cores, and only one node of a cluster is held.
    given = {**options, "ranks": ranks, "n_jobs": 1}
    settings = parse("launch", given, without=ONLY_FOR_GRIDS)
    if not callable(fn):
        raise TypeError(f"the first argument must be the function to run; got {type(fn).__name__}")
    with PlainInterrupt(), contextlib.ExitStack() as owner:
        sweep = Sweep(owner, settings, fn, total=1, role=LAUNCH)
        sweep.submit(0, args or {}, args, name="launch")
        ended: list[Trial] = []
        while not ended:
            ended = [event for event in sweep.poll() if isinstance(event, Trial)]
    if ended[0].error:
        raise ended[0].error
    return list(ended[0].value)
