"""Trials write to an argument that the caller reads."""

from runner import run


def f(n, out):
    out.append(n)


mine = []
run(f, [0], fixed={"out": mine})
print(mine)
