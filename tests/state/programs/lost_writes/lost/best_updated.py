"""Trials keep the best so far with update()."""

from runner import run

best = {"n": -1, "k": 0}


def f(k):
    if k > best["n"]:
        best.update({"n": k, "k": k})


run(f, [0, 1])
print(best)
