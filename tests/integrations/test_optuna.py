"""`optimize` against `study.optimize`: the same arguments must mean the same."""

import logging
import math
import os
import threading
import time

import numpy as np
import optuna
import pytest
from optuna.samplers import GridSampler, RandomSampler, TPESampler

import isolate
from support import wait_for

pytestmark = [
    pytest.mark.usefixtures("both_ways"),
    pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning"),
]


def optimize(study, objective, n_trials=None, **options):
    isolate.optimize(study, objective, n_trials, **{"devices": "cpu", "n_jobs": 1, **options})
    return study


def states(study):
    return [trial.state.name for trial in study.trials]


def record(study):
    return [(t.params, t.values, t.state, t.intermediate_values) for t in study.trials]


@pytest.fixture
def logged():
    """The lines of Optuna's log, which does not propagate to caplog."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda entry: lines.append((entry.levelname, entry.getMessage()))
    logging.getLogger("optuna").addHandler(handler)
    yield lines
    logging.getLogger("optuna").removeHandler(handler)


@pytest.mark.parametrize("pruner", ["MedianPruner", "HyperbandPruner"])
def test_one_slot_with_a_seed_gives_what_optuna_gives(pruner, logged):
    def objective(trial):
        x = trial.suggest_float("x", -3, 3)
        kind = trial.suggest_categorical("kind", ["a", "b", None])
        depth = trial.suggest_int("depth", 1, 32, log=True) if kind == "a" else 0
        if trial.number == 7:
            raise KeyError("seven")
        for step in range(4):
            trial.report(x * x + depth / (step + 1), step)
            if trial.should_prune():
                raise optuna.TrialPruned(f"at {step}")
        return x * x + depth

    def run(how):
        study = optuna.create_study(
            study_name="same", sampler=TPESampler(seed=3), pruner=getattr(optuna.pruners, pruner)()
        )
        study.enqueue_trial({"x": 1.5, "kind": "b"})
        logged.clear()
        how(study, objective, 25, catch=KeyError)
        return record(study), list(logged), set(states(study))

    ours = run(optimize)
    assert ours == run(optuna.Study.optimize)
    assert ours[2] == {"COMPLETE", "PRUNED", "FAIL"}


@pytest.mark.parametrize("names", [None, ["loss", "size"]])
def test_several_objectives_give_what_optuna_gives(names, logged):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        with pytest.raises(NotImplementedError):
            trial.report(x, 0)
        return x, np.float32(1 - x)

    def run(how):
        sampler = optuna.samplers.NSGAIISampler(population_size=3, seed=1)
        study = optuna.create_study(directions=["minimize", "maximize"], sampler=sampler)
        if names:
            study.set_metric_names(names)
        logged.clear()
        how(study, objective, 8)
        return record(study), list(logged)

    assert run(optimize) == run(optuna.Study.optimize)


def test_bad_values_fail_the_trial_and_raise_nothing():
    def objective(trial):
        bad = [None, math.nan, (1, 2), [], "1.5", threading.Lock(), np.zeros(2)]
        return [*bad, math.inf, [2], np.float32(0.5), True][trial.number]

    study = optimize(optuna.create_study(), objective, 11, reuse=True)
    assert states(study) == ["FAIL"] * 7 + ["COMPLETE"] * 4
    assert [trial.value for trial in study.trials[7:]] == [math.inf, 2, 0.5, 1]
    reasons = [trial.user_attrs["fail_reason"] for trial in study.trials[:3]]
    assert reasons == [
        "The value None could not be cast to float",
        "The value nan is not acceptable",
        "The number of the values 2 did not match the number of the objectives 1",
    ]


def test_an_uncaught_exception_is_raised_as_itself_and_stops_the_others(tmp_path):
    class Diverged(Exception):
        pass

    def objective(trial):
        if trial.number == 0:
            (tmp_path / "running").touch()
            time.sleep(600)
        while not (tmp_path / "running").exists():
            time.sleep(0.01)
        raise Diverged("loss is huge")

    study, called = optuna.create_study(), []
    with pytest.raises(Diverged, match="loss is huge") as raised:
        optimize(
            study, objective, 9, n_jobs=2, catch=[KeyError], callbacks=[lambda *args: called.append(args)]
        )
    assert raised.traceback[-1].name == "objective"
    assert states(study) == ["FAIL", "FAIL"]
    assert "the study ended with Diverged" in study.trials[0].user_attrs["fail_reason"]
    assert study.trials[1].user_attrs["fail_reason"] == "Diverged('loss is huge')"
    assert not called
    with pytest.raises(RuntimeError):
        study.stop()  # we are outside the loop again


def test_catch_applies_to_an_exception_that_cannot_travel():
    def objective(trial):
        raise ValueError(threading.Lock())

    assert states(optimize(optuna.create_study(), objective, 2, catch=ValueError)) == ["FAIL"] * 2
    with pytest.raises(isolate.TrialFailed, match="ValueError"):
        optimize(optuna.create_study(), objective, 2, catch=KeyError)


def test_callbacks_get_copies_after_every_kind_of_ending():
    def objective(trial):
        if trial.number == 1:
            raise optuna.TrialPruned
        if trial.number == 2:
            os._exit(3)
        return 1 / trial.number

    def callback(given, trial):
        seen.append((given is study, trial.state.name, threading.current_thread()))
        trial.user_attrs["spoiled"] = True

    study, seen = optuna.create_study(), []
    stop = optuna.study.MaxTrialsCallback(2)
    optimize(
        study, objective, catch=(ZeroDivisionError,), callbacks=iter([callback, stop]), gc_after_trial=True
    )
    expected = ["FAIL", "PRUNED", "FAIL", "COMPLETE", "COMPLETE"]
    assert seen == [(True, state, threading.current_thread()) for state in expected]
    assert not any("spoiled" in trial.user_attrs for trial in study.trials)
    assert (
        len(optimize(study, objective, 2).trials) == 7
    )  # n_trials counts this call's, and stop() is forgotten


def test_a_callbacks_error_and_nesting_are_raised():
    study = optuna.create_study()
    with pytest.raises(RuntimeError, match="Nested"):
        optimize(study, lambda trial: 0, 3, callbacks=[lambda s, _: optimize(s, lambda trial: 0, 1)])
    assert states(study) == ["COMPLETE"]


def test_a_samplers_error_reaches_the_objective():
    class Broken(RandomSampler):
        def sample_independent(self, *args):
            raise LookupError("no idea")

    study = optuna.create_study(sampler=Broken())
    with pytest.raises(LookupError, match="no idea"):
        optimize(study, lambda trial: trial.suggest_float("x", 0, 1), 3)
    assert states(study) == ["FAIL"]


def test_timeout_only_stops_new_trials():
    def objective(trial):
        time.sleep(1)
        return 0

    assert states(optimize(optuna.create_study(), objective, timeout=0)) == []
    assert states(optimize(optuna.create_study(), objective, 0)) == []
    assert states(optimize(optuna.create_study(), objective, timeout=1)) == ["COMPLETE"]


def test_the_progress_bar_is_optunas(capsys):
    optimize(optuna.create_study(), lambda trial: -trial.number, 3, show_progress_bar=True)
    shown = capsys.readouterr().err
    assert "3/3" in shown
    assert "Best trial: 2. Best value: -2" in shown


def test_seeds_follow_the_trial_number_and_fixed_is_passed():
    def objective(trial, offset):
        return np.random.random() + offset

    def values(**options):
        return [t.value for t in optimize(optuna.create_study(), objective, 4, **options).trials]

    first = values(seed=1, fixed={"offset": 10})
    assert first == values(seed=1, fixed={"offset": 10}, n_jobs=3)
    assert len(set(first)) == 4
    assert min(first) >= 10


def test_a_slow_callback_does_not_delay_a_timeout(tmp_path):
    from support import is_alive

    def objective(trial):
        if trial.number == 1:
            trial.set_user_attr("pid", os.getpid())
            time.sleep(600)
        while len(trials := trial.study.trials) < 2 or not trials[1].user_attrs:
            time.sleep(0.01)
        return 0

    def blocks_until_the_other_is_killed(study, trial):
        wait_for(lambda: not is_alive(study.trials[1].user_attrs["pid"]))

    study = optuna.create_study()
    optimize(study, objective, 2, n_jobs=2, trial_timeout=3, callbacks=[blocks_until_the_other_is_killed])
    assert states(study) == ["COMPLETE", "FAIL"]
    assert study.trials[1].user_attrs["fail_reason"].startswith("TrialTimeout(")
    assert "time.sleep(600)" in study.trials[1].system_attrs["isolate:error"]


def test_waiting_for_a_slow_sampler_is_not_the_trials_time():
    class Slow(RandomSampler):
        def sample_independent(self, *args):
            time.sleep(2.5)
            return super().sample_independent(*args)

    study = optuna.create_study(sampler=Slow())
    optimize(study, lambda trial: trial.suggest_float("x", 0, 1), 1, trial_timeout=2, stall_timeout=2)
    assert states(study) == ["COMPLETE"]


def test_ten_crashes_in_a_row_end_the_study():
    def objective(trial):
        return 0 if trial.number == 9 else os._exit(7)

    study = optuna.create_study()
    with pytest.raises(isolate.SweepError, match=r"(?s)10 trials in a row.*exited with code 7") as raised:
        optimize(study, objective, 50)
    assert states(study) == ["FAIL"] * 9 + ["COMPLETE"] + ["FAIL"] * 10
    assert raised.value.results[9] == 0


def test_workers_that_cannot_start_end_the_study():
    study = optuna.create_study()
    with pytest.raises(isolate.SweepError, match="ZeroDivisionError"):
        optimize(study, lambda trial: 0, 50, initializer=lambda: 1 / 0, catch=Exception)
    assert set(states(study)) == {"FAIL"}
    assert len(study.trials) <= 10


def test_a_grid_is_resumed_and_never_repeated():
    def objective(trial):
        return trial.suggest_int("x", 0, 9)

    def enqueue_last(study, trial):
        if trial.number == 6:
            study.enqueue_trial({"x": 9})

    study = optuna.create_study(sampler=GridSampler({"x": range(6)}))
    study.enqueue_trial({"x": 8})
    optimize(study, objective, 3, n_jobs=3)
    optimize(study, objective, n_jobs=3, callbacks=[enqueue_last])
    optimize(study, objective, 5, n_jobs=3)
    assert sorted(trial.value for trial in study.trials) == [0, 1, 2, 3, 4, 5, 8, 9]


def test_the_brute_force_sampler_stops_the_study():
    study = optuna.create_study(sampler=optuna.samplers.BruteForceSampler())
    optimize(study, lambda trial: trial.suggest_int("x", 0, trial.suggest_int("top", 1, 2)))
    assert states(study) == ["COMPLETE"] * 5


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ({"study": len}, TypeError, "takes an optuna.Study"),
        ({"objective": 3}, TypeError, "objective must be callable"),
        ({"n_trials": -1}, ValueError, "n_trials must be a whole number"),
        ({"timeout": "1h"}, TypeError, "number of seconds"),
        ({"timeout": math.nan}, ValueError, "number of seconds"),
        ({"catch": ValueError()}, TypeError, "exception class"),
        ({"callbacks": print}, TypeError, "list of functions"),
        ({"on_error": "keep"}, TypeError, "catch="),
        ({"resume": "file"}, TypeError, "load_if_exists"),
        ({"per_devise": 2}, TypeError, "per_device"),
        ({"fixed": {"lock": threading.Lock()}}, isolate.SerializationError, "lock"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_trial(arguments, kind, text):
    study = optuna.create_study()
    with pytest.raises(kind, match=text):
        isolate.optimize(**{"study": study, "objective": lambda trial: 0, "n_trials": 1, **arguments})
    assert study.trials == []
