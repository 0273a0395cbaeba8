"""Set-up by a decorator."""

from runner import run, tell

import lib


@lib.register
class Net:
    pass


tell(run(lambda _: lib.mode(), [0, 1]))
