"""Trials fill a dict, and the caller reads only its length."""

from runner import run

table = {}


def f(n):
    table[n] = 1


run(f, [0, 1])
print(len(table))
