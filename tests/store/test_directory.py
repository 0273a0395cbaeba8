"""`directory=`: each trial's folder, and what the next call finds there."""

import json
import os
import re
import signal

import pytest

import isolate
from isolate._store.names import folder_name
from support import wait_for

# Goes on from its checkpoint, and stops in the third epoch if there is a file `hold`.
TRAIN = """
def train(lr):
    folder = isolate.current().directory
    start = int((folder / "last").read_text()) if (folder / "last").exists() else 0
    for epoch in range(start, 4):
        if lr == 2 and epoch == 2 and Path("hold").exists():
            Path("held").touch()
            time.sleep(600)
        isolate.report(epoch=epoch, loss=lr / (epoch + 1))
        (folder / "last").write_text(str(epoch + 1))
    return [start, folder.name, os.getpid()]
"""


def test_a_folder_follows_the_point_and_results_are_kept(script, tmp_path):
    code = """
results = isolate.map(train, {"lr": %s}, directory="runs/lr")
tell([results, [str(trial.directory) for trial in results.trials], [len(t.reports) for t in results.trials]])
"""
    [(first, folders, _)] = script(TRAIN + code % [1, 1, 3]).finish()
    assert folders == [str(tmp_path / "runs/lr" / name) for _, name, _ in first] and len(set(folders)) == 3
    assert re.fullmatch(r"lr-3-[0-9a-f]{8}", first[2][1]) and first[1][1] == first[0][1] + "-2"
    assert json.loads((tmp_path / folders[2] / "params.json").read_text()) == {"lr": 3}

    run = script(TRAIN + code % [3, 5, 1])
    [(second, _, reports)] = run.finish()
    assert [second[0], second[2]] == [first[2], first[0]] and second[1][0] == 0 and reports == [4, 4, 4]
    assert run.stderr == f"isolate: Skipped 2 of 3 trials, already finished in {tmp_path}/runs/lr.\n"
    loaded = isolate.load(tmp_path / "runs/lr")
    assert loaded == [*second, first[1]] and [trial.index for trial in loaded.trials] == [0, 1, 2, 3]
    assert not (tmp_path / "isolate-runs").exists()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_the_next_call_goes_on_from_the_checkpoint(script, tmp_path, stop):
    code = (
        TRAIN
        + """
[_, trial, _] = isolate.map(train, {"lr": [1, 2, 3]}, directory="runs", n_jobs=1).trials
tell([trial.value[0], [[r["epoch"], r["attempt"]] for r in trial.reports], [a.outcome for a in trial.history]])
"""
    )
    (tmp_path / "hold").touch()
    run = script(code)
    wait_for(
        lambda: (tmp_path / "held").exists() and len(isolate.load(tmp_path / "runs").trials[1].reports) == 2
    )
    run.process.send_signal(stop)
    run.finish(-stop)
    assert [type(value) for value in isolate.load(tmp_path / "runs")] == [list, *[isolate.TrialCancelled] * 2]
    (tmp_path / "hold").unlink()
    run = script(code)
    assert run.finish() == [[2, [[0, 1], [1, 1], [2, 2], [3, 2]], ["TrialCancelled", "ok"]]]
    assert "Skipped 1 of 3" in run.stderr and "Warning" not in run.stderr
    [log] = tmp_path.glob("runs/lr-2-*/trial.log")
    assert re.findall(r"attempt \d (started|ended)", log.read_text()) == ["started", "ended"] * 2


