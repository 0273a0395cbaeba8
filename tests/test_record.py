"""The record in a sweep's folder: `load`, `isolate status`, and what it survives."""

import contextlib
import json
import math
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import isolate
from isolate._entry.cli import main
from isolate._record import database
from isolate._record.status import status_of_folder, status_of_results
from support import wait_for

VERSION_1 = Path(__file__).parent / "data" / "record-v1"
HELD = """
    import dataclasses
    import numpy as np

    @dataclasses.dataclass
    class Config:
        width: int

    def train(x, **_):
        isolate.report(loss=float("nan"), note="\\x1b]0;title\\x07\\x1b[31mred")
        if x == "raises":
            raise ValueError("bad \\x1b[2J value")
        if x == "hangs":
            isolate.report(step=1)
            wait_for(Path("go").exists)
        own = {"acc": [0.1 + 0.2] * 5000, "w": np.eye(2), "all": (1, Config(3), Config)}
        return own if x == "own" else np.arange(3)

    shared = dict(lr=0.1 + 0.2, shape=(1, 2), half=np.float32(0.1), config=Config(8), top=float("inf"))
    grid = [dict(x=x, **shared) for x in ("array", "own", "raises", "hangs", *"abcdef")]
    isolate.map(train, grid, directory="runs", n_jobs=1, on_error="keep")
"""


@pytest.fixture
def status(capsys):
    """Run `isolate status`, and return what it printed; with --json, as an object."""

    def run(*args, code=0):
        assert main(["status", *map(str, args)]) == code
        out, err = capsys.readouterr()
        return json.loads(out, parse_constant=pytest.fail) if "--json" in args else out + err

    return run


@pytest.fixture
def held(script, tmp_path):
    """A sweep whose fourth trial waits for the file `go`."""
    run, folder = script(HELD), tmp_path / "runs"

    def is_there():
        trials = status_of_folder(folder)["trials"] if (folder / database.NAME).exists() else []
        return trials[3:] and "step" in trials[3]["metrics"]

    wait_for(is_there)
    return run


def states(status):
    return [status["state"], *(trial["state"] for trial in status["trials"])]


def check_loaded(folder):
    with pytest.warns(isolate.IsolateWarning, match="given as its text.*Config"):
        array, own, raises, hangs, *waiting = isolate.load(folder).trials
    params = array.params
    assert params == {"x": "array", "lr": 0.1 + 0.2, "shape": (1, 2), "half": np.float32(0.1)} | {
        "config": "Config(width=8)",
        "top": math.inf,
    }
    assert type(params["half"]) is np.float32 and array.value.tolist() == [0, 1, 2]
    assert own.value.pop("w").tolist() == [[1, 0], [0, 1]]
    assert own.value == {
        "acc": [0.1 + 0.2] * 5000,
        "all": (1, "Config(width=3)", "<class '__main__.Config'>"),
    }
    assert type(raises.error) is isolate.TrialFailed and type(raises.error.__cause__) is ValueError
    assert "in train" in str(raises.error) and str(raises.directory / "trial.log") in str(raises.error)
    assert {type(trial.error) for trial in (hangs, *waiting)} == {isolate.TrialCancelled} and len(
        waiting
    ) == 6
    assert math.isnan(hangs.reports[0]["loss"]) and hangs.reports[1]["step"] == hangs.metrics["step"] == 1
    assert hangs.directory.is_dir() and waiting[0].directory is None and waiting[5].params["x"] == "f"


def test_another_process_sees_a_sweep_as_it_runs_and_after_its_kill(held, status, tmp_path, monkeypatch):
    folder = tmp_path / "runs"
    monkeypatch.setenv("ISOLATE_STATE_DIR", str(tmp_path / "bookings"))
    check_loaded(folder)
    with monkeypatch.context() as patch:
        patch.setattr("pickle.loads", pytest.fail)
        live, text = status(folder, "--json"), status(folder)
    assert states(live) == ["running", "ok", "ok", "failed", "running", *["waiting"] * 6]
    assert live["pid"] == held.pid and live["seconds_left"] > 0
    assert live["trials"][3]["metrics"]["loss"] == "nan" and live["trials"][9]["params"]["lr"] == 0.1 + 0.2
    assert "10 trials of train(): 2 ok, 1 failed, 1 running, 6 waiting, about" in text
    assert "Trial 2 raised ValueError: bad" in text and "step=1" in text and "\x1b" not in text
    assert [sweep["directory"] for sweep in status("--json")["sweeps"]] == [str(folder)]
    assert f"{folder}: running for" in status()

    held.process.kill()
    held.process.wait()
    assert states(status(folder, "--json")) == ["interrupted", "ok", "ok", "failed", *["cancelled"] * 7]
    assert f"{folder}: interrupted" in status() and "interrupted" in status(folder, "--watch")
    check_loaded(folder)


