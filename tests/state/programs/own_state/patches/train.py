"""Patches of the user's own modules and of installed ones arrive."""

import functools

from runner import run, tell

import engine
import lib
from lib import K

step, f, m = engine.step, lib.f, K.m


@functools.wraps(step)
def twice(x):
    return 2 * step(x)


engine.step, engine.Net.size = twice, lambda self: 9


def prepare():
    lib.LIMIT = 5
    for name in "ab":
        lib.TABLE[name] = twice


prepare()
lib.f = lambda: f() + 10
K.m = lambda self: m(self) + 20
lib.HOOKS.append(3)
setattr(lib, "EXTRA", 4)  # noqa: B010


def trial(x):
    own = [engine.go(x), engine.Net().size()]
    return [*own, lib.LIMIT, lib.TABLE["b"](0), lib.f(), K().m(), lib.HOOKS, lib.EXTRA]


tell(run(trial, [1, 1]))
