"""A captured generator is refused unless the trial seeds it or leaves it alone."""

import random

from runner import run


class Data:
    def __init__(self):
        self.source = random.Random(0)
        self.rows = [self.source.random()]


rng, data = random.Random(0), Data()


def careful(n):
    rng.seed(n)
    return rng.random() + data.rows[0]


def careless(n):
    return rng.random()  # unseeded


run(careful, [0, 1]), run(careless, [0, 1])
