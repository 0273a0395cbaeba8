"""A module's unseeded generator does not repeat."""

from runner import run, tell

import noise

tell(len(set(run(lambda _: noise.free.random(), range(3)))))
