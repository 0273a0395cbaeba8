import __main__


def read():
    return __main__.LIMIT
