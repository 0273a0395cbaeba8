"""`isolate run` beside `xargs -P`, for many runs of a short PyTorch script on the CPU."""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = 0.25
SCRIPT = """\
import argparse, time
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--run", type=int)
parser.add_argument("--seconds", type=float)
args = parser.parse_args()
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1))
optimizer = torch.optim.Adam(model.parameters())
data, end = torch.randn(256, 64), time.monotonic() + args.seconds
while time.monotonic() < end:
    optimizer.zero_grad()
    model(data).square().mean().backward()
    optimizer.step()
print("finished", args.run)
"""


def seconds_of(command, runs, folder):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    began = time.perf_counter()
    done = subprocess.run(
        command, shell=True, cwd=folder, env=env, capture_output=True, text=True, check=True
    )
    took = time.perf_counter() - began
    if done.stdout.count("finished") != runs:
        raise SystemExit(f"not every run finished:\n{done.stdout}{done.stderr}")
    return took


def many_lines(folder, count=100_000):
    """Time a script whose every line is a metric, with forked workers and on the portable path."""
    Path(folder, "lines.py").write_text(
        f"for step in range({count}):\n    print('loss', step)\nprint('finished')"
    )
    python = shlex.quote(sys.executable)
    command = f"{python} -m isolate run --metric 'loss=loss (.*)' -- {python} lines.py"
    forked, portable = (
        seconds_of(f"PYTHONUNBUFFERED= ISOLATE_PORTABLE={on} {command}", 1, folder) for on in ("", "1")
    )
    print(f"{count:,} matching lines: {forked:.1f} s, and {portable:.1f} s on the portable path")
    print(f"ratio {portable / forked:.2f} (target: at most 2)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=24)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long each run trains")
    parser.add_argument("--slots", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    python, values = shlex.quote(sys.executable), ",".join(map(str, range(args.runs)))
    script = f"{python} train.py --seconds {args.seconds} --run {{run}}"
    commands = {
        f"xargs -P {args.slots}": f"seq {args.runs} | xargs -P {args.slots} -I {{run}} {script}",
        "isolate run": f"{python} -m isolate run --n-jobs {args.slots} --grid run={values} -- {script}",
    }
    times = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        many_lines(folder)
        seconds_of(f"{python} train.py --seconds 0 --run 0", 1, folder)  # fills the disk cache
        for _ in range(args.repeats):
            for name, command in commands.items():
                times[name].append(seconds_of(command, args.runs, folder))
    peer, ours = medians = [statistics.median(each) for each in times.values()]
    print(
        f"{args.runs} runs of a script that trains for {args.seconds:g} s, from a cold start, median of {args.repeats}"
    )
    for name, seconds in zip(commands, medians, strict=True):
        print(f"{name:<12} {seconds:6.1f} s")
    print(f"ratio {ours / peer:.2f} (target: at most {TARGET})")


if __name__ == "__main__":
    main()
