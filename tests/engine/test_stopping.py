"""SIGTERM from a batch system, and `stop_timeout`. A save takes longer than the default second of grace."""

import contextlib
import os
import signal
import sys
import textwrap
import time

import psutil
import pytest

import isolate
from support import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests walk Linux's process tree")

# It goes on from its checkpoint. Otherwise it waits for SIGTERM, saves, and ends as if it had finished.
TRAIN = """
import os, signal, sys, time
from pathlib import Path

def train(name, seconds):
    checkpoint, told = Path(f"{name}.saved"), []
    if checkpoint.exists() or Path("requeued").exists():
        return print("acc: 0.9")

    def hear(*_):
        told.append(1)
        signal.signal(signal.SIGTERM, hear)  # as a handler of another language, it would run again

    signal.signal(signal.SIGTERM, hear)
    Path(f"{name}.up").touch()
    while not told:
        time.sleep(0.01)
    time.sleep(float(seconds))
    print("saving", "." * 200_000, "saved", flush=True)  # more than a pipe holds
    checkpoint.write_text(f"told {len(told)}")

if __name__ == "__main__":
    train(*sys.argv[1:])
"""
KINDS = """
import subprocess, train
python = f"{sys.executable} train.py {{name}} {{seconds}}"
script, wrapper = isolate.command(python), isolate.command(f"sh -c '{python}; true'")

def any_kind(name, seconds):
    if name == "function":
        train.train(name, seconds)
    elif name == "child":
        subprocess.run([sys.executable, "train.py", name, str(seconds)])
    else:
        {"script": script, "wrapper": wrapper}[name](name=name, seconds=seconds)
    return name
"""
NAMES = ["function", "child", "script", "wrapper"]


