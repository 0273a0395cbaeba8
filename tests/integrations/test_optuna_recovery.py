"""Studies that carry on after a crash or a kill, and Optuna's integrations that start processes or hold locks."""

import os
import signal

import optuna
import pytest
from test_optuna_faults import OPEN_STUDY, open_study, states

import isolate
from support import wait_for

pytestmark = pytest.mark.filterwarnings(
    "ignore::optuna.exceptions.ExperimentalWarning", "ignore::FutureWarning"
)
OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


def retrying_study(folder, calls, **settings):
    def callback(study, trial):
        calls.append((trial.number, trial.state.name))
        optuna.storages.RetryFailedTrialCallback(max_retry=1)(study, trial)

    url = f"sqlite:///{folder}/study.db"
    storage = optuna.storages.RDBStorage(url, heartbeat_interval=60, failed_trial_callback=callback)
    return optuna.create_study(storage=storage, **settings)


@pytest.mark.parametrize("retries", [0, 2])
def test_the_retry_callback_gets_a_crashed_trial_once_and_no_other(retries, tmp_path):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        if trial.number == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return x / (trial.number - 2)

    calls = []
    study = retrying_study(tmp_path, calls)
    isolate.optimize(study, objective, 3, devices="cpu", n_jobs=1, retries=retries, catch=ZeroDivisionError)
    crashed, retry, _ = study.trials
    assert states(study) == ["FAIL", "COMPLETE", "FAIL"] and calls == [(0, "FAIL")]
    assert (retry.params, retry.user_attrs) == (crashed.params, {})
    assert retry.system_attrs["retry_history"] == [0] and "isolate:error" not in retry.system_attrs


def test_a_grid_waits_for_the_retry_of_its_last_point(tmp_path):
    def objective(trial):
        x = trial.suggest_int("x", 0, 1)
        return os.kill(os.getpid(), signal.SIGKILL) if trial.number == 1 else x

    study = retrying_study(tmp_path, [], sampler=optuna.samplers.GridSampler({"x": [0, 1]}))
    isolate.optimize(study, objective, devices="cpu", n_jobs=1)
    assert states(study) == ["COMPLETE", "FAIL", "COMPLETE"]
    assert {trial.value for trial in study.trials} == {0, 1, None}


@pytest.mark.parametrize("kind", ["sqlite", "journal"])
def test_the_grid_points_of_a_killed_caller_run_in_the_next_call(kind, script, tmp_path):
    code = """
        study.sampler = optuna.samplers.GridSampler({"x": [0, 1, 2]})
        isolate.optimize(study, lambda t: Path(f"running.{t.number}").touch() or time.sleep(600), n_jobs=2)
    """
    killed = script(OPEN_STUDY + code, env={"STORAGE": kind})
    wait_for(lambda: len(list(tmp_path.glob("running.*"))) == 2)
    killed.process.kill()
    killed.finish(-signal.SIGKILL)
    study = open_study(kind, tmp_path, sampler=optuna.samplers.GridSampler({"x": [0, 1, 2]}))
    isolate.optimize(study, lambda trial: trial.suggest_int("x", 0, 2), devices="cpu", n_jobs=2)
    assert states(study)[:2] == ["FAIL", "FAIL"]
    assert sorted(trial.value for trial in study.trials[2:]) == [0, 1, 2]


@pytest.mark.parametrize(("kind", "enqueued"), [("sqlite", False), ("sqlite", True), ("journal", False)])
def test_a_kill_while_asking_leaves_nothing_running(kind, enqueued, script, tmp_path):
    code = """
        study.sampler.before_trial = lambda study, trial: os.kill(os.getpid(), 9)
        isolate.optimize(study, lambda trial: 0, 1)
    """
    study = open_study(kind, tmp_path)
    if enqueued:
        study.enqueue_trial({"x": 1})
    script(OPEN_STUDY + code, env={"STORAGE": kind}).finish(-signal.SIGKILL)
    assert states(study) == ["RUNNING"]
    isolate.optimize(study, lambda trial: 0, 1, devices="cpu")
    assert states(study) == ["FAIL", "COMPLETE"]


def test_a_spawned_child_can_use_the_trial(script):
    assert script("""
        import multiprocessing, optuna
        def child(trial):
            trial.report(trial.suggest_int("x", 3, 3), 0)
        def objective(trial):
            process = multiprocessing.get_context("spawn").Process(target=child, args=(trial,))
            process.start(), process.join()
            return process.exitcode
        study = optuna.create_study()
        isolate.optimize(study, objective, 1)
        tell([[t.value, t.params, t.intermediate_values] for t in study.trials])
    """).finish() == [[[0, {"x": 3}, {"0": 3}]]]


@pytest.mark.frameworks
@pytest.mark.slow
def test_lightnings_ddp_spawn_reports_and_prunes(script):
    pytest.importorskip("lightning")
    pytest.importorskip("optuna_integration")
    run = script("""
        import lightning.pytorch as pl, optuna, torch
        from optuna_integration import PyTorchLightningPruningCallback

        class Model(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def training_step(self, batch, index): return self.layer(batch).sum()
            def validation_step(self, batch, index): self.log("score", float(self.current_epoch), sync_dist=True)
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)

        def objective(trial):
            pruning = PyTorchLightningPruningCallback(trial, "score")
            trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", max_epochs=4, logger=False,
                                 callbacks=[pruning], enable_checkpointing=False, enable_progress_bar=False)
            loader = torch.utils.data.DataLoader(torch.ones(4, 1))
            trainer.fit(Model(), loader, loader)
            pruning.check_pruned()
            return trainer.callback_metrics["score"].item()

        study = optuna.create_study(storage="sqlite:///study.db", pruner=optuna.pruners.ThresholdPruner(upper=0.5))
        isolate.optimize(study, objective, 1, devices="cpu")
        tell([[t.state.name, t.intermediate_values] for t in study.trials])
    """)
    assert run.finish() == [[["PRUNED", {"0": 0, "1": 1}]]]
    assert "already reported" not in run.stderr and "IsolateWarning" not in run.stderr


@pytest.mark.frameworks
@pytest.mark.slow
def test_track_in_mlflow_logs_to_each_trials_own_run(script):
    pytest.importorskip("mlflow")
    pytest.importorskip("optuna_integration")
    code = """
        import mlflow, optuna
        from optuna_integration import MLflowCallback
        tracker = MLflowCallback(tracking_uri=f"sqlite:///{Path('runs.db').resolve()}")

        @tracker.track_in_mlflow()
        def objective(trial):
            mlflow.log_metric("inside", trial.number * 10)
            return trial.number

        study = optuna.create_study(study_name="s")
        isolate.optimize(study, objective, 3, callbacks=[tracker], n_jobs=2, devices="cpu")
        runs = mlflow.search_runs(experiment_names=["s"], output_format="list")
        tell(sorted([r.data.metrics["value"], r.data.metrics["inside"], r.info.status] for r in runs))
    """
    assert script(code, env=OFFLINE).finish() == [[[n, n * 10, "FINISHED"] for n in range(3)]]
