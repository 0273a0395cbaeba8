import numpy

open("imports", "a").write("x")  # noqa: SIM115
Y = numpy.ones(9)
