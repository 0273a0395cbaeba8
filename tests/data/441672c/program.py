"""The program behind the files in this folder. Commit 441672c wrote them: `python program.py`.

`runs` is a sweep's record of format 1, whose last call was killed. `sweep.db` is a resume file of format 2.
Their values and their points hold no code, so they load on every supported Python.
"""

import dataclasses
import os
import pathlib
import pickle
import signal
import socket
import time

import isolate

GRID = {"lr": [0.1, 0.2, 0.3, 0.4, 0.5], "shape": [(2, 3)]}


@dataclasses.dataclass
class Score:
    accuracy: float


def train(lr, shape, scale):
    last = isolate.current().directory / "last.txt"
    went_on = last.exists()
    last.write_text("1")
    isolate.report(loss=lr)
    if "WRITING" in os.environ and lr == 0.3:
        raise ValueError("diverged")
    if "WRITING" in os.environ and lr == 0.4:
        time.sleep(1)  # for its report to be saved
        os.kill(int(os.environ["WRITING"]), signal.SIGKILL)
        time.sleep(60)
    return {"score": Score(scale * lr), "seed": isolate.current().seed, "went_on": went_on}


def sweep(grid, scale=1, **where):
    return isolate.map(train, grid, fixed={"scale": scale}, seed=7, n_jobs=1, on_error="keep", **where)


if __name__ == "__main__":
    socket.gethostname = lambda: "host"
    os.environ["WRITING"] = str(os.getpid())
    results = sweep(GRID | {"lr": [0.1, 0.2, 0.2, 0.3]}, resume="sweep.db")
    pathlib.Path("results.pickle").write_bytes(pickle.dumps(results))
    sweep(GRID | {"lr": [0.1]}, scale=10, directory="runs")  # the next call leaves it outdated
    sweep(GRID, directory="runs")
