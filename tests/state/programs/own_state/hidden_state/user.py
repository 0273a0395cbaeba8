from parts import settings


def epochs():
    return settings("a", kind=1).epochs
