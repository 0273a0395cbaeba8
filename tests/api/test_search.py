"""`sample`, a sweep's goal, and pruning."""

import signal
import warnings

import optuna
import pytest

import isolate

OPTIONS = {"n_jobs": 1, "progress": False, "minimize": "loss"}
LEVELS = [1.0, 5.0, 0.5, 9.0]


def descend(level, first=0, stride=1, counter="epoch"):
    for at in range(9):
        isolate.report(**{counter: first + at * stride}, loss=level + 1 / (at + 1))
    return {"loss": level}


def lengths(results):
    return [len(trial.reports) for trial in results.trials]


def test_a_sample_keeps_its_first_points_when_it_grows_or_gains_a_name():
    space = {"lr": optuna.distributions.FloatDistribution(1e-4, 1, log=True), "n": range(10**12), "c": "text"}
    few, many = isolate.sample(space, 5), isolate.sample({"new": [1, 2], **space}, 200)
    assert few == [{name: point[name] for name in space} for point in many[:5]]
    assert few != isolate.sample(space, 5, seed=1) and {point["c"] for point in many} == {"text"}
    assert 70 < sum(point["lr"] < 1e-2 for point in many) < 130


def test_choices_alone_repeat_no_point_until_all_have_come():
    points = [tuple(point.values()) for point in isolate.sample({"a": [1, 2, 3], "b": [[4], [5]]}, 12)]
    assert len(set(map(repr, points[:6]))) == len(set(map(repr, points[6:]))) == 6


