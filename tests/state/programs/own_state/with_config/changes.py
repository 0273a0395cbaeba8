"""Changes to modules, classes and objects arrive."""

from runner import run, tell

import config

config.EPOCHS = 2
import engine
from config import CFG, cfg, guarded

config.load(EPOCHS=3, ADDED="new")
config.LAYERS.append(4)
cfg.depth, CFG.folds, guarded.size, optim = 4, 5, 6, cfg.optim


def trial(lr):
    optim["lr"] = lr
    return [*engine.read(), config.ADDED, config.LAYERS, config.guarded.size, cfg is config.cfg]


tell(run(trial, [7, 8]))
