"""Set-up by a call whose result is kept."""

from runner import run, tell

import lib

handle = lib.init()
tell(run(lambda _: lib.mode(), [0, 1]))
