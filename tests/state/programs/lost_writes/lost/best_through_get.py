"""Trials keep the best so far, and compare through get()."""

from runner import run

best = {}


def f(n):
    if n > best.get("n", -1):
        best["n"] = n


run(f, [0, 1])
print(best)
