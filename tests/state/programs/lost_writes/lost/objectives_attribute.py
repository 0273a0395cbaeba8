"""An objective sets an attribute of its own."""

from runner import run


class Objective:
    def __call__(self, n):
        self.last = n


f = Objective()
run(f, [0, 1])
print(f.last)
