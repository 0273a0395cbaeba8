"""A random search with and without pruning, beside Ray Tune's ASHA: real training on two CPU slots.

Each way runs in a new interpreter, on the same points with the same seeds. Its time includes importing PyTorch,
but not starting Ray. `--replay` trains more points in full, and replays their curves under other settings.
"""

import argparse
import functools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import isolate
import ray_sandbox

POINTS, EPOCHS, SLOTS = 32, 27, 2
WAYS = {
    "unpruned": "isolate",
    "pruned": "isolate, prune=True",
    "ray": "Ray Tune, ASHA",
    "reuse": "Ray Tune, ASHA, reuse_actors",
}


def points(count):
    from scipy.stats import loguniform

    space = {
        "lr": loguniform(1e-4, 0.1),
        "decay": loguniform(1e-6, 1e-2),
        "optimizer": ["adam", "sgd"],
        "hidden": [32, 128, 256],
        "dropout": [0, 0.2, 0.5],
    }
    return isolate.sample(space, count)


def train(point, report=isolate.report):
    """An epoch is three passes over the 1,400 small images, so that a whole trial takes several seconds."""
    import torch
    from sklearn.datasets import load_digits
    from torch import nn

    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    hidden = point["hidden"]
    model = nn.Sequential(
        nn.Linear(64, hidden), nn.ReLU(), nn.Dropout(point["dropout"]), nn.Linear(hidden, 10)
    )
    kind = (
        torch.optim.Adam if point["optimizer"] == "adam" else functools.partial(torch.optim.SGD, momentum=0.9)
    )
    optimizer = kind(model.parameters(), point["lr"], weight_decay=point["decay"])
    for epoch in range(EPOCHS):
        model.train()
        for batch in (torch.randperm(3 * 1400) % 1400).split(8):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        report(epoch=epoch, error=(model.eval()(x[1400:]).argmax(1) != y[1400:]).float().mean().item())


def sweep(grid, prune):
    return isolate.map(
        train, grid, minimize="error", prune=prune, devices="cpu", n_jobs=SLOTS, progress=False
    )


def with_isolate(prune):
    grid, began = points(POINTS), time.perf_counter()
    results = sweep(grid, prune)
    return (
        time.perf_counter() - began,
        sum(len(trial.reports) for trial in results.trials),
        results.best().metrics["error"],
    )


def with_ray(reuse):
    from ray import tune

    def trainable(config):
        train(config["point"], lambda **metrics: tune.report(metrics))

    grid = points(POINTS)
    with ray_sandbox.cluster({"num_cpus": SLOTS}), tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        scheduler = tune.schedulers.ASHAScheduler(max_t=EPOCHS, grace_period=3, reduction_factor=3)
        settings = tune.TuneConfig(metric="error", mode="min", scheduler=scheduler, reuse_actors=reuse)
        run = tune.RunConfig(storage_path=folder, verbose=0)
        tuner = tune.Tuner(
            trainable, param_space={"point": tune.grid_search(grid)}, tune_config=settings, run_config=run
        )
        ends = [result.metrics for result in tuner.fit()]
        seconds = time.perf_counter() - began
    best = min(end["error"] for end in ends if end["training_iteration"] == EPOCHS)
    return seconds, sum(end["training_iteration"] for end in ends), best


def measure(way):
    with ray_sandbox.environment() as variables:
        command = ray_sandbox.command([sys.executable, __file__, f"--one={way}"])
        printed = subprocess.run(
            command, env=os.environ | variables, stdout=subprocess.PIPE, check=True
        ).stdout
    return json.loads(printed.splitlines()[-1])


def compare(ways, repeats):
    runs = [{way: measure(way) for way in ways} for _ in range(repeats)]  # in turns
    medians = {
        way: list(map(statistics.median, zip(*(run[way] for run in runs), strict=True))) for way in ways
    }
    print(f"{POINTS} points of {EPOCHS} epochs\n{'':30}  seconds  epochs  best error  prune=True takes")
    for way, (seconds, epochs, best) in medians.items():
        ratio = f"{medians['pruned'][0] / seconds:.2f}" if "pruned" in medians else ""
        print(f"{WAYS[way]:30}{seconds:9.1f}{epochs:8.0f}{best:12.3f}{ratio:>18}")


def replayed(curves, first, factor):
    """Return the share of the epochs that is trained, and how much worse the best error is."""
    from isolate._goal import Goal, GoalReport
    from isolate._integrations.optuna.pruning import Halving, Pruner

    pruner = Pruner(Goal("error", "min"), Halving(first, factor))
    waiting, running, epochs, finals = list(range(len(curves))), {}, 0, []
    while waiting or running:
        while waiting and len(running) < SLOTS:
            running[waiting.pop(0)] = 0
        for index in list(running):
            running[index] += 1
            epochs, error = epochs + 1, curves[index][running[index] - 1]
            is_pruned = pruner.is_behind(index, GoalReport(error, running[index], {}))
            if is_pruned or running[index] == EPOCHS:
                finals += [] if is_pruned else [error]
                pruner.ended(isolate.Trial(index, {}, pruned=is_pruned))
                del running[index]
    return epochs / EPOCHS / len(curves), min(finals) - min(curve[-1] for curve in curves)


def replay(searches=100):
    trials = sweep(points(2 * POINTS), prune=False).trials
    curves = [[report["error"] for report in trial.reports] for trial in trials]
    chosen = [random.Random(seed).sample(curves, POINTS) for seed in range(searches)]
    print(f"{searches} searches, each of {POINTS} of {len(curves)} curves")
    print("first  factor  epochs  mean loss  within 0.015")
    for factor in (3, 4):
        for first in (1, 2, 3, 4):
            shares, losses = zip(*(replayed(some, first, factor) for some in chosen), strict=True)
            near = sum(loss <= 0.015 for loss in losses) / searches
            print(
                f"{first:5}{factor:8}{statistics.mean(shares):8.2f}{statistics.mean(losses):11.4f}{near:14.0%}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--replay", action="store_true")
    parser.add_argument("--one", choices=WAYS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one in ("ray", "reuse"):
        print(json.dumps(with_ray(args.one == "reuse")))
    elif args.one:
        print(json.dumps(with_isolate(args.one == "pruned")))
    elif args.replay:
        replay()
    else:
        compare(args.ways, args.repeats)
