"""Each entry point gives the answer of a loop, or is refused with the reason."""

import gzip
import json
import subprocess
import sys

import pytest

import isolate
from support import wait_for


def test_a_script_without_a_main_guard_sends_its_classes_modules_and_output(script, tmp_path):
    (tmp_path / "config.py").write_text("SCALE = 1")
    run = script("""
        import enum, gzip
        import config

        class Kind(enum.Enum):
            SMALL = 1

        config.SCALE = 10
        with open("runs", "a") as file:
            file.write("once")

        def trial(x):
            global forgotten
            forgotten = gzip.open(f"zipped{x}", "wt")
            forgotten.write("kept")
            print("café", x, "→")
            return x * config.SCALE, Kind.SMALL, os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]

        results = isolate.map(trial, {"x": [1, 2, 3]}, n_jobs=2, log_dir="logs")
        values, kinds, pids, visible = zip(*results)
        tell([values, set(kinds) == {Kind.SMALL}, len(set(pids)), visible[0]])
    """)
    assert run.finish() == [[[10, 20, 30], True, 3, "-1"]]
    assert (tmp_path / "runs").read_text() == "once"
    assert gzip.decompress((tmp_path / "zipped1").read_bytes()) == b"kept"
    assert "café 2 →\n" in (tmp_path / "logs" / "trial-1.log").read_text(encoding="utf-8")
    assert "café 2 " in run.stdout


def test_a_pool_joblib_and_optuna(script):
    [pooled, parallel, study] = script("""
        import joblib, optuna

        with isolate.Pool(n_jobs=1, reuse=True) as pool:
            tell([list(pool.map(lambda x: -x, [1, 2])), len({pool.submit(os.getpid).result() for _ in "12"})])

        isolate.register_joblib()
        with joblib.parallel_config(backend="isolate"):
            tell(joblib.Parallel(2)(joblib.delayed(abs)(x) for x in (-1, -2)))

        def objective(trial):
            x = trial.suggest_int("x", 1, 9)
            if trial.number == 1:
                raise optuna.TrialPruned
            return x * x

        study = optuna.create_study()
        isolate.optimize(study, objective, n_trials=2, n_jobs=2)
        tell([[t.state.name for t in study.trials], study.best_value == study.best_params["x"] ** 2])
    """).finish()
    assert pooled == [[-1, -2], 1] and parallel == [1, 2]
    assert study == [["COMPLETE", "PRUNED"], True]


def test_a_large_array_is_mapped_and_writes_stay_private(script):
    [(seen, untouched)] = script("""
        import mmap
        import numpy as np

        data = np.ones(8 << 20)

        def trial(x):
            base = data
            while not isinstance(base, (mmap.mmap, type(None))):
                base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
            data[0] += x
            meet(2)
            return base is not None, data[0], data * x

        results = isolate.map(trial, [1, 2], n_jobs=2, may_differ="data")
        tell([[[mapped, first, back.sum() - back[0]] for mapped, first, back in results], data[0]])
    """).finish()
    assert seen == [[True, 2, (8 << 20) - 1], [True, 3, (16 << 20) - 2]] and untouched == 1


def test_writes_to_shared_memory_arrive_or_get_a_warning(script):
    run = script("""
        from multiprocessing.shared_memory import SharedMemory
        import numpy as np

        block = SharedMemory(create=True, size=16)
        copied, file = np.ndarray(2, "i8", block.buf), np.memmap("file", "i8", "w+", shape=1)

        def trial(_):
            np.ndarray(2, "i8", block.buf)[0] = file[0] = 7

        isolate.map(trial, [0])
        tell([copied.tolist(), file.tolist()])
        isolate.map(lambda n: copied.fill(n), [1])
        tell(copied.tolist())
    """)
    assert run.finish(code=1) == [[[7, 0], [7]]]
    assert "StateError" in run.stderr and "changes `copied`" in run.stderr


