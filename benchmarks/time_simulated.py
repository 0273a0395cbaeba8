"""What CUDA's start and a card's idle time cost, with real PyTorch on the SIMULATED driver.

The driver's delays are a model (tests/gpusim/README.md), so this measures isolate's decisions and
its own overhead. hardware.py measures a real card. Exits 1 if a target is missed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import isolate

GPUSIM = Path(__file__).resolve().parents[1] / "tests" / "gpusim"
STEP = 0.1
COMMON = {"threads": 1, "progress": False}


def trial(number, steps, busy, share):
    import torch

    import client

    held = torch.empty(256 << 20, dtype=torch.uint8, device=isolate.device())
    for _ in range(steps):
        client.work(STEP * busy, share=share)
        time.sleep(STEP * (1 - busy))
    return held.numel()


def sweep(trials, steps, busy, share=1.0, **options):
    fixed = {"steps": steps, "busy": busy, "share": share}
    began = time.perf_counter()
    results = isolate.map(trial, range(trials), fixed=fixed, **COMMON, **options)
    return time.perf_counter() - began, results.trials


def most_at_once(trials):
    spans = [(each.history[-1].began, each.history[-1].began + each.duration) for each in trials]
    return max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans)


def verdict(text, met):
    print(f"{text}: {'met' if met else 'MISSED'}", flush=True)
    return met


def contexts(trials):
    new, reused = (sweep(trials, 10, 0.5, reuse=reuse)[0] for reuse in (False, True))
    figures = f"{new:.1f} s, and {reused:.1f} s with reuse=True: {new / reused:.2f}"
    return verdict(
        f"{trials} one-second trials on 2 cards, 0.8 s for a context: {figures} (at most 1.15)",
        new / reused <= 1.15,
    )


def idle_time(trials):
    # These trials mostly sleep, so they need no core each.
    alone = trials // 4 / sweep(trials // 4, 20, 0.15)[0]
    seconds, light = sweep(trials, 20, 0.15, per_device="auto", n_jobs=16)
    gain = trials / seconds / alone
    figures = (
        f"{gain:.2f} times the trials per hour of one per card, with up to {most_at_once(light)} at once"
    )
    gains = verdict(
        f'"auto", {trials} two-second trials that are 15% busy: {figures} (at least 3)', gain >= 3
    )
    most = most_at_once(sweep(trials // 4, 20, 0.98, per_device="auto", n_jobs=16)[1])
    return (
        verdict(f'"auto", {trials // 4} that are 98% busy: up to {most} at once (at most 2)', most <= 2)
        and gains
    )


def overlap(trials):
    auto = {"per_device": "auto", "n_jobs": 8}
    plain = trials // 4 / sweep(trials // 4, 20, 1.0, 0.2, **auto)[0]
    seconds, overlapping = sweep(trials, 20, 1.0, 0.2, mps=True, **auto)
    gain = trials / seconds / plain
    gains = verdict(
        f'"auto" with mps=True, {trials} two-second trials that keep the card busy and need a fifth of it: '
        f"{gain:.2f} times the trials per hour without, with up to {most_at_once(overlapping)} at once (at least 2.5)",
        gain >= 2.5,
    )
    limits = {"trial_timeout": lambda number: 60 if number else 1, "on_error": "keep"}
    first, *others = sweep(5, 30, 1.0, 0.2, mps=True, per_device=5, **limits)[1]
    harmed = sum(each.error is not None or each.attempts > 1 for each in others)
    is_met = isinstance(first.error, isolate.TrialTimeout) and not harmed
    return verdict(f"Neighbours that a timeout under MPS cost an attempt: {harmed} of 4", is_met) and gains


PARTS = {
    "contexts": (contexts, [16384, 16384], 0.8),
    "idle": (idle_time, [16384], 0.0),
    "mps": (overlap, [16384], 0.0),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--inside", choices=PARTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        sweep(2, 0, 0)  # imports PyTorch
        return not PARTS[args.inside][0](args.trials)

    sys.path.insert(0, str(GPUSIM))
    from gpusim import Machine

    print("SIMULATED driver", flush=True)
    missed = False
    for name, (_, cards, context_seconds) in PARTS.items():
        with tempfile.TemporaryDirectory() as folder:
            machine = Machine(
                Path(folder, "machine"), cards, context_seconds=context_seconds, mps_control=True
            )
            env = {key: value for key, value in machine.env().items() if key != "CUDA_VISIBLE_DEVICES"}
            env |= {"ISOLATE_STATE_DIR": folder, "PYTHONPATH": str(GPUSIM)}
            command = [sys.executable, __file__, *sys.argv[1:], "--inside", name]
            missed |= bool(subprocess.run(command, env=env).returncode)
            refused = len(machine.events("oom"))
            missed |= not verdict(f"Allocations that a full card refused: {refused}", not refused)
    return missed


if __name__ == "__main__":
    sys.exit(main())
