"""`hydra/launcher=isolate`, with applications that know nothing of it."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from isolate._cli import flags
from isolate._store.status import status_of_folder
from support import ROOT

pytest.importorskip("hydra")

APPLICATION = """
import json, logging, os, signal, time
from pathlib import Path
import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("twice", lambda x: 2 * x)

@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(config):
    job = HydraConfig.get()
    logging.getLogger("app").info("logged %s", config.x)
    seen = [config.x, config.y, config.model.size, job.job.num, job.job.name, os.environ.get("MARK")]
    Path("seen.json").write_text(json.dumps(seen))
    if config.fail == "raise" and config.x == 1:
        raise KeyError("wrong x")
    if config.x == 2 and config.fail:
        raise SystemExit(0)
    if config.fail == "crash" and config.x == 1:
        os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    main()
"""
CONFIG = """
defaults: [_self_, model: small]
x: 0
y: ${twice:${x}}
fail: null
hydra: {job: {chdir: true, env_set: {MARK: 'job ${hydra.job.num}'}}}
"""
TAKE = """
import time
from pathlib import Path
import hydra, torch
from hydra.core.hydra_config import HydraConfig

@hydra.main(version_base=None)
def main(config):
    held = torch.empty(config.gib << 30, dtype=torch.uint8, device="cuda")
    folder = Path(HydraConfig.get().runtime.output_dir)
    (folder / "taken").write_text(str(held.numel() >> 30))
    deadline = time.monotonic() + 120
    while len(list(folder.parent.glob("*/taken"))) < config.meet:
        assert time.monotonic() < deadline
        time.sleep(0.01)

