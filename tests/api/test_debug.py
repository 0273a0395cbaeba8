"""`debug` runs a trial again in the caller, as it ran in its worker."""

import pickle

import pytest

import isolate

DRAWS = """
        import pickle, random
        import numpy as np
        def f(x, scale):
            here = isolate.current()
            x.append(len(x))
            assert here.attempt == 2, "try again"
            isolate.report(loss=1)
            given = [str(here.directory), here.memory_limit, repr(here), isolate.device()]
            return [x, scale, random.random(), np.random.rand(), *given]
        def state():
            return random.getstate(), np.random.get_state()[1].tolist(), isolate.current(), list(sys.meta_path)
"""


@pytest.mark.parametrize("seed", [None, 7])
def test_a_trial_is_the_same_here_pickled_resumed_and_loaded(script, machine, seed):
    on = machine([16384, 16384])
    sweep = f"""{DRAWS}
        grid, fixed = [{{"x": [0]}}, {{"x": [0]}}, {{"x": [1]}}], {{"scale": 2}}
        results = isolate.map(f, grid, fixed=fixed, seed={seed}, retries=1, memory="1GB", directory="runs")
        random.random(), np.random.rand()
        before = state()
        tell([results, *([isolate.debug(f, t, fixed=fixed) for t in results.trials] for _ in range(2))])
        assert state() == before
        Path("results").write_bytes(pickle.dumps(results))
    """
    [(values, *again)] = script(sweep, on=on).finish()
    assert again == [values] * 2
    assert len({value[2] for value in values}) == 3 and values[0][5] == 1 << 30
    reordered = sweep.replace("map(f, grid,", "map(f, [grid[2], *grid[:2]],")
    values = [values[2], *values[:2]]
    assert script(reordered, on=on).finish() == [[values] * 3]
    stored = f"""{DRAWS}
        for results in (pickle.loads(Path("results").read_bytes()), isolate.load("runs")):
            tell([isolate.debug(f, trial, fixed={{"scale": 2}}) for trial in results.trials])
    """
    assert script(stored, on=on).finish() == [values] * 2


def test_errors_and_every_kind_of_call(script):
    [told] = script("""
        import random, traceback, warnings
        import optuna
        def fails(*args, **kwargs):
            local = [repr(args), kwargs, random.random()]
            raise KeyError(local)
        def again(fn, trial):
            before = random.getstate()
            try: isolate.debug(fn, trial)
            except KeyError as error:
                *_, (frame, _) = traceback.walk_tb(error.__traceback__)
                assert random.getstate() == before and isolate.current().index is None
                return frame.f_locals["local"]

        pairs = []
        for error in isolate.map(fails, [1, (1, 2), {"a": 1}], unpack=False, on_error="keep"):
            pairs.append([again(fails, error), error.__cause__.args[0]])
        try: isolate.launch(fails, 1, 2, ranks=1)
        except isolate.TrialError as error: pairs.append([again(fails, error), error.__cause__.args[0]])

        def crashes(*args, **kwargs):
            if os.getpid() == CALLER: fails(*args, **kwargs)
            Path("seen").write_text(json.dumps([repr(args), kwargs, random.random()]))
            os._exit(1)
        CALLER = os.getpid()
        with isolate.Pool() as pool:
            for args, kwargs in [((), {}), (((1, 2),), {}), ((1, 2), {}), ((1,), {"b": 2}), (({"a": 1},), {})]:
                random.random()
                error = pool.submit(crashes, *args, **kwargs).exception()
                pairs.append([again(crashes, error), json.loads(Path("seen").read_text())])
            error = (future := pool.submit(fails, 1)).exception()
            pairs.append([again(fails, future), error.args[0]])

        def objective(trial):
            local = [trial.number, trial.suggest_float("x", 0, 1), trial.suggest_categorical("c", "ab")]
            local.append(random.random())
            trial.report(1, 0)
            if trial.number == 2 and not trial.should_prune(): raise KeyError(local)
            return 0
        try: isolate.optimize(optuna.create_study(), objective, 3, n_jobs=1)
        except KeyError as error: pairs.append([again(objective, isolate.last_results().trials[2]), error.args[0]])
        tell(pairs)
    """).finish()
    assert len(told) == 11
    assert [here for here, _ in told] == [there for _, there in told]


