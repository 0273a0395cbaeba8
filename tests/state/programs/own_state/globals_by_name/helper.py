import __main__


def read():
    return __main__.LIMIT


def look_up(name):
    return getattr(__main__, name, 0)
