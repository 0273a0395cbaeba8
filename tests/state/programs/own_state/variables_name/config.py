import os


def choose_strategy():
    return os.environ.get("CHOICE", "holdout")


STRATEGY = choose_strategy()
WHO = os.environ.get("RANK", "nobody")


def load(**values):
    globals().update(values)
