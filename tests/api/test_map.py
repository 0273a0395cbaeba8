"""`map`: grids, calls, options and failures, on CPU slots."""

import argparse
import functools
import itertools
import os
import pickle
import random
import sys
import threading
import time

import numpy as np
import pandas as pd
import pytest

import isolate
from isolate._system import resources

pytestmark = pytest.mark.usefixtures("both_ways")

run = functools.partial(isolate.map, devices="cpu", n_jobs=2)


def echo(**keywords):
    return keywords


def test_public_names():
    assert all(hasattr(isolate, name) for name in isolate.__all__)
    assert {name for name in vars(isolate) if not name.startswith("_")} == set(isolate.__all__)


def test_import_loads_no_heavy_package(script):
    (loaded,) = script("""
        isolate.map(abs, [1], devices="cpu", progress=False)
        tell(sorted(sys.modules))
    """).finish()
    assert not {"torch", "tensorflow", "jax", "numpy", "optuna", "ray", "pandas", "rich"} & set(loaded)


class TestGrids:
    def test_product_with_last_key_fastest(self):
        grid = {"a": (1, 2), "name": "text", "none": None, "b": range(2), "c": np.array([0.5]), "d": {"k": 1}}
        results = run(echo, grid)
        assert [(point["a"], point["b"]) for point in results] == [(1, 0), (1, 1), (2, 0), (2, 1)]
        assert results[0] == {"a": 1, "name": "text", "none": None, "b": 0, "c": 0.5, "d": {"k": 1}}
        assert [trial.params for trial in results.trials] == results
        assert type(results[0]["c"]) is float

    def test_iterables_give_their_points(self):
        assert run(lambda n: n + 1, (n for n in range(3))) == [1, 2, 3]
        assert run(lambda a, b=5: a + b, [{"a": 1}, {"a": 1, "b": 1}]) == [6, 2]
        assert run(abs, []) == []

    def test_a_generator_may_reuse_its_config(self):
        def grid():
            config = {"inner": argparse.Namespace()}
            for config["lr"] in range(3):
                config["inner"].lr = config["lr"]
                yield config

        results = run(lambda lr, inner: (lr, inner.lr), grid())
        assert results == [(0, 0), (1, 1), (2, 2)] and [t.params["lr"] for t in results.trials] == [0, 1, 2]

    def test_imap_runs_the_points_that_came_before_the_grid_failed(self):
        seen = []
        with pytest.raises(ZeroDivisionError):
            for trial in isolate.imap(abs, (6 / n for n in (3, 2, 1, 0)), devices="cpu"):
                seen.append(trial.value)
        assert sorted(seen) == [2, 3, 6]

    def test_dataframe_columns_keep_their_types(self):
        frame = pd.DataFrame({"n": [1, 2], "learning rate": [0.5, 0.25]})
        results = run(echo, frame)
        assert results == [{"n": 1, "learning rate": 0.5}, {"n": 2, "learning rate": 0.25}]
        assert type(results[0]["n"]) is int

    def test_fixed_values_are_passed_whole_and_kept_out_of_params(self):
        results = run(echo, {"lr": [1]}, fixed={"betas": (0.9, 0.99)})
        assert results == [{"lr": 1, "betas": (0.9, 0.99)}] and results.trials[0].params == {"lr": 1}

    def test_point_is_the_single_argument_unless_it_names_a_parameter(self):
        assert run(lambda params: params["lr"], {"lr": [3]}) == [3]
        assert run(lambda params, scale: params["lr"] * scale, {"lr": [3]}, fixed={"scale": 2}) == [6]
        assert run(lambda params: params, [{"params": 1}]) == [1]
        assert run(lambda params: params, [{"params": 1}], unpack=False) == [{"params": 1}]
        assert run(lambda *args, **kwargs: kwargs, [{"a": 1}], unpack=True) == [{"a": 1}]

    @pytest.mark.parametrize(
        ("grid", "error", "words"),
        [
            ({"a": []}, ValueError, "'a' is empty"),
            ({"a": {1, 2}}, TypeError, "sorted"),
            ({"a": iter([1])}, TypeError, "list"),
            ({"X": np.zeros((3, 2)), "y": np.zeros(3)}, ValueError, "fixed="),
            ("abc", TypeError, "string"),
            (5, TypeError, "got int"),
            (itertools.count(), TypeError, "imap"),
        ],
    )
    def test_bad_grids(self, grid, error, words):
        with pytest.raises(error, match=words):
            run(echo, grid)

    def test_keywords_that_do_not_fit_are_refused_before_anything_starts(self, tmp_path):
        def train(lr, hidden):
            (tmp_path / "ran").touch()

        with pytest.raises(TypeError, match=r"no parameter 'hiden'\. Did you mean 'hidden'"):
            run(train, [{"lr": 1, "hidden": 1}, {"lr": 1, "hiden": 1}])
        with pytest.raises(TypeError, match="'hidden'"):
            run(train, {"lr": [1]})
        with pytest.raises(TypeError, match="both in the grid and in fixed"):
            run(train, {"lr": [1], "hidden": [1]}, fixed={"lr": 2})
        assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"devices": 2}, TypeError, "count or an index"),
        ({"devices": "gpu"}, ValueError, "'auto', 'free', 'cpu'"),
        ({"devices": [0, 0]}, ValueError, "twice"),
        ({"devices": [99]}, isolate.DeviceError, "GPU 99 is not there"),
        ({"memory": 6000}, TypeError, "'6000MB'"),
        ({"memory": 1.5}, ValueError, r"\(0, 1\]"),
        ({"memory": "lots"}, ValueError, "'6GB'"),
        ({"memory": "1GB", "backend": None}, ValueError, "needs a backend"),
        ({"per_device": 0}, ValueError, "1 or more"),
        ({"n_jobs": 1.5}, TypeError, "whole number"),
        ({"backend": "pytorch"}, ValueError, "'torch'"),
        ({"trial_timeout": float("nan")}, ValueError, "more than 0"),
        ({"on_error": "ignore"}, ValueError, "'keep'"),
        ({"reuse": "yes"}, TypeError, "True or False"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, ValueError, "devices="),
        ({"initargs": (1,)}, ValueError, "without initializer"),
        ({"per_devise": 2}, TypeError, "Did you mean 'per_device'"),
        ({"timeout": 2}, TypeError, "trial_timeout"),
    ],
)
def test_wrong_options_say_what_would_be_right(options, error, words):
    with pytest.raises(error, match=words):
        isolate.map(abs, [1], **options)


