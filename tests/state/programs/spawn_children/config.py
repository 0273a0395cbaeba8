import numpy

SIZE = 32
DATA = numpy.zeros(1)


def size():
    return SIZE
