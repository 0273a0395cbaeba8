import numpy

numpy.random.seed(1)


def nothing():
    pass
