"""Processes that a trial spawns have what the script's top level set up."""

import csv
import decimal
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import isolate
from runner import MIB, tell

import numpy
import config


config.SIZE, config.DATA = 224, numpy.ones(2 * MIB)
numpy.seterr(all="raise")
decimal.getcontext().prec = 5
csv.field_size_limit(10**7)
logging.basicConfig(level=logging.INFO)


def call(method, function):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(function).result()


def look():
    return [
        config.DATA.sum(),
        numpy.geterr()["divide"],
        decimal.getcontext().prec,
        csv.field_size_limit(),
        logging.root.level,
        call("spawn", config.size),
    ]


def trial(method):
    return call(method, look)


if __name__ == "__main__":
    tell([trial("spawn"), *isolate.map(trial, ["spawn", "forkserver"], n_jobs=2, progress=False)])
