"""Keeping a sweep from starting itself again."""

import contextlib
import os
import sys

from isolate._errors import IsolateError
from isolate._workers.wire.messages import SCRIPT_VARIABLE
from isolate._workers.worker_handle import RERUN_VARIABLE


def refuse_rerun() -> None:
    """Stop a sweep from starting itself again, as it would when a trial runs or imports the script."""
    script, frame = os.environ.get(SCRIPT_VARIABLE), sys._getframe().f_back
    while script and frame:
        if frame.f_code.co_name == "<module>" and os.path.realpath(frame.f_code.co_filename) == script:
            # The launcher may kill the trial before anyone sees this error, so leave word for the sweep.
            with contextlib.suppress(OSError, KeyError), open(os.environ[RERUN_VARIABLE], "x"):
                pass
            raise IsolateError(
                f"{script} was run again from inside one of its own trials, so the sweep was not started a second "
                "time. Launchers such as Lightning's DDP do this to get more processes: pass ranks=N, and isolate "
                "starts them. If a module imports the script, move what it needs to another file."
            )
        frame = frame.f_back
