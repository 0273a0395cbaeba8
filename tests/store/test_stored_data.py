"""What the released version stored still opens, and its seeds still come out."""

import contextlib
import fcntl
import json
import pickle
import pickletools
import shutil
import sqlite3
import sys

import pytest

import isolate
from support import DATA

STORED = DATA / "v0.1.0"
DEFINITIONS = (STORED / "program.py").read_text().partition('if __name__ == "__main__"')[0]
# The files hold bytecode, and so do the keys of some points.
written_here = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Python 3.11 wrote the files")


@pytest.fixture
def resume(script, tmp_path):
    """Resume the stored program's sweep, then run `checks`. No trial may run again."""

    def run(function, name, checks):
        shutil.copy(STORED / f"{name}.sqlite", tmp_path)
        running = script(
            f"{DEFINITIONS}\nbegan = time.time()\n"
            f"results = isolate.map({function}, {function.upper()}, resume='{name}.sqlite', devices='cpu')\n"
            f"assert all(trial.history[-1].began < began for trial in results.trials)\n{checks}"
        )
        told = running.finish()
        assert "again" not in running.stderr
        return told

    return run


@written_here
def test_a_resume_file_of_plain_values(resume):
    checks = """
score, nested, cached, dispatching, ours = results
assert score == Score(0.75) and type(nested) is isolate.Results
assert ours == (isolate.Context(4), isolate.Device(0, "GPU-0", "card", 2, 1), isolate.Usage(3), isolate.device)
tell([nested[0], nested[1].summary, cached(1), cached.cache_info().maxsize, dispatching(1), dispatching("")])
"""
    failure = "raised ZeroDivisionError: division by zero"
    assert resume("plain", "plain", checks) == [[0.5, failure, 2, 4, "a number", "something"]]


@pytest.mark.frameworks
@written_here
def test_a_resume_file_of_tensors_and_models(resume):
    checks = """
import torch
(whole, view, small), module, scripted, tensor, model, history = results
whole += 1
tell([view.tolist(), small.tolist(), module(torch.ones(2)).item(), scripted(torch.ones(2)).item()])
tell([tensor.tolist(), [float(m(np.ones((1, 2)))[0, 0]) for m in (model, history.model)], history.history])
"""
    assert resume("with_frameworks", "frameworks", checks) == [
        [[3, 4], [5, 6], 5, 5],
        [[1, 1], [2, 2], {"loss": [4, 4]}],
    ]


def test_pickled_results_load_and_are_written_again_under_public_names():
    results = pickle.loads((STORED / "results.pickle").read_bytes())
    good, bad = results.trials
    assert type(results) is isolate.Results and results == [0.5, bad.error]
    assert (good.params, good.attempts, good.history[0].outcome) == (2, 1, "ok")
    assert type(bad.error) is isolate.TrialFailed and bad.error.raised_by_function
    texts = {text for _, text, _ in pickletools.genops(pickle.dumps(results)) if isinstance(text, str)}
    assert "isolate" in texts and not [text for text in texts if text.startswith("isolate.")]


@written_here
def test_seeded_trials_keep_their_values(script):
    mapped, pooled, launched = json.loads((STORED / "seeds.json").read_text())
    # The last six points hold isolate's own classes and functions, which have other names now.
    told = script(f"{DEFINITIONS}\ndel MIXED[-6:]\ntell(seeded_values())").finish()
    assert told == [[mapped[:-6], pooled, launched]]


SECOND = DATA / "441672c"
SECOND_DEFINITIONS = (SECOND / "program.py").read_text().partition('if __name__ == "__main__"')[0]
CALL = """
began = time.time()
trials = sweep(GRID | {"lr": %s}, %s).trials
assert all(trial.value["seed"] == trial.seed and trial.reports[0]["loss"] == trial.params["lr"] for trial in trials)
tell([[t.value["score"].accuracy, t.history[-1].began > began, t.value["went_on"], t.outdated] for t in trials])
"""


def test_a_killed_sweeps_folder_opens_goes_on_and_is_checked_from_then_on(script, tmp_path):
    folder = shutil.copytree(SECOND / "runs", tmp_path / "runs")
    before = {path: path.read_bytes() for path in folder.glob("isolate.*")}
    with pytest.warns(isolate.IsolateWarning):
        trials = isolate.load(folder).trials
    assert [(type(t.error).__name__, t.outdated, len(t.reports)) for t in trials] == [
        *[("NoneType", True, 1), ("NoneType", False, 1), ("TrialFailed", False, 1)],
        *[("TrialCancelled", False, 1), ("TrialCancelled", False, 0)],
    ]
    assert trials[1].value == {"score": "Score(accuracy=0.2)", "seed": trials[1].seed, "went_on": False}
    assert before == {path: path.read_bytes() for path in folder.glob("isolate.*")}

    def run(grid, options=""):
        running = script(SECOND_DEFINITIONS + CALL % (grid, f"directory='runs'{options}"))
        return running.finish()[0], running.stderr.count("from before isolate knew")

    old = [[1.0, False, False, True], [0.2, False, False, False]]
    assert run([0.1, 0.3, 0.4]) == ([old[0], [0.3, True, True, False], [0.4, True, True, False]], 1)
    assert run([0.1, 0.2]) == (old, 0)
    assert run([0.1, 0.2], ", scale=2") == ([[0.2, True, False, False], [0.4, True, False, False]], 0)


def test_a_folder_in_which_the_last_release_still_runs_is_left_to_it(tmp_path):
    folder = shutil.copytree(SECOND / "runs", tmp_path / "runs")
    with open(folder / "isolate.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(isolate.IsolateError, match=r"in use .*older version"):
            isolate.map(abs, [1], directory=folder)


@pytest.mark.parametrize("killed", [False, True])
def test_a_resume_file_of_format_2_opens_goes_on_and_is_checked_from_then_on(script, tmp_path, killed):
    shutil.copy(SECOND / "sweep.db", file := tmp_path / "sweep.db")
    if killed:  # in the middle of a write, which its journal can undo
        with contextlib.closing(sqlite3.connect(shutil.copy(file, tmp_path / "open.db"))) as db:
            db.execute("PRAGMA cache_size = 1")
            db.execute("UPDATE pieces SET data = zeroblob(1000000)")
            for ending in ("", "-journal"):
                shutil.copy(tmp_path / f"open.db{ending}", f"{file}{ending}")
    with pytest.warns(isolate.IsolateWarning, match="as its text"):
        assert [t.value["seed"] == t.seed for t in isolate.load(file).trials] == [True] * 3

    def run(grid, options=""):
        return script(SECOND_DEFINITIONS + CALL % (grid, f"resume='sweep.db'{options}")).finish()[0]

    assert [row[:2] for row in run([0.2, 0.3, 0.2])] == [[0.2, False], [0.3, True], [0.2, False]]
    assert [row[:2] for row in run([0.1, 0.2], ", scale=2")] == [[0.2, True], [0.4, True]]
    assert [row[:2] for row in run([0.1, 0.2])] == [[0.1, False], [0.2, False]]


def test_results_that_the_last_release_pickled_gain_the_new_fields(script):
    code = f"results = pickle.loads({(SECOND / 'results.pickle').read_bytes()})\n"
    code += "tell([[trial.outdated, trial.seed] for trial in results.trials])"
    assert script(SECOND_DEFINITIONS + code).finish()[0][0] == [False, 1279319601]
