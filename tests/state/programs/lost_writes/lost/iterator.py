"""Trials advance an iterator."""

import itertools

from runner import run

ids = itertools.count()


def f(n):
    return next(ids)


run(f, [0, 1])
