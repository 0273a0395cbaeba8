"""`isolate run --search`, and `isolate results`."""

import csv
import io
import json
import os
import signal
import subprocess
import sys

import optuna
import pytest

import isolate
from support import Script, wait_for

TRAIN = """
import argparse, math, os, signal, sys, time
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--hidden", type=int)
args = parser.parse_args()
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("told to stop")))
with open("starts", "a") as starts:
    starts.write(f"{args.lr}\\n")
while os.path.exists("hold") and os.path.getsize("starts") > 120:
    os.makedirs("held", exist_ok=True)
    time.sleep(0.05)
for epoch in range(7):
    print("val loss", abs(math.log10(args.lr) + 2) + 1 / args.hidden + 1 / (epoch + 1), flush=True)
    time.sleep(0.03)
"""
SEARCH = [
    "--search",
    "lr=loguniform(1e-4,1e-1)",
    "--search",
    "hidden=64,256",
    "--metric",
    r"loss=val loss (\S+)",
]
COMMAND = ["--", sys.executable, "train.py", "--lr", "{lr}", "--hidden", "{hidden}"]


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(TRAIN)
    monkeypatch.chdir(tmp_path)


def cli(*words, code=0, **variables):
    ended = subprocess.run(
        [sys.executable, "-m", "isolate", *words], capture_output=True, text=True, env=os.environ | variables
    )
    assert ended.returncode == code, ended.stdout + ended.stderr
    return ended.stdout if code == 0 else ended.stderr


def test_samples_multiply_with_the_grid_and_grow_at_the_end():
    def lines(trials):
        search = ["--search", "a=uniform(-1, 1)", "--search", "b=randint(1,2)", "--grid", "seed=1,2"]
        return cli(
            "run", *search, "--trials", trials, "--dry-run", "--", "echo", "{a}", "{b}", "{seed}"
        ).splitlines()

    few, many = lines("2"), [line.split()[1:] for line in lines("20")]
    assert [line.split()[1:] for line in few] == many[:4] and many[0][:2] == many[1][:2] != many[2][:2]
    assert {b for _, b, _ in many} == {"1", "2"} and all(-1 <= float(a) <= 1 for a, _, _ in many)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--search x=loguniform(-4,-1) --trials 1", "above 0"),
        ("--search x=log_uniform(1,2) --trials 1", "Did you mean 'loguniform'"),
        ("--search x=uniform(2,1) --trials 1", "lower end comes first"),
        ("--search x=randint(1,2.5) --trials 1", "two whole numbers"),
        ("--search x=uniform(1,2 --trials 1", "two numbers"),
        ("--search x=0.1:0.5 --trials 1", "the text '0.1:0.5' in every trial"),
        ("--search x=1,2", "needs --trials"),
        ("--grid x=1,2 --trials 2", "belong to --search"),
        ("--search x=1,2 --grid x=3 --trials 2", "both in --search and in --grid"),
        ("--search x=1,2 --trials 2 --sampler tpe", "needs a goal"),
        ("--search x=1,2 --grid y=1 --trials 2 --sampler tpe --minimize a", "takes no --grid"),
        ("--grid x=1 --prune", "--minimize val_loss"),
        ("--grid x=1 --metric loss=. --minimize los", "Did you mean 'loss'"),
    ],
)
def test_a_bad_search_is_refused_before_anything_runs(flags, words):
    assert words in cli("run", *flags.split(), "--", "echo", "{x}", code=2)


def test_tpe_with_pruning_is_killed_and_resumed(tmp_path):
    line = [
        "run",
        *SEARCH,
        "--sampler",
        "tpe",
        "--prune",
        "--minimize",
        "loss",
        "--directory",
        "runs",
        "--n-jobs",
        "2",
    ]
    (tmp_path / "hold").touch()
    first = Script(
        [sys.executable, "-m", "isolate", *line, "--trials", "14", *COMMAND], tmp_path, os.environ, "first"
    )
    try:
        wait_for(lambda: (tmp_path / "held").exists() and len(isolate.load("runs").trials) > 6)
        first.process.kill()
        first.finish(-signal.SIGKILL)
    finally:
        first.kill()
    finished = [trial.params["lr"] for trial in isolate.load("runs").trials if trial.ok]
    (tmp_path / "hold").unlink()
    status = json.loads(cli(*line, "--trials", "16", "--json", *COMMAND))
    starts = list(map(float, (tmp_path / "starts").read_text().split()))
    assert finished and all(starts.count(lr) == 1 for lr in finished) and len(set(starts)) == 16
    results = isolate.load("runs")
    assert status["counts"]["ok"] == len(results) == 16 and status["best"] == results.best().index
    logs = [(trial.directory / "trial.log").read_text() for trial in results.trials if trial.pruned]
    assert len(logs) > 3 and any("told to stop" in log for log in logs)
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("runs/optuna.log"))
    study = optuna.load_study(study_name=None, storage=storage)
    assert len(study.trials) == 16 and study.best_params == results.best().params


@pytest.fixture
def record():
    def train(lr, seed, data):
        if (lr, seed) == (0.3, 1):
            raise ValueError("=boom")
        isolate.report(loss=abs(lr - 0.2) + seed / 100, accuracy=lr)

    data = ["=HYPERLINK(1)", "/a/very/long/path/to/the/data/that/differs/only/at/its/end/fold"]
    grid = {"lr": [0.1, 0.2, 0.3], "seed": [0, 1], "data": [data[0], f"{data[1]}1", f"{data[1]}2"]}
    isolate.map(train, grid, minimize="loss", directory="runs", on_error="keep", progress=False, reuse=True)


@pytest.mark.usefixtures("record")
def test_results_and_status_show_the_best_and_the_failures_in_80_columns():
    table, _, rest = cli("results", "runs", COLUMNS="80").partition("\n\n")
    rows = [line.split() for line in table.splitlines()]
    assert max(map(len, table.splitlines())) <= 80 and rows[0][:5] == ["trial", "lr", "seed", "data", "loss"]
    assert [row[0] for row in rows[1:4]] == ["6", "7", "8"] and rows[2][3] != rows[3][3]
    assert "18 trials: 15 ok, 3 failed" in rest and "Trials 15, 16, 17 raised ValueError" in rest
    assert cli("results", "runs", "--maximize", "accuracy", "--top", "1").splitlines()[1].split()[:2] == [
        "12",
        "0.3",
    ]
    assert "Did you mean 'accuracy'" in cli("results", "runs", "--maximize", "acuracy", code=1)
    status = cli("status", "runs")
    assert "Best: trial 6, loss=0" in status and "\n6 " in status


@pytest.mark.usefixtures("record")
def test_csv_has_exact_numbers_and_no_formula():
    rows = list(csv.DictReader(io.StringIO(cli("results", "--csv", "runs"))))
    assert [rows[0][name] for name in ("trial", "lr", "data", "state")] == [
        "6",
        "0.2",
        "'=HYPERLINK(1)",
        "ok",
    ]
    assert len(rows) == 18 and repr(abs(0.3 - 0.2)) in [row["loss"] for row in rows]
    cli("results", "runs", "--mean-over", "seed,data", "--csv", "means.csv")
    with open("means.csv", encoding="utf-8-sig") as file:
        assert [(row["lr"], row["count"]) for row in csv.DictReader(file)] == [
            ("0.2", "6"),
            ("0.3", "3"),
            ("0.1", "6"),
        ]


def test_a_misspelt_goal_is_refused_for_a_script_that_cannot_report_it():
    assert "Did you mean 'loss'" in cli(
        "run", *SEARCH, "--trials", "1", "--minimize", "los", *COMMAND, code=2
    )
