"""A function that comes as a point has its module's state."""

from runner import run, tell

import models

models.SCALE[0] = 3
tell(run(lambda make: make(), [models.wide]))