@pytest.fixture
def sweep(script, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    return lambda code: script(KINDS + textwrap.dedent(code), name="sweep.py")


def wait_until_up(folder, count):
    wait_for(lambda: len(list(folder.glob("*.up"))) >= count, limit=30)


def terminate(run, order):
    caller = psutil.Process(run.pid)
    everyone = [caller, *caller.children(recursive=True)]
    for process in {"caller only": [caller], "caller first": everyone, "caller last": everyone[::-1]}[order]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
        time.sleep(0.03)


def saved(folder):
    return {path.stem: path.read_text() for path in folder.glob("*.saved")}


@pytest.mark.slow("portable")
@pytest.mark.slow("caller first")
@pytest.mark.slow("caller last")
@pytest.mark.parametrize("order", ["caller only", "caller first", "caller last"])
@pytest.mark.usefixtures("both_ways")
def test_a_stopped_job_saves_and_goes_on_when_it_is_requeued(sweep, tmp_path, order):
    code = f"""
        grid = {{"name": {[*NAMES, "waiting"]}, "seconds": 1.5}}
        def trial(name, seconds):
            return train.train(name, seconds) or name if name == "waiting" else any_kind(name, seconds)
        tell(isolate.map(trial, grid, n_jobs=4, retries=1, directory="runs", output="quiet"))
    """
    run = sweep(code)
    wait_until_up(tmp_path, 4)
    terminate(run, order)
    run.process.wait(20)
    assert saved(tmp_path) == dict.fromkeys(NAMES, "told 1")  # before the caller has gone
    assert run.finish(-signal.SIGTERM) == [] and run.stderr == ""
    assert not (tmp_path / "waiting.up").exists()
    trials = isolate.load(tmp_path / "runs").trials
    assert [[each.outcome for each in t.history] for t in trials] == [["TrialCancelled"]] * 4 + [[]]
    assert all("saved" in (t.directory / "trial.log").read_text() for t in trials[:4])
    (tmp_path / "requeued").touch()
    assert sweep(code).finish() == [[*NAMES, "waiting"]]


@pytest.mark.slow("script")
@pytest.mark.parametrize("kind", ["any_kind", "script", "wrapper"])
def test_a_trial_that_has_ended_before_the_caller_is_told_has_not_finished(sweep, tmp_path, kind):
    run = sweep(f"""
        grid = {{"name": ["function", "waiting"], "seconds": 0}}
        isolate.map({kind}, grid, n_jobs=1, retries=1, directory="runs", output="quiet")
    """)
    wait_until_up(tmp_path, 1)
    terminate(run, "caller last")
    run.finish(-signal.SIGTERM)
    first, second = isolate.load(tmp_path / "runs").trials
    assert [each.outcome for each in first.history] == ["TrialCancelled"] and not second.history


def test_a_sigterm_to_one_trial_fails_only_that_one(script):
    [errors, handler] = script("""
        import multiprocessing, signal

        def trial(how):
            if how != "dies":
                signal.signal(signal.SIGTERM, handler := lambda *_: None if how == "returns" else os._exit(0))
                assert signal.getsignal(signal.SIGTERM) is handler
            if how != "ends its child":
                return signal.raise_signal(signal.SIGTERM)
            child = multiprocessing.get_context("fork").Process(target=lambda: signal.raise_signal(signal.SIGTERM))
            child.start(), child.join()

        results = isolate.map(trial, ["dies", "returns", "ends its child"], n_jobs=3, reuse=True, on_error="keep")
        tell([t.error and [type(t.error).__name__, t.error.signal] for t in results.trials])
        tell(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
    """).finish(limit=20)
    assert errors == [["TrialCrashed", signal.SIGTERM]] * 2 + [None] and handler


CALLERS = {
    "pool": "with isolate.Pool() as pool: tell(str(pool.submit(any_kind, 'function', 1.5).exception()))",
    "busy with imap": """
        for _ in isolate.imap(lambda n: n and any_kind("function", 1.5), [0, 1], n_jobs=2): time.sleep(600)
    """,
    "own handler": """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
        isolate.map(any_kind, {"name": "function", "seconds": 1.5})
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("caller", CALLERS)
def test_any_caller_waits_for_its_trials(sweep, tmp_path, caller):
    run = sweep(CALLERS[caller])
    wait_until_up(tmp_path, 1)
    terminate(run, "caller first")
    run.process.wait(20)
    assert saved(tmp_path) == {"function": "told 1"}
    assert run.finish(3 if caller == "own handler" else -signal.SIGTERM) == []


@pytest.mark.slow("timeout")
@pytest.mark.parametrize("why", ["timeout", "ctrl-c"])
def test_stop_timeout_holds_for_our_own_signal(sweep, tmp_path, why):
    run = sweep(f"""
        grid = [dict(name=name, seconds=600 if name == "child" else 1.2) for name in {NAMES}]
        options = dict(n_jobs=4, stop_timeout=2.5, directory="runs", output="quiet", on_error="keep")
        try:
            isolate.map(any_kind, grid, trial_timeout={4 if why == "timeout" else None}, **options)
        except KeyboardInterrupt:
            pass
        tell([type(t.error).__name__ for t in isolate.last_results().trials])
    """)
    if why == "ctrl-c":
        wait_until_up(tmp_path, 4)
        os.kill(run.pid, signal.SIGINT)
    assert run.finish(limit=20) == [["TrialTimeout" if why == "timeout" else "TrialCancelled"] * 4]
    assert saved(tmp_path) == dict.fromkeys(["function", "script", "wrapper"], "told 1")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_objective_that_saves_can_still_use_its_trial(sweep, tmp_path, number):
    run = sweep("""
        import optuna

        def objective(trial):
            train.train("function", 0)
            trial.set_user_attr("checkpoint", "function.saved")
            Path("asked.saved").write_text(trial.user_attrs["checkpoint"])
            return 1

        isolate.optimize(optuna.create_study(), objective, n_trials=3, n_jobs=1, stop_timeout=200)
    """)
    wait_until_up(tmp_path, 1)
    os.kill(run.pid, number)
    run.finish(-number, limit=20)
    assert saved(tmp_path) == {"function": "told 1", "asked": "function.saved"}


@pytest.mark.slow
@pytest.mark.parametrize("order", ["caller only", "caller last"])
def test_a_rank_that_has_saved_does_not_cut_the_others_short(sweep, tmp_path, order):
    run = sweep("isolate.launch(lambda: train.train(rank := isolate.current().rank, 2 * rank), ranks=2)")
    wait_until_up(tmp_path, 2)
    terminate(run, order)
    run.finish(-signal.SIGTERM, limit=20)
    assert saved(tmp_path) == {"0": "told 1", "1": "told 1"}


def test_a_second_ctrl_c_does_not_wait(script, tmp_path):
    run = script("""
        import signal
        def trial(_):
            signal.signal(signal.SIGTERM, lambda *_: Path("told.up").touch())
            Path("trial.up").touch()
            time.sleep(600)
        isolate.map(trial, [0], stop_timeout=600)
    """)
    for count in (1, 2):
        wait_until_up(tmp_path, count)
        os.kill(run.pid, signal.SIGINT)
    run.finish(-signal.SIGINT, limit=20)


@pytest.mark.slow
@pytest.mark.parametrize("line", ["{python} {arguments}", "sh -c '{python} {arguments}; true'"])
def test_a_pruned_command_has_its_time_to_save(script, tmp_path, line):
    reporting = """
    while not told:
        if name == "5":
            print("loss", name, flush=True)
        else:
            return print(f"loss {name}\\n" * 30)
"""
    (tmp_path / "train.py").write_text(TRAIN.replace("\n    while not told:\n", reporting))
    line = line.format(python=sys.executable, arguments="train.py {name} 1.5")
    [pruned] = script(f"""
        import optuna
        command = isolate.command({line!r}, {{"loss": "loss (.*)"}})
        options = dict(n_jobs=1, minimize="loss", stop_timeout=20, exit_timeout=1, output="quiet", directory="runs")
        results = isolate.map(command, {{"name": [1, 5]}}, prune=optuna.pruners.ThresholdPruner(upper=2), **options)
        tell([t.pruned for t in results.trials])
    """).finish()
    assert pruned == [False, True] and saved(tmp_path) == {"5": "told 1"}


def test_a_trial_is_no_task_of_the_launcher_above(script):
    variables = {"SLURM_PROCID": "1", "SLURM_NTASKS": "3", "OMPI_COMM_WORLD_RANK": "1", "SLURM_JOB_ID": "7"}
    run = script(f"tell(isolate.map(os.getenv, {list(variables)}, n_jobs=1, reuse=True))", env=variables)
    assert run.finish() == [[None, None, None, "7"]]
