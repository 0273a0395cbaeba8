import decimal

import numpy

import config
from config import CFG, table

STEPS = 10 * config.EPOCHS
EXTRA = table.get("extra")
THIRD, ON_DIVIDING = str(decimal.Decimal(1) / 3), numpy.geterr()["divide"]


class Net:
    layers = CFG.depth


def train(_, epochs=config.EPOCHS, *, size=table["width"]):
    return [STEPS, EXTRA, Net.layers, epochs, size, len(THIRD), ON_DIVIDING, config.EPOCHS]
