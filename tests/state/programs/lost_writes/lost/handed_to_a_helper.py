"""Trials hand a list to a helper that changes it."""

from runner import run

log = []


def note(to, n):
    to.append(n)


def f(n):
    note(log, n)


run(f, [0, 1])
print(len(log))
