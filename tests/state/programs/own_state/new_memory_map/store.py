import numpy

ROWS = numpy.memmap("rows", "i8", "w+", shape=3)
