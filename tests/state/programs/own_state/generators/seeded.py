"""A module's seeded generator would give each trial the same numbers."""

from runner import run

import noise

run(lambda _: noise.fixed.random(), range(3))
