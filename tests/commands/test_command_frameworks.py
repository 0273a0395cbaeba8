"""Unchanged scripts with real PyTorch: on the simulated driver, with ranks, and the example."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

pytestmark = pytest.mark.frameworks

GIB = 1 << 30
ON_PATH = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
TAKE = """
import argparse, os, sys, time
from pathlib import Path
print("preloaded", int("torch" in sys.modules))
import torch

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--gib", type=float)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--meet", type=int, default=0)
    args = parser.parse_args()
    held = torch.empty(int(args.gib * 2**30), dtype=torch.uint8, device="cuda")
    (args.out / "taken").write_text(str(held.numel()))
    deadline = time.monotonic() + 120
    while len(list(args.out.parent.glob("*/taken"))) < args.meet:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return 0

if __name__ == "__main__":
    sys.exit(main())
"""
THREADS = """
import os
os.environ.setdefault("OMP_NUM_THREADS", "3")
os.environ["MKL_DYNAMIC"] = "FALSE"  # or it is held to the number of cores
import torch
print("threads", torch.get_num_threads())
"""
RANKS = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([int(os.environ["RANK"]) + 1])
dist.all_reduce(total)
print("total", total.item(), "draw", torch.rand(1).item())
dist.destroy_process_group()
"""


def test_a_script_is_packed_capped_and_retried(script, machine, tmp_path):
    (tmp_path / "take.py").write_text(TAKE)
    (tmp_path / "ranks.py").write_text(RANKS)
    (tmp_path / "threads.py").write_text(THREADS)
    code = """
        line = "python take.py --gib {gib} --out {directory} --meet {meet}"
        take = isolate.command(line, metrics={"preloaded": r"preloaded (\\d)"})
        results = isolate.map(take, {"gib": [1, 1, 1, 1, 6], "meet": 4}, per_device=4, devices=[1], directory="runs")
        tell([[t.value, t.attempts, t.peak_memory, t.gpus, str(t.directory)] for t in results.trials])

        def too_much(fn):
            error = isolate.map(fn, [{"gib": 6, "meet": 0}], memory="2GB", on_error="keep")[0]
            tell([type(error).__name__, error.exit_code, str(error)])
        too_much(take)
        too_much(lambda gib, meet: take(gib=gib, meet=meet))
        too_much(isolate.command("env " + line))

        old = isolate.command(["sh", "-c", "echo Unrecognized option: per_process_memory_fraction; exit 1"])
        isolate.map(old, [{}], memory="2GB", on_error="keep")

        ranks = isolate.command("python ranks.py", metrics={"total": r"total (\\d)", "draw": r"draw (.+)"})
        tell([isolate.map(ranks, [{}, {}], ranks=2, seed=0) for _ in range(2)])

        os.environ.pop("OMP_NUM_THREADS", None)
        threads = isolate.command("python threads.py", metrics={"n": r"threads (\\d)"})
        assert isolate.map(threads, [{}], devices="cpu", n_jobs=64) == [{"n": 3}]
    """
    box = machine([10240, 10240])
    running = script(code, on=box, env=ON_PATH)
    packed, *capped, (ranked, again) = running.finish()
    assert running.stderr.count("begin the command with `env -u PYTORCH_") == 1
    values, attempts, peaks, gpus, folders = zip(*packed, strict=True)
    assert values == ({"preloaded": 1},) * 5 and attempts == (1, 1, 1, 1, 2) and gpus == ([box.uuids[1]],) * 5
    assert peaks == (GIB,) * 4 + (6 * GIB,) and len(set(folders)) == 5
    assert tuple(int(Path(folder, "taken").read_text()) for folder in folders) == peaks
    for kind, exit_code, text in capped:
        assert (kind, exit_code) == ("TrialOutOfMemory", 1) and "Its cap was 2.0 GiB" in text
    assert len([context for context in box.ledger() if context.peak_bytes > 3 * GIB]) == 1  # the retry
    assert [value["total"] for value in ranked] == [3, 3]
    assert ranked == again and ranked[0] != ranked[1]


@pytest.mark.slow
def test_the_example_as_its_docstring_runs_it(tmp_path):
    source = Path(shutil.copy(ROOT / "examples" / "train_script.py", tmp_path)).read_text()
    line = re.search(r'^isolate run (.*?)"""', source, re.DOTALL | re.MULTILINE)[1].replace("\\\n", "")
    done = subprocess.run(
        [sys.executable, "-m", "isolate", "run", "--json", *shlex.split(line)],
        cwd=tmp_path,
        env=os.environ | ON_PATH | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert max(trial["value"]["acc"] for trial in json.loads(done.stdout)["trials"]) > 0.9
    assert len(list(tmp_path.glob("runs/digits/**/model.pt"))) == 4
