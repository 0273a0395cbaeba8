"""One set-up is never called, and the other comes after the sweep."""

from runner import run, tell

import lib


def never():
    lib.set_mask(0)


tell(run(lambda _: lib.mode(), [0, 1]))
lib.set_mode(2)
