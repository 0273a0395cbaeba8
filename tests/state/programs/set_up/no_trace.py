"""A package's set-up leaves no trace that could be carried."""

import warnings

from runner import run, tell

import lib

warnings.simplefilter("ignore")
lib.set_mask(0)
tell(run(lambda _: lib.mode(), [0, 1]))
