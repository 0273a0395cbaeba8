"""Trials append to a list."""

from runner import run

scores = []


def f(n):
    scores.append(n)


run(f, [0, 1])
print(max(scores))
