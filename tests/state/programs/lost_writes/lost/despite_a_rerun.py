"""Trials fill a list, and the caller's rerun fills only a part of it."""

from runner import run

oof = [0, 0]


def f(n):
    oof[n] = 1


run(f, [0, 1])
print(f(0), oof)
