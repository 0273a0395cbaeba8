"""Queued calls hold one copy of the same data."""

import os
from pathlib import Path

import isolate
from runner import MIB, private_mib, tell, wait_for

import numpy

small, folds = numpy.random.rand(500_000), [numpy.random.rand(1_250_000) for _ in range(2)]


def held():
    links = [link for link in Path("/proc/self/fd").iterdir() if os.path.realpath(link).endswith("(deleted)")]
    return private_mib() + sum(link.stat().st_size for link in links) // MIB


def trial(fold, own):
    wait_for(Path("never").exists)
    return small, fold


pool, before = isolate.Pool(n_jobs=1, devices="cpu"), held()
futures = [pool.submit(trial, folds[n % 2], numpy.full(10_000, n)) for n in range(60)]
tell(held() - before)
pool.terminate()
