"""Trials have a library change a list."""

import heapq

from runner import run

top = []


def f(n):
    heapq.heappush(top, n)


run(f, [0, 1])
print(top[0])
