"""The examples, run as a user would, and the package as pip installs it."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from support import ROOT

pytestmark = pytest.mark.frameworks

EXAMPLES = ROOT / "examples"
RUN_ELSEWHERE = {
    "ddp_sweep.py": "test_ranks.py",
    "cluster_sweep.py": "test_cluster.py",
    "train_script.py": "test_command_frameworks.py",
    "train_hydra.py": "test_hydra.py",
}
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
# Makes every warning of isolate's an error, and every trial check that it did not import its framework itself.
THROUGH_THE_TEMPLATE = """
import gc, sys, warnings, isolate, pyarrow
warnings.simplefilter("error", isolate.IsolateWarning)
class Check(isolate.Backend):
    name = "check"
    def finish(self):
        made_here = {id(obj) for obj in gc.get_objects()}  # the template's objects are frozen, and not listed
        heavy = [sys.modules[name] for name in ("torch", "keras", "sklearn", "pandas") if name in sys.modules]
        assert heavy and made_here.isdisjoint(map(id, heavy))
isolate.register_backend(Check)
"""


def output(*command, cwd, env=ON_CPU):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def accuracy(text):
    return float(re.search(r"Best: .* accuracy ([\d.]+)", text)[1])


@pytest.mark.parametrize("name", ["quickstart.py", "keras_capped.py"])
@pytest.mark.slow
def test_accurate_and_the_same_on_one_slot_and_two(name, tmp_path):
    source = (EXAMPLES / name).read_text()
    (call,) = re.findall(r"isolate\.map\(.*(?=\))", source)
    check = f"\nassert {call}, n_jobs=1) == results\n"
    (tmp_path / name).write_text(THROUGH_THE_TEMPLATE + source.replace(call, f"{call}, n_jobs=2") + check)
    assert accuracy(output(sys.executable, name, cwd=tmp_path)) >= 0.9


@pytest.mark.parametrize("name", ["optuna_torch.py", "optuna_keras.py"])
@pytest.mark.slow
def test_optuna_examples(name, tmp_path):
    (tmp_path / name).write_text(THROUGH_THE_TEMPLATE + (EXAMPLES / name).read_text())
    assert accuracy(output(sys.executable, name, cwd=tmp_path)) >= 0.8


@pytest.mark.parametrize("name", ["search.py"])
@pytest.mark.slow
def test_the_search_prunes_most_and_finds_a_good_model(name, tmp_path):
    (tmp_path / name).write_text(THROUGH_THE_TEMPLATE + (EXAMPLES / name).read_text())
    printed = output(sys.executable, name, cwd=tmp_path)
    assert int(printed.split()[0]) >= 8 and float(re.search(r"'accuracy': ([\d.]+)", printed)[1]) >= 0.9


def test_no_example_is_left_out():
    here = [
        test_accurate_and_the_same_on_one_slot_and_two,
        test_optuna_examples,
        test_the_search_prunes_most_and_finds_a_good_model,
    ]
    marks = [mark for test in here for mark in test.pytestmark if mark.name == "parametrize"]
    run = [name for mark in marks for name in mark.args[1]]
    assert sorted([*run, *RUN_ELSEWHERE]) == sorted(path.name for path in EXAMPLES.glob("*.py"))
    for name, tests in RUN_ELSEWHERE.items():
        assert f'"{name}"' in next((ROOT / "tests").glob(f"*/{tests}")).read_text()


@pytest.mark.parametrize("route", ["wheel", "git"])
@pytest.mark.slow("git")
def test_installed_copy_runs_the_quickstart(route, tmp_path):
    source, target, work = tmp_path / "source", tmp_path / "site-packages", tmp_path / "work"
    unwanted = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tests", "docs")
    shutil.copytree(ROOT, source, ignore=unwanted)
    if route == "wheel":
        output(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
        (what,) = (source / "dist").glob("*.whl")
    else:
        git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            output(*git, *arguments, cwd=source)
        what = f"git+{source.as_uri()}"
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    output(sys.executable, "-m", "pip", "install", *offline, "--target", target, what, cwd=tmp_path)
    shutil.rmtree(source)
    work.mkdir()
    code = (EXAMPLES / "quickstart.py").read_text() + f"assert isolate.__file__.startswith({str(target)!r})\n"
    (work / "quickstart.py").write_text(code)
    # -S keeps the checkout's own editable install out of sight.
    env = ON_CPU | {"PYTHONPATH": f"{target}:{sysconfig.get_path('purelib')}"}
    assert accuracy(output(sys.executable, "-S", "quickstart.py", cwd=work, env=env)) >= 0.9
    assert (target / "isolate" / "py.typed").exists() and (target / "isolate_backends" / "py.typed").exists()
