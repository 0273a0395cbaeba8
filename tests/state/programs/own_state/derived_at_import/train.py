"""What a module worked out at its import does not follow settings that were changed afterwards."""

import decimal

import numpy
from runner import run, tell

import config
import trainer

config.EPOCHS = 7
config.CFG.depth = 2
config.table.update(width=256, extra=1)
decimal.getcontext().prec = 5
numpy.seterr(divide="raise")

tell(run(trainer.train, [0]))
