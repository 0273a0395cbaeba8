"""Where `last_results` finds them."""

from __future__ import annotations

from collections.abc import Callable

from .results import Results

results: Callable[[], Results] | None = None  # made when asked for, so that Ctrl-C need not wait for them
