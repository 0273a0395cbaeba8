"""Queued calls share a global of Python objects, and an idle pool keeps nothing."""

import gc
import weakref
from pathlib import Path

import isolate
from runner import private_mib, tell, wait_for


class Data:
    def __init__(self):
        self.rows = [{"text": f"row {n}"} for n in range(100_000)]


data = Data()


def read(n):
    return data.rows[n]["text"]


with isolate.Pool(n_jobs=1, devices="cpu") as pool:
    pool.submit(wait_for, Path("go").exists)
    futures, before = [pool.submit(read, n) for n in range(5)], private_mib()
    futures += [pool.submit(read, n) for n in range(5, 35)]
    tell(private_mib() - before)
    for future in futures[2:]:
        future.cancel()
    Path("go").touch()
    tell([future.result() for future in futures[:2]])
    alive, data = weakref.ref(data), None
    wait_for(lambda: gc.collect() < 0 or alive() is None, limit=20)
