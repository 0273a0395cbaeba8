"""Trials count with update(), each building on the last."""

from runner import run

seen = {"n": 0}


def f(n):
    seen.update(n=seen["n"] + 1)


run(f, [0, 1])
