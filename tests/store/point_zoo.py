"""Everyday points, all different. `python point_zoo.py GROUP` prints their keys, as another process sees them."""

import argparse
import array
import cmath
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import json
import math
import operator
import pathlib
import random
import re
import sys
import types
import uuid

import numpy as np
import pandas as pd

from isolate._api.options import Options
from isolate._backend import known_backends
from isolate._store.inputs.fingerprint import fingerprint
from isolate._store.inputs.points import Points


@dataclasses.dataclass
class Config:
    lr: float
    dtype: str = "float32"


class Node:
    def __init__(self, label):
        self.label, self.links = label, []


def scaled(factor):
    @functools.wraps(abs)
    def wrapper(x):
        return abs(x) * factor

    return wrapper


def model_class(width):
    class Model:
        size = width

    return Model


def nest(value, depth):
    for _ in range(depth):
        value = [value]
    return value


def ring(back):
    outer = [[[]]]
    outer[0][0].append([outer, outer[0]][back])
    return outer


def clique(label):
    nodes = [Node(n) for n in (*range(30), label)]
    for node in nodes:
        node.links += nodes
    return nodes[0]


def defined(source, module="__main__"):
    exec(f"import collections, enum\n{source}", namespace := {"__name__": module})
    return namespace["it"]


def plain():
    """Return points that never share a seed, and twins: those that may, in different sweeps."""
    flags = enum.IntFlag("flags", "A B")
    apart = [
        *(None, True, 1, 1.0, -0.0, 0.0, "1", b"1", 1j, math.nan, 10**5000, [], [[]], {"a", "b", "c"}),
        *(Config(0.1), Config(0.2), Config(0.1, "float16"), argparse.Namespace(dtype="a", n=1)),
        *(types.SimpleNamespace(dtype="a", n=n) for n in (1, 2)),
        *(re.compile("a"), re.compile("b"), re.compile("a", re.I), flags(8), flags(16)),
        *(scaled(2), scaled(3), functools.lru_cache(scaled(2)), functools.lru_cache(scaled(3))),
        *(model_class(1), model_class(2), model_class(1)(), model_class(2)()),
        *(type("Made", (), {"n": n}) for n in (1, 2)),
        *(defined(f"def it(x): return x + {n}") for n in (1, 2)),
        *(defined(f"def helper(): return {n}\ndef it(): return helper()") for n in (1, 2)),
        *(defined(f"class it:\n def f(self): return {n}") for n in (1, 2)),
        *(nest(1, 70), nest(2, 70), nest(1, 5000), nest(2, 5000), ring(0), ring(1), clique("a"), clique("b")),
        *(collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1), {"a": 1, "b": 2}),
        *(collections.deque([1]), collections.deque([1], 5), array.array("i", [1]), array.array("f", [1])),
        *(decimal.Decimal("0.1"), fractions.Fraction(1, 10), uuid.UUID(int=1), pathlib.Path("a")),
        *(datetime.date(2020, 1, 1), datetime.timedelta(1), range(3), slice(3), list[int], list[str]),
        *(operator.itemgetter(0), operator.itemgetter(1), "a".join, "b".join, random.random, np.random.rand),
        *(functools.partial(pow, 2), functools.partial(pow, exp=2), random.Random(1), random.Random(2)),
        *(np.zeros(2), np.zeros(2, "f4"), np.zeros((2, 1)), np.zeros(0), np.array(["a", None]), np.sin),
        *(np.zeros(2, np.dtype("i1,f8", align=True)), np.longdouble(2), np.longdouble(3), np.dtype("f4")),
        *(np.timedelta64(5, "ns"), np.timedelta64(5, "D"), np.array(["2020"], "M8[D]")),
        *(np.random.default_rng(1), np.random.default_rng(2), np.ma.array([1], mask=[1])),
        *(pd.DataFrame({"y": [1, 2]}), pd.DataFrame({"y": [5, 5]}), pd.DataFrame({"z": [1, 2]})),
        *(pd.DataFrame({"y": ["a"]}), pd.DataFrame({"y": ["b"]}), pd.DataFrame({"dtype": [1]})),
        *(pd.Series([1]), pd.Series([2]), pd.Series([1], ["k"]), pd.Series([1], name="n")),
        *(pd.Categorical(["a"], ["a", "b"]), pd.Categorical(["a"], ["a", "c"]), pd.Timestamp("2020")),
        *(pd.date_range("2020", periods=2), pd.date_range("2020", periods=2, tz="UTC")),
        *(pd.array([1, None]), pd.array([2, None]), pd.MultiIndex.from_tuples([(1, 2)])),
    ]
    twins = [
        *(
            (),
            {},
            set(),
            frozenset(),
            np.int64(1),
            np.float32(1),
            np.float64(1),
            np.array(1),
            bytearray(b"1"),
        ),
        *(math.sqrt, cmath.sqrt, np.sqrt, "sqrt", math, "math", types.MappingProxyType({"a": 1, "b": 2})),
        *(collections.defaultdict(list), collections.defaultdict(int), collections.Counter(a=1, b=2)),
        *(defined("class E(enum.Enum): A = 1\nit = E.A", module) for module in "pq"),
        *(defined("it = collections.namedtuple('P', 'x')(1)", module) for module in "pq"),
        *(defined(f"SIZES = [{n}]\nit = lambda: SIZES") for n in (1, 2)),
    ]
    return apart, twins


