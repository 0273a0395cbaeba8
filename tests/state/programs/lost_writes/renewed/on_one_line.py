"""The caller assigns and reads on one line."""

from runner import run, tell


def f(n):
    global start
    start = n


run(f, [2, 3])
start = [1]; tell(start)  # noqa: E702  # fmt: skip
