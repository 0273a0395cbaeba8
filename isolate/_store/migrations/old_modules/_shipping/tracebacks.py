"""`isolate._shipping.tracebacks`, which the errors in a record of format 1 name."""

from isolate._state.pickles.tracebacks import _traceback

__all__ = ["_traceback"]
