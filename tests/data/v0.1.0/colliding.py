"""The program behind colliding.sqlite. Version 0.1.0 wrote it, with one key for several of these points."""

import dataclasses
import re

import numpy  # noqa: F401 - with it, whatever had a dtype was taken for an array

import isolate


@dataclasses.dataclass
class Config:
    lr: float
    dtype: str = "float32"


def describe(point):
    return f"{type(point).__name__} {getattr(point, 'lr', getattr(point, 'pattern', point))}"


POINTS = [Config(0.1), Config(0.2), re.compile("a"), re.compile("b"), [1, 2], (1, 2), 3, 3, {"b": 1, "a": 2}]

if __name__ == "__main__":
    isolate.map(describe, POINTS, resume="colliding.sqlite", unpack=False, devices="cpu")
