"""Trials count in a global, each building on the last."""

from runner import run

count = 0


def f(n):
    global count
    count += 1
    return count


run(f, [0, 1])
