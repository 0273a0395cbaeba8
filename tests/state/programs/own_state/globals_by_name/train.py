"""Globals that are looked up by name arrive."""

import pickle
import sys
import threading
from pathlib import Path

from runner import run, tell

import helper

LIMIT, lock = 5, threading.Lock()


class Saved:
    size = 6


def build_wide():
    return 7


Path("saved").write_bytes(pickle.dumps(Saved()))


def by_text(kind):
    return [globals()[f"build_{kind}"](), globals().get("LIMIT", 1), eval("LIMIT")]


def from_file(_):
    return pickle.loads(Path("saved").read_bytes()).size


def from_the_module(name):
    return getattr(sys.modules["__main__"], name, 0)


found = run(by_text, ["wide"]) + run(from_file, [0]) + run(lambda _: helper.read(), [0])
tell(found + run(from_the_module, ["LIMIT"]) + run(helper.look_up, ["LIMIT"]))
