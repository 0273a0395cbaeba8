"""A package's set-up is carried."""

from runner import run, tell

import lib

lib.set_mode("fast")
tell(run(lambda _: lib.mode(), [0, 1]))
