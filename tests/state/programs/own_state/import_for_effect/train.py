"""An import for its effect is made again."""

from runner import run, tell

import lib
import lib_extra  # noqa: F401
import mine  # noqa: F401

tell(run(lambda _: lib.KINDS, [0]))
