"""What it costs to know a result's inputs, each beside its target and the same call with no record.

Exits with 1 if a target is missed. It needs 5 GiB of memory, and a temporary folder that allows sparse files.
"""

import itertools
import os
import statistics
import sys
import tempfile
import time
import timeit
import tracemalloc

import numpy as np

import isolate
from isolate._store.inputs.input_digest import digest_of

QUIET = {"devices": "cpu", "progress": False}
FILES = 100_000
folders = (f"runs-{number}" for number in itertools.count())


def seconds(call, **options):
    began = time.perf_counter()
    call(**options, **QUIET)
    return time.perf_counter() - began


def compare(call, rounds):
    """Return the median times without a record and with a new one, taken in turns."""
    seconds(call)
    pairs = [(seconds(call), seconds(call, directory=next(folders))) for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*pairs, strict=True)]


def peak_mib(call):
    tracemalloc.start()
    call(directory=next(folders), **QUIET)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / (1 << 20)


def given(array):
    return lambda **options: isolate.map(lambda _, x: float(x.flat[0]), [0], fixed={"x": array}, **options)


def read_all(_):
    total = 0
    for number in range(FILES):
        with open(f"data/{number // 1000}/{number}.bin", "rb") as file:
            total += len(file.read())
    return total


def show(what, figure, target, unit, beside=""):
    print(f"{what}: {figure:.3g}{unit} (under {target}: {'met' if figure < target else 'MISSED'}){beside}")
    return figure < target


def main():
    met = []
    with open("mapped.bin", "wb") as file:
        file.truncate(20 * 10**9)
    arrays = {
        "a 2 GiB array": (np.ones(1 << 29, "float32"), 1),
        "a mapped file of 20 GB": (np.memmap("mapped.bin", "float32", "r"), 0.1),
    }
    for name, (array, target) in arrays.items():
        # Timed alone, since sending such an array takes seconds, and varies by more than this.
        checking = min(timeit.repeat(lambda array=array: digest_of(array, [], []), number=1, repeat=3))
        plain, recorded = compare(given(array), rounds=3)
        beside = f"; the whole call takes {recorded:.2f} s, and {plain:.2f} s without a record"
        met.append(show(f"Checking {name}", checking, target, " s", beside))
        met.append(show(f"The caller's allocations for {name}", peak_mib(given(array)), 50, " MiB"))

    for number in range(FILES):
        os.makedirs(folder := f"data/{number // 1000}", exist_ok=True)
        with open(f"{folder}/{number}.bin", "wb") as file:
            file.write(bytes(1000))
    plain, recorded = compare(lambda **options: isolate.map(read_all, [0], **options), rounds=9)
    beside = f"; {plain:.2f} s without a record"
    met.append(show(f"A trial that opens {FILES:,} files", recorded / plain, 1.1, " times as long", beside))
    return 0 if all(met) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        os.environ["ISOLATE_STATE_DIR"] = f"{root}/state"
        os.chdir(root)
        status = main()
        os.chdir(os.sep)
    sys.exit(status)
