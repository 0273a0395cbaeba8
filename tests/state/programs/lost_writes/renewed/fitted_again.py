"""The caller fits the model again before it reads the weights."""

from runner import run, tell


class Model:
    def fit(self, n):
        self.weights = [n]


model = Model()


def f(n):
    model.fit(n)


run(f, [2, 3])
model.fit(1)
tell(model.weights)