def test_a_second_writer_is_refused_and_a_reader_that_stays_holds_up_nobody(held, script, tmp_path):
    folder = tmp_path / "runs"
    with pytest.raises(isolate.IsolateError, match="in use by another sweep"):
        isolate.map(abs, [1], directory=folder)
    command = [sys.executable, "-m", "isolate", "status", folder, "--watch", "--json"]
    with (
        contextlib.closing(sqlite3.connect(folder / database.NAME, isolation_level=None)) as reader,
        subprocess.Popen(command, stdout=subprocess.PIPE) as watcher,
    ):
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM trials").fetchone()
        first = json.loads(watcher.stdout.readline())
        (tmp_path / "go").touch()
        held.finish()
        last = json.loads(watcher.communicate(timeout=60)[0].splitlines()[-1])
        again = script(HELD)
        again.finish()
    assert (first["state"], watcher.returncode) == ("running", 0)
    assert states(last) == ["finished", "ok", "ok", "failed", *["ok"] * 7]
    assert "Skipped 9 of 10" in again.stderr and "Warning" not in held.stderr + again.stderr


def test_a_reader_on_another_machine_touches_no_shared_memory(held, tmp_path, monkeypatch):
    opened, connect = [], sqlite3.connect
    monkeypatch.setattr("socket.gethostname", lambda: "login-node")
    monkeypatch.setattr("sqlite3.connect", lambda path, **how: opened.append(path) or connect(path, **how))
    check_loaded(tmp_path / "runs")
    assert states(status_of_folder(tmp_path / "runs"))[:5] == ["running", "ok", "ok", "failed", "running"]
    assert opened and not [path for path in opened if str(tmp_path) in path]


