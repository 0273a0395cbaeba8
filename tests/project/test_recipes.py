"""The recipes for PyTorch, Lightning and scikit-learn. `.ci/recipes` runs the others."""

import re
import signal

import pytest
import recipes

from support import ROOT

pytestmark = [pytest.mark.frameworks, pytest.mark.slow]


def test_pytorch_ends_as_if_it_had_not_been_killed(script):
    checks = """
        through = isolate.map(train, {"lr": [0.01]}, seed=0)
        tell([epochs(results.trials[1], "loss"), results[1] == through[0]])
    """
    assert recipes.run(script, "PyTorch", checks) == [[recipes.EPOCHS, True]]


def test_four_lightning_trials_at_once_keep_their_own_checkpoints(script):
    checks = """
        trials = isolate.load("runs/lightning").trials
        best = [Model.load_from_checkpoint(trial.directory / "best.ckpt") for trial in trials]
        for trial, model in zip(trials, best):
            lowest = min(report["val_loss"] for report in trial.reports)
            assert model.hparams.lr == trial.params["lr"] and trial.value == lowest
            assert abs(model.training_step(x).item() - lowest) < 1e-6
        first = [trial.history[0] for trial in trials]
        assert max(attempt.began for attempt in first) < min(attempt.began + attempt.seconds for attempt in first)
        lines = results.plot_curves("val_loss", x="epoch").lines
        tell([epochs(trials[1], "val_loss"), [list(map(int, line.get_xdata())) for line in lines]])

        class Late(Model):
            def on_train_epoch_end(self):
                self.log("late", float(self.current_epoch))

        def twice_an_epoch(_):
            callbacks = [isolate.callbacks.lightning()]
            bare = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
            trainer = L.Trainer(max_epochs=2, val_check_interval=2, callbacks=callbacks, **bare)
            trainer.fit(model := Late(0.1), DataLoader(x, 64), DataLoader(x, 256))
            trainer.validate(model, DataLoader(x, 256), verbose=False)

        reports = isolate.map(twice_an_epoch, [0]).trials[0].reports
        tell([[report["epoch"], report["step"], report.get("late")] for report in reports])
    """
    killed, reports = recipes.run(script, "Lightning", checks)
    assert killed == [recipes.EPOCHS, [list(range(6))] * 4]
    assert reports == [[0, 2, None], [0, 4, 0], [1, 6, 0], [1, 8, 1], [2, 8, None]]


def test_the_first_example_of_the_folders_page(script):
    page = (ROOT / "docs" / "folders.md").read_text()
    run = script(re.search("```python\n(.*?)```", page, re.DOTALL)[1])
    run.finish()
    assert re.match(r".*/runs/lr/lr-0.3-\w{8}\n", run.stdout) and run.stdout.splitlines()[0][-15:] in page


KILL_THE_CALLER = """
import functools, signal
def kill_the_caller():
    worker = isolate._context.worker
    send = worker.report
    def report(metrics):
        send(metrics)
        if (isolate.current().index, metrics["epoch"]) == (1, 2) and not os.path.exists("killed"):
            os.mkdir("killed")
            os.kill(int(next(iter(Path().glob("pid.*"))).suffix[1:]), signal.SIGKILL)
            time.sleep(600)
    worker.report = report
if not os.path.exists("killed"):
    Path(f"pid.{os.getpid()}").touch()
BEGAN, plain_map = time.time(), isolate.map
isolate.map = functools.partial(plain_map, initializer=kill_the_caller, directory="runs", seed=0, n_jobs=1)
"""
COMPARE = """
anew = plain_map(train, [trial.params for trial in results.trials], seed=0, n_jobs=1)
tell([results, anew, [trial.history[-1].began > BEGAN for trial in results.trials]])
"""


@pytest.mark.parametrize("name", ["quickstart", "Lightning"])
def test_killed_resumed_edited_and_run_again(script, name):
    if name == "quickstart":
        code, edit = (ROOT / "examples/quickstart.py").read_text(), ("ReLU", "Tanh")
    else:
        code, edit = (
            recipes.block("Lightning").replace("n_jobs=4", "n_jobs=1"),
            ("batch.square()", "batch.abs()"),
        )

    def run(code):
        running = script(KILL_THE_CALLER + code + COMPARE, name="main.py")
        return *running.finish()[0], running.stderr

    script(KILL_THE_CALLER + code, name="main.py").finish(-signal.SIGKILL)
    resumed, anew, ran, said = run(code)
    assert ran == [False] + [True] * (len(ran) - 1) and "changed" not in said
    # Lightning goes on from its checkpoint, which has no random state.
    assert resumed[:1] + resumed[2:] == anew[:1] + anew[2:] and (resumed == anew or name == "Lightning")
    edited, anew, ran, said = run(code.replace(*edit))
    assert edited == anew != resumed and all(ran) and "() has changed" in said


@pytest.mark.parametrize(
    ("heading", "check"),
    [
        ("K-fold", "(out_of_fold == cross_val_predict(SVC(C=10), x, y, cv=folds)).all() and best_c == 10"),
        (
            "Seeds by settings",
            "list(results.mean_over('seed')['count']) == [3] * 4 and len(set(results)) > 8",
        ),
        (
            "Retraining the best three",
            "search.count(None) > 8 and model.score(x[1400:] / 16, y[1400:]) > 0.88",
        ),
    ],
)
def test_the_recipes_for_searching(script, heading, check):
    run = script(
        f"from sklearn.model_selection import cross_val_predict\n{recipes.block(heading)}tell(bool({check}))"
    )
    assert run.finish() == [True] and "Warning" not in run.stderr