main()
"""


def python(*arguments, cwd, env=None, code=0):
    env = env or os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done


@pytest.fixture
def multirun(tmp_path):
    """Run the application, and return what each job saw, by its folder, and standard error."""
    (tmp_path / "conf" / "model").mkdir(parents=True)
    files = {"app.py": APPLICATION, "conf/config.yaml": CONFIG}
    for name, text in (
        files | {"conf/model/small.yaml": "size: 1", "conf/model/big.yaml": "size: 9"}
    ).items():
        (tmp_path / name).write_text(text)

    def multirun(folder, *overrides, **how):
        done = python("app.py", "-m", f"hydra.sweep.dir={folder}", *overrides, cwd=tmp_path, **how)
        jobs = sorted((tmp_path / folder).glob("*/seen.json"))
        return {job.parent.name: json.loads(job.read_text()) for job in jobs}, done.stderr

    return multirun


def test_jobs_see_what_they_do_under_hydras_own_launcher(multirun, tmp_path):
    sweep = ("x=1,2", "model=small,big", "hydra.sweeper.max_batch_size=3")
    expected = multirun("basic", *sweep)
    assert len(expected[0]) == 4 and multirun("ours", *sweep, "hydra/launcher=isolate") == expected
    assert (tmp_path / "ours" / "3" / "app.log").read_text().endswith("logged 2\n")
    assert "size: 9" in (tmp_path / "ours" / "3" / ".hydra" / "config.yaml").read_text()


@pytest.mark.parametrize(("how", "words"), [("raise", "KeyError: 'wrong x'"), ("crash", "died of SIGKILL")])
def test_a_failed_job_fails_the_multirun_after_the_others(multirun, how, words):
    jobs, errors = multirun("out", "x=1,2", f"fail={how}", "hydra/launcher=isolate", code=1)
    assert "SystemExit" not in errors
    assert len(jobs) == 2 and words in errors.partition("Error executing job with overrides: ['x=1'")[2]


def test_resuming_skips_finished_jobs_and_notices_an_edited_config(multirun, tmp_path):
    settings = ("hydra/launcher=isolate", "hydra.launcher.directory=record")
    assert list(multirun("first", "x=1", *settings)[0]) == ["0"]
    jobs, errors = multirun("second", "x=2,1", *settings)
    assert [seen[0] for seen in jobs.values()] == [2] and "changed" not in errors
    (tmp_path / "conf/model/small.yaml").write_text("size: 2")
    jobs, errors = multirun("third", "x=1", *settings)
    assert (
        jobs["0"][2] == 2
        and "config.model has changed" in errors
        and "hydra.launcher.on_change=keep" in errors
    )
    (tmp_path / "conf/model/small.yaml").write_text("size: 2  # a remark")
    (tmp_path / "conf/model/big.yaml").write_text("size: 10")
    assert multirun("fourth", "x=1", *settings)[0] == {}


def test_a_sweepers_batches_are_one_sweep_with_the_tasks_values(multirun, tmp_path):
    (tmp_path / "app.py").write_text(
        APPLICATION.replace("\nif __name__", "    return config.y\n\nif __name__")
    )
    settings = ("hydra/launcher=isolate", "hydra.launcher.directory=record", "hydra.sweeper.max_batch_size=2")
    jobs, errors = multirun("out", "x=5,6,5", *settings)
    status = status_of_folder(tmp_path / "record")
    assert (status["state"], status["function"], status["total"], len(jobs)) == ("finished", "main", 3, 3)
    assert [(t["index"], t["value"], t["hydra_directory"], t["earlier"]) for t in status["trials"]] == [
        (number, value, str(tmp_path / "out" / str(number)), False)
        for number, value in enumerate([10, 12, 10])
    ]
    assert "Skipped" not in errors


def test_the_settings_are_the_options_and_cost_other_programs_no_import(tmp_path):
    code = (
        "import sys; from hydra.core.plugins import Plugins; Plugins.instance();"
        "print('isolate' in sys.modules, *sys.modules['hydra_plugins.isolate_launcher'].SETTINGS)"
    )
    imported, *settings = python("-c", code, cwd=tmp_path).stdout.split()
    assert imported == "False" and sorted([*settings, "fixed"]) == sorted(flags.AS_TEXT)


@pytest.mark.frameworks
def test_jobs_are_packed_capped_and_retried(machine, tmp_path):
    (tmp_path / "take.py").write_text(TAKE)
    box = machine([10240])
    env = box.env({name: value for name, value in os.environ.items() if not name.startswith("CUDA_")})

    def multirun(*overrides, code=0):
        return python("take.py", "-m", "hydra/launcher=isolate", *overrides, cwd=tmp_path, env=env, code=code)

    done = multirun("+gib=1,1,1,1,6", "+meet=4", "hydra.launcher.per_device=4", "hydra.sweep.dir=out")
    assert [path.read_text() for path in sorted(tmp_path.glob("out/*/taken"))] == list("11116")
    assert done.stderr.count("It will run again") == 1
    done = multirun("+gib=6", "+meet=0", "hydra.launcher.memory=2GB", code=1)
    assert "ran out of GPU memory" in done.stderr
    assert len([context for context in box.ledger() if context.peak_bytes > 3 << 30]) == 1  # the retry


@pytest.mark.frameworks
@pytest.mark.slow
def test_the_example_finds_the_plugin_of_an_installed_wheel(tmp_path):
    source, target, work = tmp_path / "source", tmp_path / "site-packages", tmp_path / "work"
    unwanted = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tests", "docs")
    shutil.copytree(ROOT, source, ignore=unwanted)
    python("-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", ".", cwd=source)
    python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--target",
        target,
        *source.glob("*.whl"),
        cwd=source,
    )
    shutil.move(source / "examples", work)
    shutil.rmtree(source)
    assert not (target / "hydra_plugins" / "__init__.py").exists()  # it would hide other plugins
    line = next(
        line for line in (work / "train_hydra.py").read_text().splitlines() if line.startswith("python")
    )
    # -S keeps the checkout's own editable install out of sight.
    folders = [target, sysconfig.get_path("purelib"), Path(pytest.__file__).parent.parent]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(map(str, folders))}
    done = python("-S", *line.split()[1:], cwd=work, env=env)
    assert done.stdout.count("accuracy: ") == len(list(work.glob("multirun/**/model.pt"))) == 4
