"""An objective keeps its model, and the caller reads it."""

from runner import run


class Objective:
    def __init__(self):
        self.net = None

    def __call__(self, n):
        self.net = [n]
        return self.net[0]


f = Objective()
run(f, [0, 1])
print(f.net)
