"""Trials fit a library's model, and the caller uses it."""

from runner import run

import lib

model = lib.Model()
run(lambda n: model.fit(n), [1, 2])
print(model.weights)
