"""The trial that an objective gets, in one process and in several ranks."""

import copy
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optuna
import pytest
from optuna.artifacts import FileSystemArtifactStore, get_all_artifact_meta, upload_artifact

import isolate

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


def optimize(study, objective, n_trials=1, **options):
    isolate.optimize(study, objective, n_trials, **{"devices": "cpu", "n_jobs": 1, **options})
    return study.trials


def test_the_trial_is_optunas_in_full():
    caller = os.getpid()

    def objective(trial):
        assert os.getpid() != caller
        assert isinstance(trial, optuna.Trial)
        assert isinstance(trial.study, optuna.Study)
        assert isinstance(trial.study.pruner, optuna.pruners.MedianPruner)
        assert isinstance(trial.storage, optuna.storages.InMemoryStorage)
        assert trial.study.direction == optuna.study.StudyDirection.MAXIMIZE
        assert trial.suggest_float(name="x", low=0, high=1) == trial.suggest_float("x", 0, 1) == 0.25
        assert trial._suggest("n", optuna.distributions.IntDistribution(4, 4)) == 4
        assert trial.params == {"x": 0.25, "n": 4}
        assert trial.distributions["x"].high == 1
        assert trial.user_attrs == {"from": "queue"}
        assert trial.number == isolate.current().index == 0
        assert trial.datetime_start == trial.study.trials[0].datetime_start
        assert not trial.relative_search_space
        assert not hasattr(trial, "nothing")
        assert not trial.study.pruner.prune(trial.study, trial.study.trials[0])
        assert copy.deepcopy(trial).params == pickle.loads(pickle.dumps(trial)).params == trial.params
        with pytest.raises(ValueError, match="low"):
            trial.suggest_float("bad", 2, 1)
        with pytest.raises(ValueError, match="No trials are completed"):
            _ = trial.study.best_value
        with pytest.raises(TypeError, match="value"):
            trial.report(threading.Lock(), 0)
        with pytest.raises(isolate.IsolateError, match="enqueue_trial"):
            trial.study.ask()
        trial.report(np.float32(0.5), np.int64(3))
        with pytest.warns(UserWarning, match="already reported") as warned:
            trial.report(9, 3)
        assert warned[0].filename == __file__
        with ThreadPoolExecutor(4) as threads:
            names = [f"t{n}" for n in range(20)]
            assert list(threads.map(lambda n: trial.suggest_categorical(n, [n]), names)) == names
        trial.set_user_attr("sizes", [1, 2])
        trial.storage.set_trial_system_attr(trial._trial_id, "run", "abc")
        trial.study.set_user_attr("seen", True)
        trial.study.enqueue_trial({"x": 0.75})
        trial.study.stop()
        return 1

    study = optuna.create_study(direction="maximize")
    study.enqueue_trial({"x": 0.25}, user_attrs={"from": "queue"})
    done, waiting = optimize(study, objective, 5)
    assert (done.value, done.intermediate_values) == (1, {3: 0.5})
    assert done.user_attrs == {"from": "queue", "sizes": [1, 2]}
    assert done.system_attrs["run"] == "abc"
    assert study.user_attrs == {"seen": True}
    assert waiting.state.name == "WAITING"


def test_a_captured_study_is_the_live_one(tmp_path):
    study = optuna.create_study()

    def objective(trial):
        (tmp_path / "study.pkl").write_bytes(pickle.dumps(study))
        study.sampler = optuna.samplers.RandomSampler()
        if trial.number == 2:
            study.stop()
        return len(study.trials)

    assert [trial.value for trial in optimize(study, objective, 9)] == [1, 2, 3]
    assert type(study.sampler) is optuna.samplers.RandomSampler
    for saved in ((tmp_path / "study.pkl").read_bytes(), pickle.dumps(study)):
        assert type(loaded := pickle.loads(saved)) is optuna.Study
        assert len(loaded.trials) == 3


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_a_choice_is_the_objectives_own_object():
    choices = [lambda: 1, lambda: 2]

    def objective(trial):
        chosen = trial.suggest_categorical("f", choices)
        assert any(chosen is choice for choice in choices)
        return chosen()

    assert all(t.params["f"]() == t.value for t in optimize(optuna.create_study(), objective, 3))


