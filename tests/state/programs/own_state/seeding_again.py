"""Seeding again repeats a sweep, and a retry draws anew."""

import random
from pathlib import Path

import isolate
from runner import run, tell


def draw(_):
    return random.random()


def experiment():
    random.seed(0)
    return [run(draw, [0]) for _ in range(2)]


def study():
    random.seed(0)
    return run(draw, [0])


def unlucky(_):
    Path("draws").open("a").write(f"{random.random()} ")  # noqa: SIM115
    assert isolate.current().attempt == 2


drawn = [study(), study()]
for _ in range(2):
    random.seed(1)
    drawn.append(run(draw, [0]))
run(unlucky, [0], retries=1)
tell([drawn[0] == drawn[1], drawn[2] == drawn[3], len({*sum(experiment(), [])})])  # noqa: RUF017
tell(len(set(Path("draws").read_text().split())))
