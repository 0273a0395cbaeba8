"""Set-up by a function whose name does not say so."""

from runner import run, tell

import lib

lib.turn("left")
tell(run(lambda _: lib.mode(), [0, 1]))
