"""Optuna trials per minute on a small PyTorch model: isolate, `n_jobs`, and Optuna's process recipe.

Each way runs as a script of its own, timed from the creation of the study to its end. The script's
own imports are not counted; starting workers is. A second table leaves out each slot's first
trial, and with it the start-up, which a long study pays only once.

Every trial does the same work whatever its parameters, and none is pruned, so that a luckier sampler
cannot look faster. Every way gets the first GPU if there is one.

isolate runs with its defaults, and "recipe" is Optuna's tutorial as written: a Pool on a journal file.
The other peers are tuned, with OMP_NUM_THREADS set to cores / jobs.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time

import optuna
import torch
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from torch import nn

import isolate

WAYS = {
    "isolate": "isolate.optimize",
    "reuse": "isolate.optimize, reuse=True",
    "recipe": "process recipe, as written",
    "threads": "n_jobs, tuned",
    "fork": "recipe, tuned: journal, fork",
    "spawn": "recipe, tuned: journal, spawn",
    "sqlite": "recipe, tuned: SQLite, fork",
}
TUNED = ("threads", "fork", "spawn", "sqlite")
PEERS = ("recipe", *TUNED)
optuna.logging.set_verbosity(optuna.logging.WARNING)


def objective(trial):
    device = os.environ["BENCHMARK_DEVICE"]
    x = torch.randn(1024, 64, device=device)
    y = x[:, :10].argmax(1)
    dropout = nn.Dropout(trial.suggest_float("dropout", 0.05, 0.5))
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), dropout, nn.Linear(64, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=trial.suggest_float("lr", 1e-4, 1e-2, log=True))
    for epoch in range(int(os.environ["BENCHMARK_EPOCHS"])):
        for inputs, targets in zip(x.split(32), y.split(32), strict=True):
            loss = nn.functional.cross_entropy(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        trial.report(loss.item(), epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return loss.item()


def open_study(way, folder):
    storage = None
    if way == "sqlite":
        storage = f"sqlite:///{folder}/study.db"
    elif way in ("recipe", "fork", "spawn"):
        storage = JournalStorage(JournalFileBackend(f"{folder}/journal.log"))
    pruner = optuna.pruners.NopPruner()
    return optuna.create_study(study_name="benchmark", storage=storage, pruner=pruner, load_if_exists=True)


def work(way, folder, trials):
    open_study(way, folder).optimize(objective, n_trials=trials)


def measure(way, trials, jobs):
    """Return one study's trials per minute: in all, and after the start-up."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        study = open_study(way, folder)
        if way == "threads":
            study.optimize(objective, n_trials=trials, n_jobs=jobs)
        elif way in PEERS:
            with multiprocessing.get_context("spawn" if way == "spawn" else "fork").Pool(jobs) as pool:
                pool.starmap(work, [(way, folder, len(range(job, trials, jobs))) for job in range(jobs)])
        else:
            devices = "cpu" if os.environ["BENCHMARK_DEVICE"] == "cpu" else [0]
            options = {"devices": devices, "n_jobs": jobs, "reuse": way == "reuse", "progress": False}
            isolate.optimize(study, objective, trials, **options)
        seconds = time.perf_counter() - began
        assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * trials
        ends = sorted(trial.datetime_complete.timestamp() for trial in study.trials)
    return 60 * trials / seconds, 60 * (trials - jobs) / (ends[-1] - ends[jobs - 1])


def show(title, rates):
    medians = {way: statistics.median(found) for way, found in rates.items()}
    peers = [way for way in PEERS if way in medians]
    print(f"\n{title:32}{'trials/min':>11}{'range':>13}" + "".join(f"{'vs ' + peer:>12}" for peer in peers))
    for way, median in medians.items():
        spread = f"{min(rates[way]):.0f}-{max(rates[way]):.0f}"
        ratios = "".join(f"{median / medians[peer]:>11.2f}x" for peer in peers)
        print(f"{WAYS[way]:32}{median:>11.1f}{spread:>13}{ratios}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=15, help="32 steps each")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--one", choices=WAYS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.trials <= args.jobs:
        parser.error("--trials must be more than --jobs")
    if args.one:
        print(*measure(args.one, args.trials, args.jobs))
        return

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    plain = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    plain |= {"BENCHMARK_DEVICE": isolate.device(), "BENCHMARK_EPOCHS": str(args.epochs)}
    tuned = plain | {"OMP_NUM_THREADS": str(max(1, cores // args.jobs))}
    rates = {way: [] for way in args.ways}
    for _ in range(args.repeats):
        for way in args.ways:  # in turns, so that a change in load affects all alike
            command = [
                sys.executable,
                __file__,
                f"--one={way}",
                f"--trials={args.trials}",
                f"--jobs={args.jobs}",
            ]
            environment = tuned if way in TUNED else plain
            printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
            rates[way].append([float(word) for word in printed.split()[-2:]])

    print(f"{args.trials} trials of {32 * args.epochs} steps, {args.jobs} at once, on {isolate.device()}")
    for column, title in enumerate(["The whole study", "After the start-up"]):
        show(title, {way: [run[column] for run in runs] for way, runs in rates.items()})


if __name__ == "__main__":  # for the spawn recipe, which imports this file
    main()