def science():
    from scipy import sparse, stats
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.model_selection import KFold
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import SVC

    apart = [
        *(
            stats.norm(0, 1),
            stats.norm(0, 2),
            stats.uniform(0, 1),
            stats.loguniform(1, 2),
            stats.randint(1, 3),
        ),
        *(stats.multivariate_normal([0, 0]), stats.multivariate_normal([0, 1]), stats.norm),
        *(sparse.csr_matrix([[0, 1]]), sparse.csr_matrix([[1, 0]]), sparse.csc_matrix([[0, 1]])),
        *(TfidfVectorizer(max_features=n) for n in (1, 2)),
        *(TfidfVectorizer().fit([text]) for text in ("one two three", "four five")),
        *(make_pipeline(TfidfVectorizer(), SVC(C=c)) for c in (1, 2)),
        *(KFold(2), KFold(3), SVC, SVC(), SVC().fit([[0], [1]], [0, 1])),
    ]
    return apart, []


def torch_values():
    import torch
    from torch import nn

    def linear(seed):
        torch.manual_seed(seed)
        return nn.Linear(2, 2)

    steps = [("a", nn.ReLU()), ("b", nn.Tanh())]
    apart = [
        *(torch.ones(2, dtype=kind) for kind in (torch.float32, torch.float64, torch.bfloat16, torch.int8)),
        *(linear(0), linear(1), linear(0).double(), linear(0).bfloat16(), nn.Dropout(0.1), nn.Dropout(0.2)),
        *(torch.eye(2).to_sparse(), torch.eye(3).to_sparse(), torch.float16, torch.device("cpu")),
        *(nn.Sequential(collections.OrderedDict(steps)), torch.optim.Adam, torch.relu, nn.functional.gelu),
        *(torch.Generator().manual_seed(1), torch.Generator().manual_seed(2), torch.tensor(1.0)),
    ]
    twins = [
        *(torch.tensor(1.0).double(), torch.ones(2, requires_grad=True), nn.Parameter(torch.ones(2))),
        nn.Sequential(collections.OrderedDict(steps[::-1])),
    ]
    return apart, twins


def keras_values():
    import keras
    from keras import layers, optimizers

    def model(units, fill="ones"):
        inputs = keras.Input((2,))
        return keras.Model(inputs, layers.Dense(units, kernel_initializer=fill)(inputs))

    for _ in range(random.randrange(1, 9)):  # automatic names count what was made before
        model(1), optimizers.Adam(), layers.Dropout(0.1)
    apart = [
        *(optimizers.Adam(0.1), optimizers.Adam(0.2), optimizers.SGD(0.1), layers.Dense(1), layers.Dense(2)),
        *(
            layers.Dropout(0.1),
            layers.Dropout(0.2),
            layers.Activation(scaled(2)),
            layers.Activation(scaled(3)),
        ),
        *(keras.losses.Huber(1.0), keras.losses.Huber(2.0), keras.metrics.AUC(), keras.regularizers.L2(0.1)),
        *(
            keras.initializers.HeNormal(),
            keras.initializers.HeNormal(1),
            model(1),
            model(2),
            model(1, "zeros"),
        ),
    ]
    return apart, []


if __name__ == "__main__":
    apart, twins = globals()[sys.argv[1]]()
    backends = list(known_backends().values())
    keys = [fingerprint(point, backends) for point in (*apart, *twins)]
    seeds = [Points(Options(seed=0), backends).seed(point) for point in apart]
    print(json.dumps([keys, seeds]))
