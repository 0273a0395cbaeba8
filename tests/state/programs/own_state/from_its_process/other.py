from where import RANK


def rank(default=RANK):
    return [RANK, default]
