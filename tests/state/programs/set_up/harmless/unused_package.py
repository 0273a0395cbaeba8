"""No trial uses the package that is set up."""

from runner import run, tell

import lib
import unused

unused.set_mask(0)
tell(run(lambda _: lib.mode(), [0, 1]))
