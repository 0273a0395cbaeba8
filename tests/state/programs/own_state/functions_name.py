"""The name of the function that sweeps does not change the numbers."""

import random

from runner import run, tell


def go():
    return run(lambda _: random.random(), [0])[0]


random.seed(0)
tell([go() for _ in range(3)])
