import numpy

SCALE = numpy.ones(1)


def wide():
    return float(SCALE[0])
