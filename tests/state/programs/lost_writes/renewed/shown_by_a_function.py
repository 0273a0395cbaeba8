"""The caller runs a point again, and then reads through a function."""

from runner import run, tell

rows = []


def f(n):
    global rows
    rows = []
    rows.append(n)


def show():
    tell(rows)


run(f, [2, 3])
f(1)
show()
