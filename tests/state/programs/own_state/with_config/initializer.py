"""Nothing undoes the initializer."""

from runner import run, tell

import config
import numpy

config.EPOCHS = 2
scale, CACHE, weights = 0, {}, numpy.zeros(1)


class Shared:
    size = 0


def make():
    cell = 0

    def initializer():
        global scale
        nonlocal cell
        scale = cell = CACHE["x"] = weights[0] = Shared.size = config.EPOCHS = 10

    return initializer, lambda _: [scale, cell, CACHE["x"], int(weights[0]), Shared.size, config.EPOCHS]


initializer, trial = make()
tell(run(trial, [0, 1], initializer=initializer))
