"""Trials write to memory that only a fork could share."""

import mmap

from runner import run

import numpy

out = numpy.frombuffer(mmap.mmap(-1, 8))
run(lambda n: out.fill(n), [1])
print(out)
