"""Trials fill an array."""

from runner import run

import numpy

oof = numpy.zeros(2)


def f(n):
    oof[n] = 1


run(f, [0, 1])
print(oof.mean())
