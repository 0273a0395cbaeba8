"""`isolate doctor`, run as a command."""

import json
import os
import subprocess
import sys

import pytest

from client import ENV
from gpusim import Card
from support import wait_for


@pytest.fixture
def doctor(tmp_path):
    def run(on, *args, env=None):
        base = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
        variables = on.env(base) | {"ISOLATE_STATE_DIR": str(tmp_path / "bookings")} | (env or {})
        command = [sys.executable, "-m", "isolate", "doctor", *args]
        done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, json.loads(done.stdout) if "--json" in args else done.stdout

    return run


def results(report):
    return [(check["gpu"], check["framework"], check["result"]) for check in report["checks"]]


def test_each_card_and_slice_is_checked_by_uuid(doctor, machine):
    box = machine([8192, Card(16384, speed=1), Card(20480, mig=(5120, 10240))])
    code, report = doctor(box, "--json", "--framework", "none")
    assert (code, report["verdict"]) == (0, "ok")
    assert [gpu["uuid"] for gpu in report["gpus"]] == [box.uuids[1], box.uuids[0], *box.slice_uuids]
    assert results(report) == [(index, "driver", "ok") for index in range(4)]


def test_it_says_who_is_there_and_does_not_wait_for_them(doctor, machine, script, tmp_path):
    box = machine([8192, Card(8192, used_mib=8000), Card(8192, compute_mode="prohibited")])
    code = """
        from client import hold
        def work(_):
            hold(GIB)
            Path("holding").touch()
            wait_for(Path("never").exists)
        isolate.map(work, [0], devices=[0])
    """
    sweep = script(code, on=box, env=ENV)
    wait_for((tmp_path / "holding").exists)
    code, text = doctor(box, "--framework", "none")
    assert code == 3 and text.count("skipped") == 3 and "Verdict: incomplete" in text
    assert f"pid {box.ledger()[0].pid} (" in text and "holds 1.5 GiB" in text
    assert f"a sweep in pid {sweep.pid} has booked 8.0 GiB" in text


@pytest.mark.parametrize(
    ("driver", "words"), [("mismatch", "does not answer"), ("no_cuda", "does not start")]
)
def test_a_broken_driver_fails(doctor, machine, driver, words):
    code, text = doctor(machine([8192], driver=driver), "--framework", "none")
    assert code == 1 and words in text and "Verdict: failed" in text


def test_a_lost_card_fails(doctor, machine):
    box = machine([8192, 8192])
    box.lose(0)
    code, report = doctor(box, "--json", "--framework", "none")
    assert code == 1 and results(report) == [(0, "driver", "failed"), (1, "driver", "ok")]


def test_without_a_gpu_a_trial_runs_on_the_cpu(doctor, machine):
    code, text = doctor(machine([]), "--framework", "none")
    assert code == 0 and "CPU, python: a trial ran" in text and "no GPU was checked" in text


@pytest.mark.frameworks
@pytest.mark.slow
def test_caps_are_tried_with_every_installed_framework(doctor, machine):
    box = machine([8192])
    code, report = doctor(box, "--json")
    *passed, jax = report["checks"]
    assert [(c["framework"], c["result"]) for c in passed] == [
        (n, "ok") for n in ("driver", "torch", "tensorflow")
    ]
    assert len(box.ledger()) == 2 and not box.events("oom")  # the caps refused, not the card
    assert code == 1 and "JAX finds no GPU" in jax["detail"]  # it cannot use the simulated driver


@pytest.mark.frameworks
def test_a_cap_that_does_not_hold_fails(doctor, machine, tmp_path):
    box = machine([8192])
    # Set as native code would set it: isolate removes the variable where `os.environ` shows it.
    (tmp_path / "sitecustomize.py").write_text("import os\nos.putenv('PYTORCH_NO_CUDA_MEMORY_CACHING', '1')")
    code, text = doctor(box, "--framework", "torch", env={"PYTHONPATH": str(tmp_path)})
    assert code == 1 and "a trial capped at 128 MiB allocated 256 MiB" in text