def test_retries_find_the_folder_and_the_log_marks_each_attempt(script, tmp_path):
    [(value, log, text)] = script("""
        def train(x):
            here = isolate.current()
            os.chdir("/")
            print("attempt", here.attempt, end="", flush=True)
            (here.directory / str(here.attempt)).touch()
            if here.attempt == 1:
                os.kill(os.getpid(), 9)
            assert here.attempt == 3 and not x
            return sorted(os.listdir(here.directory))

        good, bad = isolate.map(train, [0, 1], directory="runs", retries=2, on_error="keep").trials
        tell([good.value, (good.directory / "trial.log").read_text(), str(bad.error).replace(str(bad.directory), "")])
    """).finish()
    assert value == ["1", "2", "3", "params.json", "trial.log"] and text.endswith("Full output: /trial.log")
    marks = re.findall(r"^=== \S+ \S+ attempt (\d \w+).*?(?:: (.*))? ===$|^(attempt \d)$", log, re.MULTILINE)
    assert ["".join(mark) for mark in marks] == [
        *("1 started", "attempt 1", "1 endedTrialCrashed"),
        *("2 started", "attempt 2", "2 endedTrialFailed"),
        *("3 started", "attempt 3", "3 endedit returned"),
    ]
    assert "died of SIGKILL" in log and "AssertionError" in log


def test_deleting_a_trials_folder_or_the_record_starts_afresh(script, tmp_path):
    run = script("""
        import shutil

        def train(_):
            found = (isolate.current().directory / "last").exists()
            (isolate.current().directory / "last").touch()
            isolate.report(found=found)
            raise ValueError

        def sweep():
            [trial] = isolate.map(train, [0], directory="runs", on_error="keep").trials
            return trial, [[report["attempt"], report["found"]] for report in trial.reports]

        shutil.rmtree(sweep()[0].directory)
        first, again = sweep()
        assert isolate.load("runs").trials[0].reports == first.reports
        os.remove("runs/isolate.sqlite")
        second, anew = sweep()
        tell([again, anew, [first.directory.name, second.directory.name]])
    """)
    [(again, anew, folders)] = run.finish()
    assert run.stderr.count("IsolateWarning") == 1 and f"{folders[0]} is not in the record" in run.stderr
    assert again == anew == [[1, False]] and folders[1] == folders[0] + "_2"


def test_it_works_together_with_resume_and_log_dir(script, tmp_path):
    [told] = script("""
        def train(x):
            print("hello")
            isolate.report(x=x)
            return os.getpid()

        def sweep(grid, **options):
            return [[trial.value, len(trial.reports)] for trial in isolate.map(train, grid, **options).trials]

        in_file, in_folder = sweep([0], resume="runs/sweep.db"), sweep([1], directory="runs")
        both = sweep([0, 1, 2], directory="runs", resume="runs/sweep.db", log_dir="runs/logs")
        assert both[:2] == in_file + in_folder
        tell([both, sweep([0, 1, 2], resume="runs/sweep.db"), sweep([0, 1, 2], directory="runs")])
    """).finish()
    assert told[0] == told[1] == told[2] and [reports for _, reports in told[0]] == [1, 1, 1]
    assert [path.read_text() for path in (tmp_path / "runs/logs").iterdir()] == ["hello\n"]


def test_without_directory_a_folder_is_made_at_first_use(script, tmp_path):
    [(unused, first, second)] = script("""
        def train(x, **_):
            os.chdir("/")
            if x:
                (isolate.current().directory / str(isolate.current().attempt)).touch()
                assert isolate.current().attempt == 2

        def sweep(grid):
            return [t.directory and str(t.directory) for t in isolate.map(train, grid, retries=1).trials]

        unused = sweep([0])
        assert not os.path.exists("isolate-runs") and isolate.current().directory == Path.cwd()
        tell([unused, sweep({"x": [0, 1, 1]}), sweep({"x": [0, 1, 1]})])
    """).finish()
    folders = {*first[1:], *second[1:]}
    assert unused == first[:1] == second[:1] == [None] and len(folders) == 4
    assert set(map(str, tmp_path.glob("isolate-runs/*/*"))) == folders
    assert all(sorted(os.listdir(folder)) == ["1", "2", "params.json"] for folder in folders)


def test_a_process_that_a_trial_starts_has_its_folder(script):
    script("""
        import multiprocessing

        def where():
            return isolate.current().directory

        def train(_):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.apply(where)

        results = isolate.map(train, [0, 1], directory="runs", reuse=True, n_jobs=1)
        assert results == [trial.directory for trial in results.trials]
    """).finish()


