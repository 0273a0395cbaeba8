"""Trials keep the best so far in a global."""

from runner import run

best = 9


def f(n):
    global best
    if n < best:
        best = n


run(f, [0, 1])
print(best)