def test_memory_options_are_idle_on_the_cpu_and_one_line_says_so(capsys):
    assert run(lambda _: isolate.current().memory_limit, range(3), memory="1GB", per_device=2) == [None] * 3
    assert capsys.readouterr().err.count("no effect") == 1


@pytest.mark.parametrize("preload", [True, False])
def test_each_trial_has_its_own_process_and_context(preload):
    results = run(lambda _: (os.getpid(), isolate.current(), isolate.device()), range(3), preload=preload)
    assert len({pid for pid, _, _ in results} - {os.getpid()}) == 3
    assert [row[1:] for row in results] == [(isolate.Context(index=n), "cpu") for n in range(3)]
    assert isolate.current() == isolate.Context() and isolate.report(outside=1) is None


def test_reuse_keeps_a_process_until_a_trial_fails():
    results = run(lambda n: (os.getpid(), 1 / n)[0], [1, 1, 0, 1, 1], n_jobs=1, reuse=True, on_error="keep")
    assert results[0] == results[1] != results[3] == results[4]


def test_initializer_and_env():
    def prepare(value):
        os.environ["PREPARED"] = value + os.environ["EXTRA"]

    results = run(
        lambda _: os.environ["PREPARED"], [0], initializer=prepare, initargs=("a",), env={"EXTRA": 1}
    )
    assert results == ["a1"] and "EXTRA" not in os.environ


def test_report_keeps_the_latest_values():
    def train(_):
        isolate.report(loss=np.float32(2), epoch=0)
        isolate.report(loss=np.array(0.5))

    assert run(train, [0]).trials[0].metrics == {"loss": 0.5, "epoch": 0}


class TestFailures:
    @staticmethod
    def invert(n):
        return 1 / n

    def test_raise_finishes_the_others_first(self):
        with pytest.raises(isolate.SweepError, match="1 of 3 trials failed") as caught:
            run(self.invert, [0, 1, 2])
        error, *values = caught.value.results
        assert values == [1, 0.5] and isolate.last_results() is caught.value.results
        assert (type(error), error.index, error.params) == (isolate.TrialFailed, 0, 0)
        assert type(error.__cause__) is ZeroDivisionError and "return 1 / n" in str(error)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (copy.results[0].index, str(copy.results[0]), copy.results[1]) == (0, str(error), 1)

    def test_stop_ends_the_others(self, capsys):
        with pytest.raises(isolate.SweepError) as caught:
            run(lambda n: time.sleep(1000 / n), [1, 0, 1, 1], on_error="stop")
        kinds = [type(error).__name__ for error in caught.value.results]
        assert kinds == ["TrialCancelled", "TrialFailed", "TrialCancelled", "TrialCancelled"]
        assert capsys.readouterr().err.count("ZeroDivisionError") == 1

    def test_value_or_exception_that_is_hard_to_send(self):
        class Picky(Exception):
            def __init__(self, what, why):
                super().__init__(f"{what} because {why}")

        class Fragile:
            def __reduce__(self):
                return divmod, (1, 0)

        def train(how):
            if how == "raise":
                raise Picky("failed", "reasons")
            return {"lock": (0.5, threading.Lock()), "fragile": Fragile(), "fine": 1}[how]

        lock, raised, fragile, fine = run(train, ["lock", "raise", "fragile", "fine"], on_error="keep")
        assert (
            type(lock) is isolate.TrialFailed and "cannot be sent back" in str(lock) and "lock" in str(lock)
        )
        assert type(raised.__cause__) is Picky and str(raised.__cause__) == "failed because reasons"
        assert "Picky: failed because reasons" in str(raised) and "in train" in str(raised)
        assert "cannot be rebuilt" in str(fragile) and fine == 1

    @pytest.mark.parametrize("fault", [lambda: __import__("no_such_module"), lambda: os._exit(1)])
    def test_workers_that_cannot_start_give_one_error(self, fault, tmp_path):
        def prepare():
            (tmp_path / str(os.getpid())).touch()
            fault()

        with pytest.raises(isolate.SweepError, match="fail to start") as caught:
            run(abs, range(200), initializer=prepare, retries=5)
        assert str(caught.value).count("Trial ") == 1 and len(caught.value.results) == 200
        assert len(list(tmp_path.iterdir())) <= 5