@pytest.mark.parametrize("ending", ["killed", "finished"])
def test_a_reader_needs_no_right_to_write(held, tmp_path, ending):
    folder = tmp_path / "runs"
    held.process.kill() if ending == "killed" else (tmp_path / "go").touch()
    held.finish(-signal.SIGKILL if ending == "killed" else 0)
    files = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    for path in (*files, folder):
        path.chmod(0o555)
    # Root would write all the same.
    limited = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    code = "import isolate, os; assert not os.access('.', os.W_OK); print(isolate.load('.')[0])"
    done = subprocess.run([*limited, sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.stdout == "[0 1 2]\n", done.stderr
    assert files == {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_kill_in_the_middle_of_a_write_loses_only_that_trial(script, tmp_path):
    code = """
        def train(x):
            return bytes(64 * MIB) if x == 2 and not Path("small").exists() else x
        tell(isolate.map(train, range(4), directory="runs", n_jobs=1))
    """
    run, log = script(code), tmp_path / "runs" / f"{database.NAME}-wal"
    wait_for(lambda: log.exists() and log.stat().st_size > 4 << 20)
    run.process.kill()
    run.finish(-signal.SIGKILL)
    *before, large, _ = isolate.load(tmp_path / "runs")
    assert before == [0, 1]
    if isinstance(large, bytes):  # the write was quicker than the kill
        assert large == bytes(64 << 20)
    else:
        (tmp_path / "small").touch()
        assert script(code).finish() == [[0, 1, 2, 3]]


def test_a_full_disk_delays_the_record_and_stops_nothing(script, tmp_path):
    run = script("""
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

        def room(size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        def train(size):
            isolate.report(size=size)
            return os.urandom(size)

        def sweep(directory, freed):
            for trial in isolate.imap(train, [1, 4 * MIB, 2, 3], directory=directory, n_jobs=1):
                room(resource.RLIM_INFINITY if freed and trial.index == 2 else MIB)
                assert trial.ok
                if freed and trial.index == 2:
                    wait_for(lambda: isolate.load(directory).trials[1].ok)
            room(resource.RLIM_INFINITY)
            tell([len(trial.value) if trial.ok else None for trial in isolate.load(directory).trials])

        sweep("full", freed=False)
        sweep("freed", freed=True)
    """)
    assert run.finish() == [[1, None, 2, 3], [1, 4 << 20, 2, 3]]
    assert run.stderr.count("could not be written") == 2 and run.stderr.count("1 trial is missing") == 1


def test_a_record_that_is_deleted_during_the_sweep_is_missed(script):
    run = script("""
        import shutil
        tell(isolate.map(lambda x: shutil.rmtree("runs") if x == 1 else x, range(3), directory="runs", n_jobs=1))
    """)
    assert run.finish() == [[0, None, 2]] and run.stderr.count("has been deleted or moved") == 1


def test_a_forked_child_does_not_keep_a_dead_sweep_alive(script, tmp_path):
    run = script("""
        for _ in isolate.imap(abs, range(9), directory="runs"):
            if not os.fork():
                Path("forked").touch()
                time.sleep(600)
            time.sleep(600)
    """)
    wait_for((tmp_path / "forked").exists)
    run.process.kill()
    run.process.wait()
    assert status_of_folder(tmp_path / "runs")["state"] == "interrupted"


def sql(statement):
    def edit(path):
        with contextlib.closing(sqlite3.connect(path)) as db, db:
            db.execute(statement)

    return edit


def overwrite(start, data=None):
    return lambda path: path.write_bytes(
        (old := path.read_bytes())[:start] + (data + old[start + len(data) :] if data else b"")
    )


@pytest.mark.parametrize(
    ("harm", "text"),
    [
        (sql("PRAGMA user_version = 2"), "has format 2, and this isolate reads up to 1"),
        (sql("PRAGMA application_id = 7"), "another program's database"),
        (sql("DROP TABLE trials"), "is damaged"),
        (overwrite(0, b"a list of things to do"), "is damaged"),
        (overwrite(0), "is damaged"),
        (overwrite(9000), "is damaged"),
        (overwrite(8192, b"\xff" * 4096), "is damaged"),
    ],
)
def test_a_record_that_cannot_be_used_is_named_and_left_alone(tmp_path, status, harm, text):
    folder = shutil.copytree(VERSION_1, tmp_path / "runs")
    harm(folder / database.NAME)
    before = (folder / database.NAME).read_bytes()
    for use in (isolate.load, lambda folder: isolate.map(abs, [1], directory=folder)):
        with pytest.raises(isolate.IsolateError, match=text):
            use(folder)
    assert text in status(folder, code=1) and (folder / database.NAME).read_bytes() == before


def test_a_path_without_a_record(tmp_path, status):
    (tmp_path / "file").write_text("mine")
    assert "holds no record" in status(tmp_path, code=1)
    for name in ("file", "missing"):
        with pytest.raises(isolate.IsolateError, match="is not a folder"):
            isolate.load(tmp_path / name)
    with pytest.raises(isolate.IsolateError, match="it is a file, not a folder"):
        isolate.map(abs, [1], directory=tmp_path / "file")
    assert os.listdir(tmp_path) == ["file"] and (tmp_path / "file").read_text() == "mine"


def test_other_files_in_the_folder_stay_as_they_are(script, tmp_path):
    code = "tell(isolate.map(abs, [-1], directory=%r).trials[0].directory.name)"
    [name] = script(code % "first").finish()
    theirs = [tmp_path / "odd ?#% name" / path for path in ("params.json", f"{name}/params.json")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert script(code % "odd ?#% name").finish() == [f"{name}_2"]
    assert [path.read_text() for path in theirs] == ["mine", "mine"] and isolate.load(theirs[0].parent) == [1]


def test_load_in_the_script_gives_its_own_classes_and_leaves_them_alone(script):
    script("""
        import numpy as np
        SCALE = 1

        class Model:
            def scale(self):
                return SCALE

        big, data = np.zeros(3 * MIB), np.ones(MIB // 2)
        grid = {"x": [1, 2, 3], "model": Model(), "big": big.reshape(2, -1), "data": data.reshape(2, -1)}
        isolate.map(lambda x, **_: Model(), grid, directory="runs")
        trial = isolate.load("runs").trials[2]
        SCALE = 2
        assert type(trial.value) is type(trial.params["model"]) is Model and Model().scale() == 2
        assert trial.params["big"] == "<ndarray 2x1572864>" and trial.params["data"].sum() == MIB // 2
        assert os.path.getsize("runs/isolate.sqlite") < 5 * MIB
    """).finish()


def test_a_record_of_format_1_opens_and_resumes(script, tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "runs")
    results = isolate.load(folder)
    good, retried, bad, unstarted = results.trials
    assert (good.params, good.value) == ({"lr": 0.1, "shape": (2, 3)}, {"score": 0.2})
    assert [(report["attempt"], report["loss"]) for report in retried.reports] == [(1, 0.2), (2, 0.2)]
    assert [attempt.outcome for attempt in retried.history] == ["TrialCrashed", "ok"]
    assert type(bad.error.__cause__) is ValueError and type(unstarted.error) is isolate.TrialCancelled
    recorded, described = status_of_folder(folder), status_of_results(results, str(folder), interrupted=True)
    assert states(recorded) == ["interrupted", "ok", "ok", "failed", "cancelled"]
    for trial, other in zip(recorded.pop("trials"), described.pop("trials"), strict=True):
        assert other.items() <= trial.items() or trial["state"] == "failed"  # its place quotes a file
    assert described.items() <= recorded.items()
    run = script('tell(isolate.map(lambda **_: 0, {"lr": [0.2, 0.3], "shape": [(2, 3)]}, directory="runs"))')
    assert run.finish() == [[{"score": 0.4}, 0]]
