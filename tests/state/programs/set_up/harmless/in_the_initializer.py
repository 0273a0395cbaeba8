"""The initializer repeats the set-up."""

from runner import run

import lib


def prepare():
    lib.set_mask(0)


prepare()
run(lambda _: lib.mode(), [0], initializer=prepare)
