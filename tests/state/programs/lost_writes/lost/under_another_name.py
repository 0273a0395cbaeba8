"""Trials write to an array through a view of it."""

from runner import run

import numpy

oof = numpy.zeros(2)


def f(n):
    part = oof[n:]
    part += 1


run(f, [0, 1])
print(oof.mean())