AWKWARD = ["../../up", "/etc/x", "a/b", "a_b", "..", ".", "", " ", "-rf", "A", "a", "x" * 999, "x" * 998]
AWKWARD += [
    "é",
    "è",
    "\0",
    "a\nb",
    "\x1b[31m",
    "\udc80",
    "$(id)",
    "isolate.sqlite",
    None,
    "None",
    1,
    "1",
    1.0,
]


def test_parameters_stay_text_in_a_folders_name(script, tmp_path):
    for point in (
        *AWKWARD,
        *({value: value} for value in AWKWARD),
        dict.fromkeys(AWKWARD),
        [AWKWARD],
        10**5000,
    ):
        assert re.fullmatch(r"[\w+][\w.+-]{0,59}-end", name := folder_name(point, "end"), re.ASCII)
        assert ".." not in name
    assert folder_name("Aux.yaml", "end") == "Aux_yaml-end"  # Windows would take it for a device
    [names] = script(f"""
        where = lambda _: str(isolate.current().directory)
        tell(isolate.map(where, {AWKWARD!a}, directory="a/runs", reuse=True))
    """).finish()
    assert {os.path.dirname(name) for name in names} == {str(tmp_path / "a/runs")}
    assert len({name.lower() for name in names}) == len(AWKWARD) and os.listdir(tmp_path / "a") == ["runs"]
    assert [trial.params for trial in isolate.load(tmp_path / "a/runs").trials] == AWKWARD


def test_imap_resumes_and_records_a_point_that_cannot_be_sent(script, tmp_path):
    run = script("""
        import threading

        def sweep(grid):
            return {t.index: t.value for t in isolate.imap(lambda _: os.getpid(), grid, directory="runs")}

        first = sweep(iter([1, 2, threading.Lock()]))
        errors = [str(error) for error in isolate.load("runs")[2:]]
        tell([first, sweep(iter([1, 2])), sweep([1, 2]), errors])
    """)
    [(first, lazy, listed, [error])] = run.finish()
    assert first.pop("2") is None and first == lazy == listed and "could not be sent" in error
    assert re.findall(r"Skipped [^,]*", run.stderr) == ["Skipped 2 trials", "Skipped 2 of 2 trials"]


def test_pool_launch_and_joblib_run_again_in_the_same_folders(script, tmp_path):
    [told] = script("""
        import joblib

        def count(x):
            path = isolate.current().directory / f"rank-{isolate.current().rank}"
            path.write_text(path.read_text() + "x" if path.exists() else "x")
            return len(path.read_text())

        def other(x):
            return count(x)

        isolate.register_joblib()
        told = []
        for calls in ([(count, 1), (other, 1), (count, 1)], [(count, 2), (other, 1), (count, 1)]):
            with isolate.Pool(directory="pool") as pool:
                pooled = [future.result() for future in [pool.submit(*call) for call in calls]]
            with joblib.parallel_config(backend="isolate", directory="joblib"):
                parallel = joblib.Parallel()(joblib.delayed(fn)(x=x) for fn, x in calls)
            told.append([pooled, parallel, isolate.launch(count, 1, ranks=2, directory="launch")])
        tell(told)
    """).finish()
    assert told == [[[1, 1, 1], [1, 1, 1], [1, 1]], [[1, 2, 2], [1, 2, 2], [2, 2]]]
    for name, params, values in [
        ("pool", [2, 1, 1, 1], [1, 2, 2, 1]),
        ("joblib", [{"x": 2}, *[{"x": 1}] * 3], [1, 2, 2, 1]),
        ("launch", [(1,)], [[2, 2]]),
    ]:
        loaded = isolate.load(tmp_path / name)
        assert (loaded, [trial.params for trial in loaded.trials]) == (values, params)


def test_a_pools_waiting_and_cancelled_calls_are_in_the_record(script):
    script("""
        def summaries():
            return [trial.error and trial.error.summary for trial in isolate.load("runs").trials]

        with isolate.Pool(directory="runs", n_jobs=1) as pool:
            futures = [pool.submit(lambda _: wait_for(Path("go").exists, 30), x) for x in range(3)]
            futures[1].cancel()
            wait_for(lambda: summaries() == ["is still running", "was cancelled", "is still waiting"], 20)
            Path("go").touch()
        assert summaries() == [None, "was cancelled", None]
    """).finish()


