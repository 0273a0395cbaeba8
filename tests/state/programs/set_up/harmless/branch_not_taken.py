"""The set-up is in a branch that is not taken."""

from runner import run, tell

import lib

FAST = False
if FAST:
    lib.set_mask(0)
tell(run(lambda _: lib.mode(), [0, 1]))
