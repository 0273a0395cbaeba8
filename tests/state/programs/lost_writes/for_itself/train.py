"""Writes that a trial makes for itself are no error."""

import os
import types

from runner import run, tell

import config

cfg, options, CACHE, hooks, _data, step = types.SimpleNamespace(lr=0), {}, {}, [], None, 0


def data():
    global _data
    if _data is None:
        _data = [1]
    return _data


def load(key):
    if key not in CACHE:
        CACHE[key] = key
    return CACHE[key]


def advance():
    global step
    step += 1
    hooks.append(step)


class Meter:
    def __init__(self):
        self.values = []

    def add(self, value):
        self.values.append(value)


def trial(lr):
    global model, step
    cfg.lr = config.LR = model = lr
    step, history, meter = 0, [], Meter()
    options.update(lr=lr)
    os.environ["LR"] = str(lr)
    hooks.clear()
    advance(), history.append(lr), meter.add(lr)
    return [cfg.lr, config.read(), model, options["lr"], load(lr), data(), list(hooks)]


values = run(trial, [1, 2])
cfg.lr = model = 3
print(cfg.lr, model)
tell(values)
