"""From an outcome to the Trial that users get."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from isolate._engine.events import Outcome
from isolate._results.live import error_text
from isolate._results.results import Trial


def trial_of(outcome: Outcome, params: Any, value: Any, log: str | None, shown: Any = None) -> Trial:
    """`shown` are the parameters in the order for an error's text."""
    error = error_text.error_for(outcome, params, log, shown) if outcome.failure else None
    folder = Path(outcome.directory) if outcome.directory and os.path.isdir(outcome.directory) else None
    return Trial(
        index=outcome.trial,
        params=params,
        value=value,
        error=error,
        peak_memory=outcome.peak,
        metrics=outcome.metrics or {},
        history=outcome.history,
        directory=folder,
        pruned=outcome.pruned,
        replay=outcome.replay,
        _reports=outcome.reports,
        outdated=outcome.outdated and not error,
    )
