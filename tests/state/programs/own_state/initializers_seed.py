"""An initializer's seed holds."""

import random

from runner import run, tell

tell(run(lambda _: random.random(), [0], initializer=lambda: random.seed(0)))
