LR = 0


def read():
    return LR
