"""A callback changes what the objective reads."""

import os

import isolate

import optuna

limit = value = 0


def objective(trial):
    return limit + trial.study.trials[0].number


def tighten(study, trial):
    global limit, number
    limit = number = 1


number = 0
if os.environ.get("WAYS") != "loop":
    isolate.optimize(optuna.create_study(), objective, 2, callbacks=[tighten], n_jobs=1, devices="cpu")
