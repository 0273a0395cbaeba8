import config
from config import EPOCHS, cfg


def read(at_import=config.EPOCHS, bag=cfg):
    return [EPOCHS, at_import, config.EPOCHS, bag.depth, cfg.optim["lr"], config.CFG.folds]
