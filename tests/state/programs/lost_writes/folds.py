"""Trials fill an array that the caller reads, and only a run shows that they do."""

from pathlib import Path

from runner import run

import numpy

oof = numpy.zeros(4)


def fold(k):
    Path(f"ran{k}").touch()
    if k >= 0:
        oof[2 * k : 2 * k + 2] = 1
    return k


run(fold, [0, 1])
print(oof.mean())
