"""Putting the environment back is no attempt to change the GPU."""

import os

from runner import run, tell


def trial(_):
    saved = os.environ.copy()
    os.environ.clear()
    os.environ.update(saved)
    return os.environ == saved


tell(run(trial, [0]))
