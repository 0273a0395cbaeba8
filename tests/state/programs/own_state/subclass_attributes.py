"""A subclass keeps attributes that its library's pickling drops."""

from runner import run, tell

import numpy
import pandas


class Signal(numpy.ndarray):
    pass


class Table(pandas.DataFrame):
    pass


signal, table = numpy.ones(2).view(Signal), Table({"a": [1]})
signal.rate, table.source = 8, "file"
back = run(lambda _: signal, [0])[0]
tell(run(lambda _: [signal.rate, table.source, int(table.a[0])], [0]) + [back.rate])  # noqa: RUF005
