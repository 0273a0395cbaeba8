"""A pool takes the state at each submit."""

import os

import isolate
from runner import tell

import config
import lib
import numpy


def trial():
    return [config.EPOCHS, config.cfg.depth, lib.MODE, os.environ.get("FOLD"), numpy.geterr()["over"]]


for reuse in (False, True):
    with isolate.Pool(n_jobs=1, reuse=reuse, devices="cpu") as pool:
        futures = []
        for n, mode in enumerate(["raise", "ignore"], 2):
            config.EPOCHS = config.cfg.depth = lib.MODE = n
            os.environ["FOLD"] = str(n)
            numpy.seterr(over=mode)
            futures.append(pool.submit(trial))
        tell([future.result() for future in futures])
