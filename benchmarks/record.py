"""What `directory=`, `report` and `isolate status` cost, each beside its target and a peer from the same run.

Exits with 1 if a target is missed. `--scale 0.01` tries it quickly.
"""

import argparse
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import isolate

QUIET = {"devices": "cpu", "progress": False}


def train(number, reports):
    for step in range(reports):
        isolate.report(step=step, loss=1 / (1 + step + number), accuracy=step / reports)
    return number


def caller_seconds(trials, directory):
    """CPU seconds of all the caller's threads, for each trial."""
    isolate.map(train, [0], fixed={"reports": 1}, directory=directory and f"{directory}-warm", **QUIET)
    began = time.process_time()
    results = isolate.map(train, range(trials), fixed={"reports": 100}, directory=directory, **QUIET)
    seconds = time.process_time() - began
    assert {len(trial.reports) for trial in results.trials} == {100}
    return seconds / trials


def peak_mib(trials, reports, directory):
    results = isolate.map(train, range(trials), fixed={"reports": reports}, directory=directory, **QUIET)
    assert all(trial.metrics["step"] == reports - 1 for trial in results.trials)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def fill(trials, directory):
    grid = [{"number": number, "reports": 3} for number in range(trials)]
    isolate.map(train, grid, directory=directory, reuse=True, **QUIET)


def apart(function, *args):
    """Call it in a new interpreter, whose memory and CPU time are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def timed(*command):
    began = time.perf_counter()
    output = subprocess.run([sys.executable, *command], check=True, capture_output=True, text=True).stdout
    return time.perf_counter() - began, output


def show(what, figure, target, unit, peer_name, peer):
    verdict = "met" if figure < target else "MISSED"
    print(
        f"{what}: {figure:.3g} {unit} (under {target}: {verdict}); {figure / peer:.2f} times {peer_name}",
        flush=True,
    )
    return figure < target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    scale = parser.parse_args().scale
    met = []
    with tempfile.TemporaryDirectory() as root:
        os.environ["ISOLATE_STATE_DIR"] = f"{root}/state"
        trials = max(int(300 * scale), 2)
        plain, recorded = (1000 * apart(caller_seconds, trials, folder) for folder in (None, f"{root}/cpu"))
        what = "The caller's CPU for a trial of 100 reports"
        met.append(show(what, recorded, 20, "ms", "as much as without directory=", plain))

        idle = apart(peak_mib, 1, 1, f"{root}/idle")
        for trials in (1, 100, 1000):
            reports = max(int(1_000_000 * scale / trials), 1)
            peak = apart(peak_mib, trials, reports, f"{root}/memory-{trials}")
            what = f"The caller's peak memory for {trials:,} x {reports:,} reports"
            met.append(show(what, peak, 100, "MiB", "as much as for one report", idle))

        trials = max(int(50_000 * scale), 2)
        apart(fill, trials, folder := f"{root}/status")
        read = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).execute('SELECT * FROM trials').fetchall()"
        bare, _ = timed("-c", read, f"{folder}/isolate.sqlite")
        for flags in ([], ["--json"]):
            seconds, output = timed("-m", "isolate", "status", folder, *flags)
            assert json.loads(output)["counts"]["ok"] == trials if flags else f"{trials} ok" in output
            what = f"{' '.join(['isolate status', *flags])} on {trials:,} trials"
            met.append(show(what, seconds, 2, "s", "as long as a bare read of the table", bare))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
