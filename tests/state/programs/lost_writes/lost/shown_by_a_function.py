"""Trials fill a dict, and the caller reads it through a function."""

from runner import run

table = {}


def f(n):
    table[n] = 1


def show():
    print(table)


run(f, [0, 1])
print(show())
