"""Trials keep the best so far, after an early return."""

from runner import run

best = {"n": -1}


def f(n):
    if n <= best["n"]:
        return
    best.clear(); best.update(n=n)  # noqa: E702  # fmt: skip


run(f, [0, 1])
print(best)