def test_a_library_that_the_function_imports_is_seeded_too(script):
    [(there, here, afterwards, next_in_stream)] = script("""
        def f(n):
            import numpy as np
            return np.random.rand(n).tolist()
        [trial] = isolate.map(f, [2]).trials
        assert "numpy" not in sys.modules
        here = isolate.debug(lambda n: f(1), trial)
        tell([trial.value[:1], here, f(1), trial.value[1:]])
    """).finish()
    assert here == there and afterwards != next_in_stream


def test_what_cannot_be_the_same_is_said():
    def f(x, epochs=1):
        return epochs

    [trial] = isolate.map(f, {"x": [1]}, fixed={"epochs": 5}, initializer=int, env={"A": "1"}).trials
    with pytest.raises(TypeError, match=r"needs fixed=\{'epochs': ...\}"):
        isolate.debug(f, trial)
    with pytest.warns(isolate.IsolateWarning) as said:
        assert isolate.debug(f, pickle.loads(pickle.dumps(trial)), fixed={"epochs": 5}) == 5
    assert ["initializer" in str(said[0].message), "env=" in str(said[1].message)] == [True, True]
    with pytest.warns(isolate.IsolateWarning, match="no record of its seeds"):
        assert isolate.debug(f, isolate.Trial(0, {"x": 1, "epochs": 3})) == 3
    with pytest.raises(TypeError, match=r"needs a Trial or a TrialError.*got 3"):
        isolate.debug(f, 3)


def test_a_mended_objective_goes_on_and_can_have_its_study():
    import optuna

    def mended(trial):
        return trial.suggest_float("x", 0, 1), trial.suggest_int("late", 3, 5), len(trial.study.trials)

    study = optuna.create_study()
    isolate.optimize(study, lambda trial: trial.suggest_float("x", 0, 1) / 0, 1, catch=ZeroDivisionError)
    [trial] = isolate.last_results().trials
    with pytest.warns(isolate.IsolateWarning, match="ended before it suggested 'late'"):
        x, late, trials = isolate.debug(mended, trial, study=study)
        with pytest.raises(isolate.IsolateError, match="pass study="):
            isolate.debug(mended, trial)
    assert (study.trials[0].params, trials) == ({"x": x}, 1) and 3 <= late <= 5


@pytest.mark.parametrize("hash_seed", ["random", "5"])
def test_hash_order_and_files_left_behind_are_pointed_out(script, hash_seed):
    code = """
        def f(x):
            (isolate.current().directory / "last.pt").touch()
            return list(set("cat dog bird fish cow".split()))
        [trial] = isolate.map(f, [0]).trials
        tell(isolate.debug(f, trial) == trial.value)
    """
    run = script(code, env={"PYTHONHASHSEED": hash_seed})
    [same] = run.finish()
    assert "The trial left ['last.pt'] in" in run.stderr
    if hash_seed == "random":
        assert "start Python with PYTHONHASHSEED=1" in run.stderr
    else:
        assert same and "PYTHONHASHSEED" not in run.stderr


@pytest.mark.frameworks
@pytest.mark.slow
def test_frameworks_draw_the_same_and_get_their_own_streams_back(script):
    [told] = script("""
        import torch, tensorflow as tf, keras
        def draw(x=None):
            draws = torch.rand(()), tf.random.uniform(()), keras.random.uniform(())
            draws += (tf.random.get_global_generator().uniform(()),)
            return [float(each) for each in draws]
        def start():
            keras.utils.set_random_seed(1)
            torch.manual_seed(1)
            tf.random.set_global_generator(tf.random.Generator.from_seed(1))
            draw()
        trials = [isolate.map(draw, [0], seed=seed).trials[0] for seed in (None, 3)]
        start()
        undisturbed = draw()
        start()
        tell([[t.value for t in trials] + [undisturbed], [isolate.debug(draw, t) for t in trials] + [draw()]])
    """).finish()
    assert told[0] == told[1]
