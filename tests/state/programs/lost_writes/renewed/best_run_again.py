"""The caller runs the best point again before it reads the model."""

from runner import run, tell


def f(n):
    global model
    model = [n]


run(f, [2, 3])
f(1)
tell(model)
