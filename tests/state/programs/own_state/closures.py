"""Closures share their variables."""

from runner import run, tell


def make():
    total = 0

    def add(n):
        nonlocal total
        total = n

    return lambda n: add(n) or total


tell(run(make(), [4]))