def test_a_trial_that_has_ended_cannot_write_to_the_next():
    kept = []

    def objective(trial):
        kept.append(trial)
        kept[0].set_user_attr("number", trial.number)
        return 0

    with pytest.raises(isolate.IsolateError, match="trial 0 has ended"):
        optimize(optuna.create_study(), objective, 2, reuse=True)


def test_artifacts(tmp_path):
    store = FileSystemArtifactStore(tmp_path)

    def objective(trial):
        (path := tmp_path / "model.txt").write_text("weights")
        for holder in (trial, trial.study):
            upload_artifact(artifact_store=store, file_path=str(path), study_or_trial=holder)
        return len(get_all_artifact_meta(trial))

    study = optuna.create_study()
    (trial,) = optimize(study, objective)
    (meta,) = get_all_artifact_meta(trial, storage=study._storage)
    assert (trial.value, (tmp_path / meta.artifact_id).read_text()) == (1, "weights")
    assert len(get_all_artifact_meta(study)) == 1


def test_constraints():
    modern = hasattr(optuna.Trial, "set_constraint")

    def objective(trial):
        if modern:
            trial.set_constraint("size", np.float32(1 - trial.number))
            assert trial.constraints == {"size": 1 - trial.number}
        trial.set_user_attr("size", 1 - trial.number)
        return trial.number

    settings = {} if modern else {"constraints_func": lambda trial: [trial.user_attrs["size"]]}
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(**settings))
    optimize(study, objective, 3)
    assert study.best_trial.number == 1  # trial 0 is lower, but not feasible


def test_pruning_costs_no_retry_and_no_reused_process():
    def objective(trial):
        trial.set_user_attr("ran", [os.getpid(), isolate.current().attempt])
        trial.report(trial.number, 0)
        raise optuna.TrialPruned

    trials = optimize(optuna.create_study(), objective, 3, reuse=True, retries=2, gc_after_trial=True)
    assert [(trial.state.name, trial.value) for trial in trials] == [("PRUNED", n) for n in range(3)]
    assert [trial.user_attrs["ran"] for trial in trials] == [[trials[0].user_attrs["ran"][0], 1]] * 3


def test_ranks_share_suggestions_and_pruning_decisions():
    class Fickle(optuna.pruners.BasePruner):
        calls = 0

        def prune(self, study, trial):
            self.calls += 1
            return self.calls % 3 == 0

    def objective(trial):
        rank = isolate.current().rank
        while rank == 2 and "rank 0" not in trial.user_attrs:  # far behind, while rank 1 may be ahead
            time.sleep(0.01)
        seen = [trial.suggest_float("x", 0, 1), trial.suggest_int("n", 0, 10**6)]
        trial.set_user_attr("writer", rank)
        for step in range(4):
            trial.report(rank + step, step)
            seen.append(trial.should_prune())
        trial.set_user_attr(f"rank {rank}", seen)
        if rank == 1:
            assert not trial.should_prune()  # one more than rank 0 makes, which must not hang
        if trial.number == 1:
            trial.study.enqueue_trial({})
        return 10 + rank

    study = optuna.create_study(pruner=Fickle())
    *done, _enqueued_once = optimize(study, objective, 2, ranks=3)
    decisions = [[False, False, True, False], [False, True, False, False]]
    for trial, decided in zip(done, decisions, strict=True):
        expected = [trial.params["x"], trial.params["n"], *decided]
        assert trial.user_attrs == {"writer": 0} | {f"rank {rank}": expected for rank in range(3)}
        assert (trial.value, trial.intermediate_values) == (10, {step: step for step in range(4)})


