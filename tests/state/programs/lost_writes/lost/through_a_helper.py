"""Trials append to a list through a helper."""

from runner import run

log = {"a": []}


def note(n):
    log["a"].append(n)


def f(n):
    note(n)


run(f, [0, 1])
print(log)
