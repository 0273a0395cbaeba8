"""What Ctrl-C looks like. Where isolate happened to be waiting is of no use to anyone."""

from __future__ import annotations

from types import TracebackType

from .failure_sites import is_users

KEPT = "isolate.last_results() has the trials that had finished."


class PlainInterrupt:
    """Takes our frames out of a KeyboardInterrupt that leaves the block. Python 3.10 keeps the block's own.

    It is a class because a generator's frames would be added again.
    """

    def __init__(self, text: str = "") -> None:
        self._text = text

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if not isinstance(error, KeyboardInterrupt) or trace is None:
            return
        users = trace.tb_next  # a callback's frames, or those of a grid's generator
        while users and not is_users(users.tb_frame.f_code.co_filename):
            users = users.tb_next
        error.__traceback__ = trace.tb_next = users
        if isinstance(error.__context__, KeyboardInterrupt):  # a second Ctrl-C
            error.__suppress_context__ = True
        if self._text and not error.args:
            error.args = (self._text,)
