"""Writes to shared memory reach the caller."""

import multiprocessing
from multiprocessing import shared_memory

from runner import run, tell

import numpy

file = numpy.memmap("out", "i8", "w+", offset=16, shape=(3, 4))
block = shared_memory.SharedMemory(create=True, size=16)
shared = numpy.ndarray(2, "i8", block.buf)
with multiprocessing.get_context("fork").Manager() as manager:
    seen = manager.list()

    def trial(view):
        view[:] = shared[1] = 7
        seen.append(1)

    run(trial, [file[0], file[1:, ::-2], numpy.asarray(file)[2, :1]])
    tell([file.tolist(), int(shared[1]), len(seen)])
block.unlink()
