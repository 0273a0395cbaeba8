"""Each trial goes on from the array as the last one left it."""

import numpy
from runner import run

data = numpy.full(4, 8.0)


def f(_):
    data[:] = data / 2
    return float(data.sum())


run(f, [0, 1])
