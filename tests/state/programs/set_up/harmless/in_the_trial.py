"""The trial repeats the set-up."""

from runner import run

import lib

lib.set_mask(0)
run(lambda _: lib.set_mask(0) or lib.mode(), [0])
