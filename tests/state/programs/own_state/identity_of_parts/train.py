"""Parts of a module's objects keep their identity at any depth."""

from runner import run, tell

import model

AUTO = object()
opt, weights = model.same["stages"][0]["opt"], model.drawn.layers[0][0]


def trial(point):
    opt["lr"] = weights[0] = 5
    return [opt["lr"], weights[0], model.same["stages"][0]["opt"]["lr"], model.drawn.layers, point is AUTO]


tell(run(trial, [AUTO]))