@pytest.mark.parametrize("pruning", [0, 1])
def test_one_rank_that_prunes_ends_them_all(pruning):
    def objective(trial):
        trial.report(5, 0)
        if trial.should_prune() and isolate.current().rank == pruning:
            raise optuna.TrialPruned
        time.sleep(600)  # as in a collective that the other rank has left

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1))
    assert [(t.state.name, t.value) for t in optimize(study, objective, ranks=2)] == [("PRUNED", 5)]


def test_optuna_and_the_objectives_imports_are_preloaded_from_the_first_trial(script):
    (told,) = script("""
        import optuna
        def objective(trial):
            import gc, rich.table
            __import__("wave")  # too late to be foreseen
            new = set(map(id, gc.get_objects()))  # lacks what the template loaded and froze
            names = ("optuna", "rich.table", "wave")
            trial.set_user_attr("before", [id(sys.modules[name]) not in new for name in names])
            trial.set_user_attr("heavy", "isolate._api.sweep.sweep" in sys.modules)
            return 0
        study = optuna.create_study()
        isolate.optimize(study, objective, 1, devices="cpu")
        tell(study.trials[0].user_attrs)
    """).finish()
    assert told == {"before": [True, True, False], "heavy": False}


@pytest.mark.frameworks
def test_tensors_are_reported_and_returned_and_ranks_reduce(script):
    (told,) = script("""
        import optuna
        def objective(trial):
            import torch, torch.distributed as dist
            dist.init_process_group("gloo")
            x = torch.tensor(trial.suggest_float("x", 1, 1), requires_grad=True) * 1
            for step in torch.arange(3):
                total = x.detach() * (step + trial.number)
                dist.all_reduce(total)
                trial.report(total * x, step)
                if trial.should_prune():
                    raise optuna.TrialPruned
            return torch.ones(2) if trial.number == 0 else x
        study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=7))
        isolate.optimize(study, objective, 3, ranks=2, n_jobs=1, devices="cpu")
        tell([[t.state.name, t.value] for t in study.trials] + ["torch" in sys.modules])
    """).finish()
    assert told == [["FAIL", None], ["COMPLETE", 1], ["PRUNED", 8], False]


@pytest.mark.frameworks
@pytest.mark.slow
def test_the_keras_pruning_callback_works(script):
    (told,) = script("""
        import optuna
        def objective(trial):
            import keras, numpy
            from optuna_integration import KerasPruningCallback
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
            model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
            x, y = numpy.ones((4, 1)), numpy.full((4, 1), 1.0 + trial.number)
            model.fit(x, y, epochs=2, verbose=0, callbacks=[KerasPruningCallback(trial, "loss")])
            return 0
        study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=2))
        isolate.optimize(study, objective, 2, devices="cpu")
        tell([[t.state.name, list(t.intermediate_values.values())] for t in study.trials])
    """).finish()
    assert told == [["COMPLETE", [1, 1]], ["PRUNED", [4]]]


def test_a_sweep_inside_the_objective_can_use_the_trial():
    def objective(trial):
        return sum(isolate.map(lambda fold: trial.suggest_float("x", 0, 1), range(2), devices="cpu"))

    study = optuna.create_study()
    isolate.optimize(study, objective, 1, devices="cpu")
    assert study.best_value == 2 * study.best_params["x"]


def test_grid_points_that_were_only_stopped_run_in_the_next_call():
    def objective(trial, broken):
        x = trial.suggest_int("x", 0, 2)
        if broken:
            time.sleep(1000 / trial.number)
        return x

    study = optuna.create_study(sampler=optuna.samplers.GridSampler({"x": [0, 1, 2]}))
    with pytest.raises(ZeroDivisionError):
        isolate.optimize(study, objective, devices="cpu", n_jobs=3, fixed={"broken": True})
    isolate.optimize(study, objective, devices="cpu", n_jobs=3, fixed={"broken": False})
    values = [trial.value for trial in study.trials if trial.value is not None]
    assert sorted([study.trials[0].params["x"], *values]) == [0, 1, 2]
