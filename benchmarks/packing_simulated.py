"""per_device="auto" beside fixed counts, for trials of mixed sizes on two SIMULATED cards of 16 GB.

Each trial takes its memory through PyTorch and then sleeps, so this measures admission and retries.
It says nothing about how fast a real card runs trials that share it: hardware.py does.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import isolate

GIB = 1 << 30


def trial(gib, seconds):
    import torch

    held = torch.empty(int(gib * GIB), dtype=torch.uint8, device=isolate.device())
    time.sleep(seconds)
    return held.numel()


def compare(args):
    settings = [*args.fixed, "auto"]
    times, retries = {setting: [] for setting in settings}, {setting: [] for setting in settings}
    common = {"threads": 1, "n_jobs": 32, "progress": False}  # sleeping trials need no core each
    isolate.map(trial, [{"gib": 0.5, "seconds": 0}] * 2, **common)  # imports PyTorch
    for seed in range(args.repeats):
        rng = random.Random(seed)
        points = [
            {"gib": rng.uniform(0.5, 10), "seconds": args.seconds * rng.uniform(0.7, 1.3)}
            for _ in range(args.trials)
        ]
        for setting in settings:
            began = time.perf_counter()
            results = isolate.map(trial, points, per_device=setting, **common)
            times[setting].append(time.perf_counter() - began)
            retries[setting].append(sum(each.attempts - 1 for each in results.trials))
    medians = {setting: statistics.median(values) for setting, values in times.items()}
    best = min(medians[setting] for setting in args.fixed)
    print(
        f"SIMULATED driver, 2 cards of 16 GB, {args.trials} trials of 0.5 to 10 GB, median of {args.repeats}"
    )
    print("per_device  seconds  retries  to the best fixed")
    for setting, seconds in medians.items():
        print(
            f"{setting:>10}  {seconds:7.1f}  {statistics.median(retries[setting]):7.0f}  {seconds / best:16.2f}x"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=60)
    parser.add_argument("--seconds", type=float, default=0.8, help="mean length of a trial")
    parser.add_argument("--fixed", type=int, nargs="+", default=[1, 2, 4, 8], help="counts to compare with")
    parser.add_argument("--repeats", type=int, default=1, help="each draws new sizes")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        return compare(args)

    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "gpusim"))
    from gpusim import Machine

    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(folder, "machine"), [16384, 16384])
        env = machine.env() | {"ISOLATE_STATE_DIR": folder, "CUDA_VISIBLE_DEVICES": "0,1"}
        code = subprocess.run([sys.executable, __file__, *sys.argv[1:], "--inside"], env=env).returncode
        refused = len(machine.events("oom"))
    print(f"Allocations that a full card refused: {refused}")
    return code or int(refused > 0)


if __name__ == "__main__":
    sys.exit(main())
