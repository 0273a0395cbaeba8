"""Python's own settings arrive."""

import decimal
import logging
import multiprocessing
import warnings

from runner import run, tell

import lib

warnings.filterwarnings("error", category=lib.Slow)
warnings.filterwarnings("ignore", "harmless")
logging.getLogger("lib").setLevel(40)
decimal.getcontext().prec = 3
multiprocessing.set_start_method("spawn")


def trial(text):
    import lib

    try:
        warnings.warn(text, lib.Slow, stacklevel=1)
    except lib.Slow:
        return "rejected"
    return [logging.getLogger("lib").level, str(decimal.Decimal(1) / 3), multiprocessing.get_start_method()]


tell(run(trial, ["diverged", "harmless"]))
