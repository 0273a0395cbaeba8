"""Spawned processes follow a pool's calls and need no files. Loky's are left alone."""

import multiprocessing
import os

import isolate
from runner import tell

import joblib
import config


def spawned():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(config.size)


def with_loky():
    return joblib.Parallel(2)([joblib.delayed(config.size)()])[0]


config.SIZE = 1
tell([with_loky(), isolate.map(lambda _: with_loky(), [0], threads=2)[0]])
with isolate.Pool(n_jobs=1, reuse=True) as pool:
    tell(pool.submit(spawned).result())
    os.remove("config.py")
    config.SIZE = 2
    tell(pool.submit(spawned).result())
joblib.externals.loky.get_reusable_executor().shutdown()
