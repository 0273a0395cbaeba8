"""The caller makes a column anew before it reads it."""

from runner import run, tell

import pandas

df = pandas.DataFrame({"a": [1]})


def f(n):
    df["b"] = df.a * n
    return int(df.values.sum())


run(f, [2, 3])
len(df), f(1)
tell(df["b"].tolist())
