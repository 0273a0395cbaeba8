"""What the benchmarks run. Imports are inside the functions, which is every tool's best case."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

IMPORTS = {"torch_digits": ["torch", "torch._dynamo", "sklearn.datasets"], "keras_digits": ["keras"]}
DATA = None  # for a probe to fill


def empty(point):
    return point


def torch_digits(epochs):
    import torch
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        for batch in torch.randperm(1400).split(64):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
    return (model(x[1400:]).argmax(1) == y[1400:]).float().mean().item()


def keras_digits(epochs):
    import keras
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    x = (images / 16).astype("float32")
    model = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    model.fit(x[:1400], labels[:1400], batch_size=64, epochs=epochs, verbose=0)
    return float((model(x[1400:]).numpy().argmax(1) == labels[1400:]).mean())


def cross_validate(regularization):
    from sklearn.datasets import load_digits
    from sklearn.model_selection import cross_val_score
    from sklearn.svm import SVC

    return float(cross_val_score(SVC(C=regularization), *load_digits(return_X_y=True), cv=5).mean())


def epochs_for_a_second(workload):
    from statistics import median

    def seconds(epochs):
        began = time.perf_counter()
        workload(epochs)
        return time.perf_counter() - began

    seconds(1)
    # Over several seconds, since a shared machine's speed changes from one to the next.
    rounds = [(seconds(2), seconds(32)) for _ in range(9)]
    short, long = map(median, zip(*rounds, strict=True))
    return max(1, round(2 + (1 - short) * 30 / (long - short)))


def project_module(number):
    """The text of one module of a project: ten constants, a dict, a logger, two classes and ten functions."""
    lines = [
        "import logging, os",
        "log = logging.getLogger(__name__)",
        "SETTINGS = {'depth': 1, 'sizes': [8, 4]}",
    ]
    lines += [f"LIMIT_{n} = {n}" for n in range(10)]
    lines += [
        f"def step_{n}(x, scale=2):\n    return [x * scale + LIMIT_{n} for _ in range(2)]" for n in range(9)
    ]
    methods = "    def __init__(self, w=3):\n        self.w = w\n    def run(self):\n        return step_0(1)"
    lines += [f"class Part{n}:\n    size = {n}\n{methods}" for n in range(2)]
    lines += [f"import part{number // 2}, part{number - 1}"] if number else []
    depth = f"part{number // 2}.depth(x)" if number else "SETTINGS['depth']"
    return "\n".join([*lines, f"def depth(x):\n    return {depth}"])


def anonymous_mib():
    """This process's share of the memory that has been written, as against mapped from a file."""
    return int(Path("/proc/self/smaps_rollup").read_text().split("Pss_Anon:")[1].split()[0]) / 1024


FAULTS = {
    "raise": lambda: 1 / 0,
    "sys.exit": lambda: sys.exit(1),
    "os._exit(0)": lambda: os._exit(0),
    "segfault": lambda: ctypes.string_at(0),
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGSTOP": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "hang": lambda: [ctypes.PyDLL(None).sleep(1000) for _ in range(1000)],  # PyDLL keeps the GIL
}


def strike(fault):
    FAULTS[fault]()


class WhenLoaded:
    def __init__(self, fault):
        self.fault = fault

    def __reduce__(self):
        return strike, (self.fault,)


class WhenReturned(WhenLoaded):
    def __reduce__(self):
        strike(self.fault)


def faulty(point):
    if not isinstance(point, tuple):
        time.sleep(0.05)
        return point
    stage, fault = point
    return strike(fault) if stage == "running" else WhenReturned(fault)
