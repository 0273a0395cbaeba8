"""Trials advance an iterator."""

from runner import run

ids = iter(range(9))


def f(n):
    return next(ids)


run(f, [0, 1])
