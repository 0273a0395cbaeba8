"""benchmarks/hardware.py, as far as it goes without a card or a framework."""

import json
import subprocess
import sys

from gpusim import Card
from support import ROOT

COMMAND = [sys.executable, str(ROOT / "benchmarks" / "hardware.py")]


def test_a_failing_part_keeps_its_other_rows_and_the_report_says_that_it_is_simulated(machine, tmp_path):
    env = machine([Card(16384, compute_mode="exclusive")], context_seconds=0.05).env()
    done = subprocess.run([*COMMAND, "--only", "start", "caps-jax"], env=env, cwd=tmp_path, timeout=200)
    found = json.loads((tmp_path / "hardware-report.json").read_text())
    start, caps = found["parts"]
    assert (done.returncode, start["state"], caps["state"]) == (1, "failed", "skipped")
    assert [row["ok"] for row in start["rows"]] == [True] * 5 + [False]  # the card admits one at a time
    assert start["rows"][0]["value"] >= 0.05
    assert (tmp_path / "hardware-report.txt").read_text().startswith("SIMULATED DRIVER")


def test_missing_dependencies_are_named(tmp_path):
    # With these flags no installed package can be found.
    done = subprocess.run([COMMAND[0], "-E", "-S", COMMAND[1]], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "pip install 'cloudpickle" in done.stderr and "'psutil" in done.stderr