class TestRandomness:
    @staticmethod
    def draw(_):
        return random.random(), np.random.rand()

    @pytest.mark.parametrize("reuse", [False, True])
    def test_every_trial_has_its_own_stream(self, reuse):
        draws = [*run(self.draw, [0] * 4, reuse=reuse), *run(self.draw, [0] * 4, reuse=reuse)]
        assert len({number for pair in draws for number in pair}) == 16

    def test_seed_follows_the_point_not_the_slot_or_the_grid(self):
        a, b, again = run(self.draw, ["a", "b", "a"], seed=7)
        assert len({a, b, again}) == 3
        assert run(self.draw, ["c", "b", "a", "a"], seed=7, n_jobs=1, reuse=True)[1:] == [b, a, again]
        assert run(self.draw, ["a"], seed=7, preload=False) == [a] != run(self.draw, ["a"], seed=8)

    def test_global_generators_are_not_copied(self):
        uniform, rand = random.random, np.random.rand
        assert len({n for pair in run(lambda _: (uniform(), rand()), range(3)) for n in pair}) == 6

    def test_captured_generator_is_refused_unless_it_may_differ(self):
        generator = np.random.default_rng(0)
        with pytest.raises(isolate.StateError, match="same numbers"):
            run(lambda _: generator.random(), range(2))
        assert len(set(run(lambda _: generator.random(), range(2), may_differ=["generator"]))) == 1


class TestThreads:
    @pytest.fixture(autouse=True)
    def _eight_cores(self, monkeypatch):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
        for name in [name for name in os.environ if name.endswith("_NUM_THREADS")]:
            monkeypatch.delenv(name)

    @staticmethod
    def threads(**options):
        names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
        return run(lambda _: [os.environ.get(name) for name in names], [0], n_jobs=4, **options)[0]

    @pytest.mark.parametrize(
        ("membership", "files", "expected"),
        [
            ("0::/job/step", {"job/cpu.max": "max 100000"}, "2"),
            ("0::/job/step", {"job/cpu.max": "400000 100000"}, "1"),
            ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, "1"),
        ],
    )
    def test_usable_cores_over_slots(self, monkeypatch, tmp_path, membership, files, expected):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
        monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
        assert self.threads() == [expected] * 2

    def test_the_callers_settings_win(self, monkeypatch):
        monkeypatch.setenv("OMP_NUM_THREADS", "3")
        assert self.threads() == ["3", None]
        assert self.threads(threads=5) == ["5", "5"]


def test_real_affinity_sets_slots_and_threads(script):
    assert script("""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.environ.pop("OMP_NUM_THREADS", None)
        tell([isolate.Pool(devices="cpu").slots, isolate.map(os.getenv, ["OMP_NUM_THREADS"], devices="cpu")])
    """).finish() == [[1, ["1"]]]


def test_a_trial_can_run_a_sweep_of_its_own():
    assert run(lambda n: sum(run(abs, [-n, n])), [1, 2]) == [2, 4]


def test_custom_backend_by_registration_and_by_entry_point(script, tmp_path):
    (tmp_path / "plugin.py").write_text(
        "import isolate\n"
        "class Plugin(isolate.Backend):\n"
        "    name = 'plugin'\n"
        "    def environment(self, settings): return {'PLUGGED': 'in'}\n"
    )
    info = tmp_path / "plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[isolate.backends]\nplugin = plugin:Plugin\n")
    assert script("""
        class Colours(isolate.Backend):
            name = module = "colorsys"
            def configure(self, settings):
                sys.modules["colorsys"].threads = settings.threads

        def trial(_):
            time.time()
            import colorsys
            return getattr(colorsys, "threads", None), os.environ.get("PLUGGED")

        isolate.register_backend(Colours())
        for backend in "auto", "colorsys", Colours(), None:
            tell(isolate.map(trial, [0], devices="cpu", threads=3, backend=backend)[0])
    """).finish() == [[3, "in"], [3, None], [3, None], [None, None]]
    assert "plugin" not in sys.modules
