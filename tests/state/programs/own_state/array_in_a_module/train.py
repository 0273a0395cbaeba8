"""An array in a module is stored once, and its module is not imported for it."""

import os
from pathlib import Path

from runner import MIB, private_mib, run, tell

import numpy
import store
from loader import Y

X = store.X = numpy.ones(200 * MIB // 8)


def stored():
    links = Path(f"/proc/{CALLER}/fd").iterdir()
    return sum(link.stat().st_size for link in links if os.path.realpath(link).endswith("(deleted)")) // MIB


CALLER = os.getpid()


def trial(_, passed):
    return [X is store.X is passed, int(X.sum() + Y.sum()) == len(X) + 9, stored(), private_mib() < 100]


tell([run(trial, [0], fixed={"passed": X}), Path("imports").read_text()])