@pytest.mark.parametrize("option", ["resume='r.db'", "directory='runs'"])
def test_a_killed_sweep_goes_on_and_refuses_a_second_writer(script, tmp_path, option):
    code = f"""
        def trial(name):
            with open("ran", "a") as file:
                file.write(name[0])
            isolate.report(loss=1)
            if name != "CON" and not Path("gate").exists():
                Path("waiting").touch()
                time.sleep(600)
            return name

        try:
            tell(isolate.map(trial, {{"name": ["CON", 'a:b?"*. ']}}, n_jobs=1, {option}))
        except isolate.IsolateError as error:
            tell(str(error))
    """
    first = script(code)
    wait_for((tmp_path / "waiting").exists)
    [refusal] = script(code).finish()
    assert "another" in refusal.lower()

    def status():
        command = [sys.executable, "-m", "isolate", "status", "runs", "--json"]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))["state"]

    assert "directory" not in option or status() == "running"
    first.process.kill()
    wait_for(lambda: not first.descendants())
    assert "directory" not in option or status() != "running"
    (tmp_path / "gate").touch()
    assert script(code).finish() == [["CON", 'a:b?"*. ']]
    assert (tmp_path / "ran").read_text() == "Caa"
    assert "directory" not in option or isolate.load(tmp_path / "runs") == ["CON", 'a:b?"*. ']


def test_commands_get_their_arguments_unchanged(script, tmp_path):
    value = 'a "b" %PATH% & $(x) {y} C:\\new\\'
    (tmp_path / "train.py").write_text(
        "import sys, time, isolate\n"
        "if sys.argv[1] == 'hang': time.sleep(600)\n"
        "if sys.argv[1] == 'fail': sys.exit(300)\n"
        "isolate.report(got=sys.argv[1])\n"
        "print('loss: 0.5')\n"
    )
    [(value_of, code, hung), other] = script(f"""
        train = isolate.command(r"python .\\train.py {{x}}", metrics={{"loss": r"loss: (\\S+)"}})
        results = isolate.map(train, {{"x": [{value!r}, "fail"]}}, n_jobs=2, on_error="keep")
        [hung] = isolate.map(train, {{"x": ["hang"]}}, trial_timeout=10, on_error="keep")
        tell([results[0], results[1].exit_code, str(hung)])
        tell(isolate.map(isolate.command("cmd /c echo {{x}}", metrics={{"x": r"\\d+"}}), {{"x": [7]}}))
    """).finish()
    assert value_of == {"got": value, "loss": 0.5} and code == 300 and other == [{"x": 7}]
    assert "train.py" in hung and "time.sleep(600)" in hung


def test_batch_files_other_pythons_and_the_list_of_sweeps(script, tmp_path):
    (tmp_path / "go.bat").write_text("@echo got [%~1] [%~2]")
    values = ["64,64", "k=v;C:\\new"]
    run = script(f"""
        import subprocess
        batch = isolate.command(r".\\go.bat {{x}} end", metrics={{"got": "got (.*])"}})
        tell(isolate.map(batch, {{"x": {values!r}}}, n_jobs=2, directory="runs"))
        accented = [sys.executable, "-c", "print('précision: 1')"]
        tell(isolate.command(accented, metrics={{"p": r"précision: (\\d)"}})())
        listed = subprocess.check_output([sys.executable, "-m", "isolate", "status", "--json"])
        tell([sweep["directory"] for sweep in json.loads(listed)["sweeps"]])
        isolate.command(r"cmd /c echo %Temp%")
    """)
    assert run.finish(code=1) == [
        [{"got": f"[{x}] [end]"} for x in values],
        {"p": 1},
        [str(tmp_path / "runs")],
    ]
    assert "the command has %Temp%, but no shell runs it" in run.stderr


@pytest.mark.parametrize("call", [{"ranks": 2}, {"cluster": "ray"}])
def test_what_cannot_work_is_refused_at_the_call(call):
    with pytest.raises(ValueError, match=f"{next(iter(call))}= cannot work here: .* WSL 2"):
        isolate.map(abs, [1], **call)


def test_a_line_that_needs_a_shell_is_refused_before_anything_runs(tmp_path):
    (tmp_path / "jobs.txt").write_text("cmd /c mkdir ran\npython a.py > out\n")
    command = [sys.executable, "-m", "isolate", "run", "--commands", "jobs.txt"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "line 2" in done.stderr and "POSIX shell" in done.stderr
    assert not (tmp_path / "ran").exists()
