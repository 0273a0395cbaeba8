"""A rerun counts inside a main function."""

from runner import run, tell

rows = []


def f(n):
    rows.clear()
    rows.append(n)


def main():
    run(f, [2, 3])
    f(1)
    tell(rows)


main()
