"""A script that seeds itself gets the same sweep on every run."""

import random

from runner import run, tell

import numpy


def draw(_):
    return utils.nothing() or [random.random(), numpy.random.rand(), hash("text")]


import utils

tell([run(draw, [0, 0]), run(draw, [0, 0], preload=False)])