@pytest.mark.frameworks
def test_scipys_distributions_give_plain_numbers():
    from scipy import stats

    space = {"a": stats.loguniform(1e-4, 1), "b": stats.randint(0, 9), "c": stats.Uniform(a=2, b=3)}
    points = isolate.sample(space, 4)
    assert [type(value) for value in points[0].values()] == [float, int, float]
    assert points[:2] == isolate.sample(space, 2) and len({point["c"] for point in points}) == 4
    with pytest.raises(ValueError, match="distribution of 'a' cannot be drawn"):
        isolate.sample({"a": stats.loguniform}, 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prune": True}, "needs a goal"),
        ({"minimize": "a", "maximize": "b"}, "one goal"),
        ({"minimize": True}, "takes one name"),
        ({"minimize": "a", "prune": optuna.pruners.MedianPruner}, "Optuna pruner such as"),
    ],
)
def test_a_wrong_goal_is_refused_at_the_call(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        isolate.map(abs, [1], **options)


def test_pruning_without_optuna_names_the_extra(script):
    code = """
        sys.modules["optuna"] = None
        try:
            isolate.map(abs, [1], minimize="value", prune=True)
        except ModuleNotFoundError as error:
            tell(str(error))
    """
    assert "[optuna] extra" in script(code).finish()[0]


@pytest.mark.parametrize(
    "counting", [{}, {"first": 1}, {"counter": "step", "first": 500, "stride": 500}, {"counter": "other"}]
)
def test_halving_judges_the_third_report_however_steps_are_numbered(counting):
    results = isolate.map(descend, {"level": LEVELS}, fixed=counting, prune=True, **OPTIONS)
    assert lengths(results) == [9, 3, 9, 3]
    assert results == [{"loss": 1.0}, None, {"loss": 0.5}, None]
    assert [(trial.ok, trial.pruned) for trial in results.trials[:2]] == [(True, False), (True, True)]
    assert [trial.index for trial in results.top(9)] == [2, 0]


def test_several_reports_in_an_epoch_are_judged_by_their_steps():
    def train(level):
        for step in range(100, 900, 100):
            isolate.report(epoch=0, step=step, loss=level)

    assert lengths(isolate.map(train, [1, 5], prune=True, **OPTIONS)) == [8, 3]


def test_halving_spares_a_trial_at_the_epoch_where_others_have_ended():
    def train(late):
        for epoch in range(9):
            isolate.report(epoch=epoch, loss=late if epoch > 2 else -late)
        return late

    assert isolate.map(train, [1, 2], prune=True, **OPTIONS) == [1, 2]


def test_a_retry_with_no_epoch_left_keeps_its_score():
    def train(level):
        if isolate.current().attempt == 1:
            isolate.report(loss=level)
            assert level > 1

    assert isolate.map(train, [2, 1], retries=1, **OPTIONS).best().metrics == {"loss": 1}


def test_a_pruner_of_the_users_sees_the_reported_steps():
    seen = []

    class Watching(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            seen.append((study.direction.name, trial.last_step))
            return trial.last_step == 30

    def train(_):
        for epoch in (10, 20, 20, 10, 30, 40):
            isolate.report(epoch=epoch, step=1, score=1)
            isolate.report(other=2)

    (trial,) = isolate.imap(train, [0], maximize="score", prune=Watching())
    assert trial.pruned and seen == [("MAXIMIZE", 10), ("MAXIMIZE", 20), ("MAXIMIZE", 30)]


@pytest.mark.usefixtures("both_ways")
@pytest.mark.parametrize("reuse", [False, True])
def test_a_pruned_trial_cleans_up_and_cannot_escape(script, reuse):
    code = f"""
        import threading
        def epochs(level):
            for epoch in range(9):
                isolate.report(epoch=epoch, loss=level)
        def train(level, how):
            if how == "thread":
                threading.Thread(target=epochs, args=[level]).start()
                time.sleep(600)
            try:
                epochs(level)
            except Exception:
                return "caught"
            except BaseException:
                if how == "swallows":
                    return 0
                raise
            finally:
                isolate.report(loss=level, cleaned=True)
            return level
        points = [{{"level": 1, "how": ""}}, *({{"level": 5, "how": how}} for how in ("", "swallows", "thread"))]
        points.append({{"level": 0, "how": ""}})
        results = isolate.map(train, points, minimize="loss", prune=True, n_jobs=1, exit_timeout=2, reuse={reuse})
        tell([results, [trial.pruned for trial in results.trials], results.trials[1].metrics["cleaned"]])
    """
    assert script(code).finish() == [[[1, None, None, None, 0], [False, True, True, True, False], True]]


def test_pruning_ends_every_rank(script):
    code = """
        def train(level):
            for epoch in range(4):
                isolate.report(epoch=epoch, loss=level)
            if level > 1:
                time.sleep(600)
            return level
        results = isolate.map(train, [1, 2], minimize="loss", prune=True, n_jobs=1, ranks=2, devices="cpu")
        tell([results, results.trials[1].pruned])
    """
    assert script(code).finish() == [[[1, None], True]]


def test_after_a_kill_the_pruner_knows_the_curves_and_nothing_finished_runs_again(script, tmp_path):
    code = """
        def train(level):
            with open("starts", "a") as starts:
                starts.write(f"{level} ")
            if level == 7 and not os.path.exists("killed"):
                os.mkdir("killed")
                os.kill(int(next(Path().glob("pid.*")).suffix[1:]), 9)
                time.sleep(600)
            for epoch in range(9):
                isolate.report(epoch=epoch, loss=level)
            return level
        if not os.path.exists("killed"):
            Path(f"pid.{os.getpid()}").touch()
        results = isolate.map(train, LEVELS, minimize="loss", n_jobs=1, directory="runs", prune=PRUNE)
        tell([results, isolate.load("runs").best().params])
    """

    def run(levels, prune=True):
        return script(code.replace("LEVELS", str(levels)).replace("PRUNE", str(prune)), name="main.py")

    run([1, 5, 7]).finish(-signal.SIGKILL)
    assert run([7, 8, 9, 1, 5]).finish() == [[[None, None, None, 1, None], 1]]
    assert (tmp_path / "starts").read_text().split() == ["1", "5", "7", "7", "8", "9"]
    assert "it was pruned" in next((tmp_path / "runs").glob("5-*/trial.log")).read_text()
    assert run([1, 5], prune=False).finish() == [[[1, 5], 1]]
    assert len(list((tmp_path / "runs").glob("5-*"))) == 1


def test_a_goal_that_no_trial_has_stops_the_sweep_early():
    warned = pytest.warns(
        isolate.IsolateWarning, match=r"Trial 0 has ended without the goal.*mean 'val_loss'"
    )
    with warned, pytest.raises(ValueError, match="3 trials have ended, and none has the goal") as raised:
        isolate.map(lambda x: {"val_loss": x}, range(50), **OPTIONS)
    assert 3 <= sum(trial.ok for trial in raised.value.results.trials) < 10


def test_trials_that_return_early_are_no_reason_to_speak():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert isolate.map(lambda x: {"loss": x} if x > 1 else None, range(4), **OPTIONS).best().index == 2


@pytest.mark.filterwarnings("ignore::isolate.IsolateWarning")
@pytest.mark.parametrize("prune", [False, True])
def test_a_goal_that_is_not_a_number_is_an_error(prune):
    with pytest.raises(ValueError, match=r"needs a number, and trial 0 reported .*'0\.5,'"):
        isolate.map(lambda _: isolate.report(loss="0.5,"), range(50), prune=prune, **OPTIONS)


def test_nan_is_pruned_and_said(capsys):
    results = isolate.map(descend, {"level": [float("nan"), 1.0]}, prune=True, **OPTIONS)
    assert lengths(results) == [3, 9] and results.best().index == 1
    assert "Trial 0 ended with loss=nan" in capsys.readouterr().err


def test_a_goal_that_is_only_returned_cannot_be_pruned_by():
    with pytest.warns(isolate.IsolateWarning, match="never reported it"):
        isolate.map(lambda x: {"loss": x}, [1], prune=True, **OPTIONS)


def test_in_optimize_the_studys_pruner_judges_the_reports():
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=3, n_warmup_steps=3))
    for level in LEVELS[:2]:
        study.enqueue_trial({"level": level})
    isolate.optimize(study, lambda trial: descend(trial.suggest_float("level", 0, 9))["loss"], 2, **OPTIONS)
    states = [(trial.state.name, len(trial.intermediate_values), trial.value) for trial in study.trials]
    assert states == [("COMPLETE", 9, 1.0), ("PRUNED", 4, 5.25)]
    assert isolate.last_results().mean_over("level")["mean"].iloc[0] == study.best_value
    assert isolate.last_results().best().index == 0 and isolate.last_results().trials[1].pruned
    with pytest.raises(ValueError, match="direction='maximize'"):
        isolate.optimize(study, abs, 1, maximize="loss")


