"""What the released version stored still opens, and its seeds still come out."""

import json
import pickle
import pickletools
import shutil
import sys
from pathlib import Path

import pytest

import isolate

STORED = Path(__file__).parent / "data" / "v0.1.0"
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
        assert "again" not in running.stderr.replace("delete the file to run them again", "")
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
    expected = json.loads((STORED / "seeds.json").read_text())
    assert script(f"{DEFINITIONS}\ntell(seeded_values())").finish() == [expected]
