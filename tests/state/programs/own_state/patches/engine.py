def step(x):
    return x + 1


def go(x):
    return step(x)


class Net:
    def size(self):
        return 1
