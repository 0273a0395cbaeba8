"""Run isolate and its peers in turn on two CPU slots, and print medians and ratios.

Every measurement has a new interpreter. Run it on a quiet Linux machine.
"""

import argparse
import compileall
import contextlib
import importlib.util
import json
import os
import queue
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from statistics import median

import psutil

import workloads

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

import ray_sandbox  # noqa: E402

SKIPPED = set()
FAULT_LIMIT = 8  # seconds for six trials of 50 ms with a one-second timeout


@contextlib.contextmanager
def probe(name, *arguments):
    """Start a probe. Yields a function that returns its next result, or None if it died or took too long."""
    mark = uuid.uuid4().hex
    threads = dict.fromkeys(("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), "1")
    env = os.environ | threads | {"CUDA_VISIBLE_DEVICES": "", "BENCHMARK_MARK": mark}
    command = [sys.executable, str(HERE / "probes.py"), name, json.dumps(arguments)]
    with contextlib.ExitStack() as stack:
        if "ray" in arguments:
            env |= stack.enter_context(ray_sandbox.environment())
            env["PYTHONPATH"] += f"{os.pathsep}{HERE}"
            command = ray_sandbox.command(command)
        errors = subprocess.DEVNULL if name == "faults" or "keras_digits" in arguments else None
        process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=errors, text=True)
        results = queue.SimpleQueue()

        def read():
            for line in process.stdout:
                if line.startswith("RESULT "):
                    results.put(json.loads(line[7:]))

        def take(limit):
            for _ in range(limit * 10):
                with contextlib.suppress(queue.Empty):
                    return results.get(timeout=0.1)
                if process.poll() is not None and results.empty():
                    break
            return None

        threading.Thread(target=read, daemon=True).start()
        try:
            yield take
        finally:
            process.kill()
            process.wait()
            while kill_marked(mark):  # peers leave processes behind, stopped ones too
                time.sleep(0.1)


def compile_isolate():
    """Give a checkout the bytecode that pip gave the peers, even under PYTHONDONTWRITEBYTECODE."""
    for package in "isolate", "isolate_backends":
        compileall.compile_dir(importlib.util.find_spec(package).submodule_search_locations[0], quiet=2)


def kill_marked(mark):
    found = False
    for other in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if other.environ().get("BENCHMARK_MARK") == mark:
                found = True
                other.kill()
    return found


def measure(name, *arguments):
    with probe(name, *arguments) as take:
        if (result := take(1200)) is None:
            raise SystemExit(f"The probe {name}{arguments} failed.")
        return result


def race(title, tools, workload, count, repeats):
    tools = [tool for tool in tools if tool not in SKIPPED]
    rounds = []
    for _ in range(repeats):
        point = measure("calibrate", workload) if workload in workloads.IMPORTS else 1
        rounds.append([measure("sweep", tool, workload, point, count) for tool in tools])
    lengths = " ".join(f"{runs[0]['trial']:.2f}" for runs in rounds)
    print(
        f"\n{count} {title}" + (f" (in isolate's runs they took {lengths} s)" if workload != "empty" else "")
    )
    columns = [[run["sweep"] for run in runs] for runs in zip(*rounds, strict=True)]
    for tool, times in zip(tools, columns, strict=True):
        each = " ".join(f"{ours / theirs:.2f}" for ours, theirs in zip(columns[0], times, strict=True))
        ratio = f"{tools[0]} / this = {median(columns[0]) / median(times):.3f} (by round: {each})"
        print(f"  {tool:16}{median(times):8.2f} s   {ratio if tool != tools[0] else ''}", flush=True)


def torch(repeats):
    tools = ["isolate", "joblib/loky", "forkserver", "pebble", "ray", "optuna n_jobs"]
    race("one-second PyTorch trials", tools, "torch_digits", 48, repeats)


def keras(repeats):
    race("one-second Keras trials", ["isolate", "isolate reuse", "joblib/loky"], "keras_digits", 48, repeats)


def sklearn(repeats):
    importlib.import_module(
        "pyarrow"
    )  # as on most users' machines; its thread can keep pandas from being preloaded
    race("cross-validations on digits", ["isolate", "joblib/loky"], "cross_validate", 48, repeats)


def spawn(repeats):
    race("one-second PyTorch trials", ["isolate", "spawn"], "torch_digits", 24, repeats)


def portable(repeats):
    tools = ["portable reuse", "joblib/loky"]
    race("one-second PyTorch trials, reused processes", tools, "torch_digits", 48, repeats)
    race("one-second PyTorch trials, a new process each", ["portable", "spawn"], "torch_digits", 16, repeats)


def fresh(repeats):
    race("empty trials, a new process each", ["isolate", "forkserver", "pebble"], "empty", 1000, repeats)


def reuse(repeats):
    race(
        "empty trials, reused processes",
        ["isolate reuse", "loky executor", "joblib/loky"],
        "empty",
        20_000,
        repeats,
    )


def start(repeats):
    print("\nStarting")
    for label, ours, theirs in [
        ("import isolate / import joblib", ("importing", "isolate"), ("importing", "joblib")),
        ("second map's first PyTorch trial / import torch", ("second_call",), ("importing", "torch")),
    ]:
        a, b = map(median, zip(*[(measure(*ours), measure(*theirs)) for _ in range(repeats)], strict=True))
        print(f"  {label}: {a * 1000:.0f} ms / {b * 1000:.0f} ms = {a / b:.3f}", flush=True)


def state(repeats):
    print("\nA project of 100 modules")
    runs = [measure("project") for _ in range(repeats)]
    without, carried = map(median, zip(*runs, strict=True))
    each = " ".join(f"{b - a:.0f}" for a, b in runs)
    print(
        f"  a call takes {without:.0f} ms with no state to carry, and {carried:.0f} ms with it (added: {each})"
    )


def between(repeats):
    gaps = [measure("between_trials") for _ in range(repeats)]
    print(f"\nBetween two small PyTorch trials: {median(gaps):.1f} ms ({min(gaps):.1f} to {max(gaps):.1f})")


def memory(repeats):
    print("\n1 GiB captured, on 4 slots")
    for kind in "numpy", "torch", "module":
        stored, private = map(
            median, zip(*[measure("shared_data", kind) for _ in range(repeats)], strict=True)
        )
        print(f"  {kind}: {stored:.0f} MiB stored, {private:.0f} MiB private in all workers", flush=True)


def scale(repeats):
    print("\nThe caller's cost for each trial")
    for count, slots, reused in [(200, 2, False), (2000, 2, False), (2000, 64, False)] + [
        (count, slots, True) for count, slots in [(5000, 2), (50_000, 2), (50_000, 64)]
    ]:
        runs = [measure("caller_cost", count, slots, reused) for _ in range(repeats)]
        cpu, size = map(median, zip(*runs, strict=True))
        print(
            f"  {count:6} trials, {slots:2} slots, reuse={reused!s:5}: {cpu:5.0f} us, {size:5.0f} bytes",
            flush=True,
        )
    print(f"  while trials run: {measure('idle_cost'):.2%} of a core")


def faults(repeats):
    cells = [("running", fault) for fault in workloads.FAULTS]
    cells += [(stage, fault) for stage in ("loading", "returning") for fault in ("raise", "segfault", "hang")]
    print(f"\nFaults, of {len(cells)}, after which the sweep ended and every other result arrived")
    for tool in "isolate", "joblib/loky", "spawn", "pebble", "ray", "optuna n_jobs":
        # Threads pickle nothing, so they cannot meet a fault while loading or returning.
        mine = [cell for cell in cells if cell[0] == "running" or tool != "optuna n_jobs"]
        outcomes = []
        while len(outcomes) < len(mine):
            with probe("faults", tool, mine[len(outcomes) :]) as take:
                while len(outcomes) < len(mine):
                    if take(120) != "begin":
                        raise SystemExit(f"{tool} did not start.")
                    outcomes.append(take(FAULT_LIMIT))
                    if not outcomes[-1]:  # it may be broken for good, so the next fault gets a new one
                        break
        lost = ", ".join(
            "/".join(cell) for cell, survived in zip(mine, outcomes, strict=True) if not survived
        )
        print(
            f"  {tool:16}{sum(map(bool, outcomes)):3} of {len(mine):2}   {lost and 'not: ' + lost}",
            flush=True,
        )


CASES = {
    case.__name__: case
    for case in (
        torch,
        keras,
        sklearn,
        spawn,
        portable,
        fresh,
        reuse,
        start,
        between,
        state,
        memory,
        scale,
        faults,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="PEER", help="leave these out of the timings"
    )
    arguments = parser.parse_args()
    SKIPPED.update(arguments.skip)
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    compile_isolate()
    for name in arguments.cases or CASES:
        CASES[name](arguments.repeats)
