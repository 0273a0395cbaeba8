"""The program behind the files in this folder. Version 0.1.0 wrote them: `python program.py`.

tests/test_stored_data.py runs the same definitions, and expects the same values and seeds.
"""

import collections
import dataclasses
import enum
import functools
import json
import pathlib
import pickle
import random

import numpy as np

import isolate


@dataclasses.dataclass
class Score:
    accuracy: float


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Config:
    lr: float
    layers: tuple = (64, 32)


def activation(x):
    return x


def plain(kind):
    if kind == "instance":
        return Score(0.75)
    if kind == "nested":
        return isolate.map(lambda n: 1 / n, [2, 0], devices="cpu", on_error="keep", progress=False)
    if kind == "cached":
        return functools.lru_cache(maxsize=4)(lambda n: n + 1)
    if kind == "dispatching":
        describe = functools.singledispatch(lambda value: "something")
        describe.register(int, lambda value: "a number")
        return describe
    return isolate.current(), isolate.Device(0, "GPU-0", "card", 2, 1), isolate.Usage(3), isolate.device


def with_frameworks(kind):
    import keras
    import torch

    if kind == "tensors":
        whole = torch.arange(6.0)
        return whole, whole[2:4], torch.arange(100_000)[5:7]
    if kind in ("module", "scripted"):
        layer = torch.nn.Linear(2, 1)
        torch.nn.init.constant_(layer.weight, 2.0), torch.nn.init.constant_(layer.bias, 1.0)
        return layer if kind == "module" else torch.jit.trace(layer, torch.ones(2))
    if kind == "tensorflow":
        return keras.ops.ones(2)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    history = model.fit(np.ones((2, 2)), np.zeros(2), epochs=2, verbose=0)
    return model if kind == "model" else history


PLAIN = ["instance", "nested", "cached", "dispatching", "ours"]
WITH_FRAMEWORKS = ["tensors", "module", "scripted", "tensorflow", "model", "history"]
MIXED = [
    *(None, True, 1, 1.0, "é", b"\xff", 1, {"lr": 0.1, "layers": (64, 32)}, {3, "a"}, [1, [2.5]], range(3)),
    *(pathlib.PurePosixPath("a/b"), Colour.RED, Config(0.1), Score, activation, abs, np, np.float32, 1j),
    *(np.arange(3), np.float32(0.5), np.int64(7), collections.namedtuple("Point", "x y")(1, 2), slice(2)),
    *(functools.partial(activation, 2), isolate.Context(3), isolate.Device(0, "GPU-0", "card", 2, 1)),
    *(isolate.Results, isolate.Backend, isolate.Fault("hardware"), isolate.report),
]


def seeded_values():
    def draw(point):
        return isolate.current().seed, random.random(), np.random.rand()

    options = {"seed": 7, "devices": "cpu"}
    with isolate.Pool(**options) as pool:
        pooled = [pool.submit(draw, point).result() for point in MIXED[:8]]
    mapped = isolate.map(draw, MIXED, unpack=False, **options)
    return json.loads(json.dumps([mapped, pooled, isolate.launch(draw, 0, ranks=1, **options)]))


if __name__ == "__main__":
    results = isolate.map(plain, PLAIN, resume="plain.sqlite", devices="cpu")
    isolate.map(with_frameworks, WITH_FRAMEWORKS, resume="frameworks.sqlite", devices="cpu")
    pathlib.Path("results.pickle").write_bytes(pickle.dumps(results[1]))
    pathlib.Path("seeds.json").write_text(json.dumps(seeded_values()))
