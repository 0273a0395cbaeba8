"""A block of settings holds only around the sweep."""

from runner import run, tell

import lib

with lib.config_context(mode=1):
    pass
after = run(lambda _: lib.mode(), [0])
with lib.config_context(mode=2):
    tell(after + run(lambda _: lib.mode(), [0]))
