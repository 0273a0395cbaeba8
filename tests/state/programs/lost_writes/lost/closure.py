"""Trials change a closure's variable."""

from runner import run


def make():
    seen = set()
    return seen, lambda n: seen.add(n)


found, f = make()
run(f, [0, 1])
print(len(found))