def test_optuna_records_parameters_and_tells_pruned_from_done(script, tmp_path):
    [(chosen, last, folders)] = script("""
        import optuna

        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            folder = isolate.current().directory
            found = (folder / "last").exists()
            (folder / "last").touch()
            trial.report(x, 0)
            isolate.report(found=found)
            if trial.number == 1:
                raise optuna.TrialPruned
            if trial.number == 3:
                os._exit(1)
            return float("nan") if trial.number == 2 else x

        study = optuna.create_study(study_name="same")
        isolate.optimize(study, objective, 4, directory="runs", retries=1, n_jobs=1)
        last = [[t.params, t.value, t.pruned, t.ok] for t in isolate.last_results().trials]
        isolate.optimize(optuna.create_study(study_name="same"), objective, 1, directory="runs")
        assert study.trials[4].params == study.trials[3].params
        tell([[t.params for t in study.trials[:4]], last, len(list(Path("runs").glob("*/last")))])
    """).finish()
    new, *trials = isolate.load(tmp_path / "runs").trials
    trials = [trials[-1], *trials[:-1]]  # the new study took the number 0
    values = [chosen[0]["x"], None, None, chosen[3]["x"]]
    expected = list(map(list, zip(chosen, values, [0, 1, 0, 0], [1, 1, 0, 1], strict=True)))
    assert [[t.params, t.value, t.pruned, t.ok] for t in trials] == last == expected
    assert "nan is not acceptable" in str(trials[2].error)
    assert [report["found"] for t in (trials[3], new) for report in t.reports if "found" in report] == [
        False,
        True,
        False,
    ]
    assert [json.loads((t.directory / "params.json").read_text()) for t in trials] == chosen and folders == 5


@pytest.mark.parametrize(
    ("callback", "sampler"),
    [
        ("optuna.storages.RetryFailedTrialCallback()", None),
        (None, "optuna.samplers.GridSampler({'x': [0.2]})"),
    ],
)
def test_a_point_that_optuna_runs_again_after_a_kill_finds_its_folder(script, tmp_path, callback, sampler):
    code = f"""
        import optuna, warnings
        warnings.simplefilter("ignore")

        def objective(trial):
            x, last = trial.suggest_float("x", 0, 1), isolate.current().directory / "last"
            if not last.exists():
                last.write_text(str(x))
                Path("held").touch()
                time.sleep(600)
            return float(last.read_text()) - x

        storage = optuna.storages.RDBStorage("sqlite:///study.db", failed_trial_callback={callback})
        study = optuna.create_study(storage=storage, sampler={sampler}, study_name="s", load_if_exists=True)
        isolate.optimize(study, objective, 1, directory="runs", trial_timeout=30)
        tell([trial.value for trial in study.trials])
    """
    run = script(code)
    wait_for((tmp_path / "held").exists)
    run.process.kill()
    run.finish(-signal.SIGKILL)
    assert script(code).finish() == [[None, 0]]
    [trial] = isolate.load(tmp_path / "runs").trials
    assert (trial.index, trial.attempts, trial.value) == (1, 2, 0)


def test_a_retry_after_running_out_of_memory_finds_the_folder(script, machine):
    [told] = script(
        """
        def train(_):
            here = isolate.current()
            (here.directory / str(here.attempt)).touch()
            if here.attempt == 1:
                raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
            return sorted(path.name for path in here.directory.glob("?"))

        isolate.map(train, [0], per_device=2, directory="runs")
        [trial] = isolate.load("runs").trials
        tell([trial.value, [[attempt.outcome, attempt.indices] for attempt in trial.history]])
        """,
        on=machine([16384]),
    ).finish()
    assert told == [["1", "2"], [["TrialOutOfMemory", [0]], ["ok", [0]]]]
