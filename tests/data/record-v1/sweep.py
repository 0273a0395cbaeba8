"""Wrote this folder, in format 1: `python sweep.py`, run inside it."""

import contextlib
import os
import socket

import isolate

socket.gethostname = lambda: "host"


def train(lr, shape):
    isolate.report(loss=lr)
    if lr == 0.2 and isolate.current().attempt == 1:
        os._exit(1)
    if lr == 0.3:
        raise ValueError("diverged")
    return {"score": 2 * lr}


grid = {"lr": [0.1, 0.2, 0.3, 0.4], "shape": [(2, 3)]}
with contextlib.suppress(isolate.SweepError):
    isolate.map(train, grid, directory=".", n_jobs=1, retries=1, on_error="stop")