def test_the_totals_count_points_that_were_never_submitted(capsys):
    with pytest.raises(isolate.SweepError):
        isolate.map(
            lambda x: 1 / x, [1, 0, *range(1, 39)], n_jobs=1, on_error="stop", progress=True, minimize="value"
        )
    cancelled = sum(isinstance(value, isolate.TrialCancelled) for value in isolate.last_results())
    assert cancelled > 30 and f"1 failed, {cancelled} cancelled in" in (said := capsys.readouterr().err)
    assert "Best: trial 0, value=1" in said


def test_an_interrupt_before_the_start_leaves_no_earlier_results():
    class Slow:
        def __reduce__(self):
            raise KeyboardInterrupt

    isolate.map(abs, [-1])
    with pytest.raises(KeyboardInterrupt):
        isolate.map(abs, [Slow()])
    assert isolate.last_results() == []


@pytest.mark.parametrize("reuse", [False, True])
def test_importing_what_only_a_parameter_names_is_not_the_trials_time(script, tmp_path, reuse):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/heavy.py").write_text("import time\ntime.sleep(2)\nclass Layer: pass")
    code = f"""
        import heavy
        tell(isolate.map(lambda kind: 1, [0, heavy.Layer], trial_timeout=1, n_jobs=1, reuse={reuse}))
    """
    assert script(code, env={"PYTHONPATH": str(tmp_path / "site-packages")}).finish() == [[1, 1]]


def test_debug_is_said_to_have_no_timeout():
    import time

    with pytest.raises(isolate.SweepError, match="but with no timeout"):
        isolate.map(time.sleep, [600], trial_timeout=0.2)
