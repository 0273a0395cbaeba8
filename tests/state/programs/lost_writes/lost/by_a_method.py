"""Trials change an object through its method."""

from runner import run


class Log:
    def __init__(self):
        self.rows = []

    def add(self, n):
        self.rows.append(n)


log = Log()


def f(n):
    log.add(n)


run(f, [0, 1])
print(len(log.rows))
