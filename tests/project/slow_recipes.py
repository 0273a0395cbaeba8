"""The recipes that take too long for every run of CI. `.ci/recipes` runs them."""

import json
import re
import shlex
import subprocess
import sys
import urllib.request

import recipes

from support import wait_for


def test_keras(script):
    checks = """
        trial = results.trials[1]
        model = keras.saving.load_model(trial.directory / "model.keras")
        tell([epochs(trial, "loss"), int(model.optimizer.iterations)])
    """
    assert recipes.run(script, "Keras", checks) == [[recipes.EPOCHS, 6 * 8]]


def test_hugging_face(script):
    checks = """
        trial = isolate.load("runs/bert").trials[1]
        assert trial.params == study.trials[-1].params and trial.value == study.trials[-1].value
        tell([[epoch - 1, attempt] for epoch, attempt in epochs(trial, "eval_loss")])
    """
    assert recipes.run(script, "Hugging Face", checks) == [recipes.EPOCHS]


def test_tensorboard(script, tmp_path):
    [names] = recipes.run(
        script, "TensorBoard", "tell([t.directory.name for t in isolate.last_results().trials])"
    )
    _, _, *arguments = shlex.split(recipes.block("TensorBoard", "console"))
    local = ["--host", "127.0.0.1", "--port", "0", "--load_fast", "false"]
    command, log = [sys.executable, "-m", "tensorboard.main", *arguments, *local], tmp_path / "server.log"
    with log.open("w") as errors, subprocess.Popen(command, cwd=tmp_path, stderr=errors) as server:
        try:
            address = wait_for(lambda: re.search(r"http://127.0.0.1:\d+/", log.read_text()))[0]

            def get(path):
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                    address + path
                ) as answer:
                    return json.load(answer)

            def steps(name):
                return [step for _, step, _ in get(f"data/plugin/scalars/scalars?tag=loss&run={name}")]

            wait_for(lambda: sorted(get("data/plugin/scalars/tags")) == names)
            wait_for(lambda: all(steps(name) == list(range(6)) for name in names), 30)
        finally:
            server.kill()


def test_mlflow(script):
    checks = """
        names = {trial.directory.name: trial.params["lr"] for trial in isolate.last_results().trials}
        runs = mlflow.search_runs(output_format="list")
        tell(sorted([names[r.info.run_name], r.data.params, r.data.metrics, r.info.status] for r in runs))
    """
    expected = [[lr, {"lr": str(lr)}, {"loss": 1 / (1 + lr * 5)}, "FINISHED"] for lr in (0.1, 0.3)]
    assert recipes.run(script, "MLflow", checks) == [expected]


def test_wandb(script):
    checks = """
        for trial in isolate.last_results().trials:
            runs = sorted(trial.directory.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
            last = str(1 / (1 + trial.params["lr"] * 5))
            tell([len(runs), *(text.encode() in runs[-1].read_bytes() for text in (trial.directory.name, last))])
    """
    assert recipes.run(script, "W&B", checks) == [[1, True, True], [2, True, True]]


def test_keras_tuner(script):
    checks = "tell([[trial.status, trial.score] for trial in tuner.oracle.get_best_trials(9)])"
    run = script(recipes.block("KerasTuner") + checks)
    [trials] = run.finish()
    assert [status for status, _ in trials] == ["COMPLETED"] * 4 and trials[0][1] < min(trials[-1][1], 0.1)
    assert "IsolateWarning" not in run.stderr


def test_keras_tuner_has_a_trial_on_each_gpu(script, machine):
    """The simulated driver runs no kernels, so these trials only say where they are."""
    where = "def train(hp):\n    meet(2)\n    Path(f'on-{isolate.current().gpus[0]}').touch()\n    return 1.0\n\n\n"
    code = re.sub(r"def train.*?\n\n\n", where, recipes.block("KerasTuner"), flags=re.DOTALL)
    assert script(code + "tell(len(list(Path().glob('on-*'))))", on=machine([8192, 8192])).finish() == [2]
