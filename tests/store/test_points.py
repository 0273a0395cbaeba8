"""Different points never share a recorded result or a seed, and equal ones match in any process."""

import json
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from test_resume import counting, query

import isolate
from isolate._api.options import Options
from isolate._store.inputs.fingerprint import fingerprint
from isolate._store.inputs.points import Points
from isolate._store.inputs.seeds import Speller
from isolate._store.migrations.old_keys import key_of_format_1
from isolate_backends import KerasBackend
from support import DATA

HERE = Path(__file__).parent
STORED = DATA / "v0.1.0"
SLOW = [
    pytest.param(name, marks=pytest.mark.frameworks) for name in ("science", "torch_values", "keras_values")
]


@pytest.mark.parametrize("group", ["plain", *SLOW])
@pytest.mark.slow("keras")
def test_keys_and_seeds_differ_between_points_and_not_between_processes(group):
    def run(hashing):
        command = [sys.executable, "-W", "error:The point", HERE / "point_zoo.py", group]
        env = os.environ | {"PYTHONHASHSEED": hashing}
        return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, timeout=200).stdout)

    for ours, theirs in zip(run("1"), run("2"), strict=True):
        assert [(ours.index(key), at) for at, key in enumerate(ours) if ours.index(key) != at] == []
        assert [at for at, key in enumerate(ours) if theirs[at] != key] == []


def test_equal_points_match_however_they_were_built():
    shared, grown = [1], pd.DataFrame({"a": [1]})
    grown["b"] = [2]
    assert fingerprint([shared, shared]) == fingerprint([[1], [1]])
    assert fingerprint({"a": 1, "b": {"c": 2, "d": 3}}) == fingerprint({"b": {"d": 3, "c": 2}, "a": 1})
    assert fingerprint(np.eye(3)[:, ::2]) == fingerprint(np.asfortranarray(np.eye(3)[:, ::2]))
    assert fingerprint(grown) == fingerprint(pd.DataFrame([[1, 2]], columns=["a", "b"]))


def test_points_that_lose_nothing_have_a_spelling_and_an_old_key():
    for point in (
        np.tanh,
        np.mean,
        np.dtype("f4"),
        pd.Timestamp("2020"),
        {"f": lambda x: x},
        types.UnionType,
    ):
        if point is not np.tanh or hasattr(point, "__qualname__"):  # NumPy 2.2 gave ufuncs names
            assert key_of_format_1(point, ()) == Speller(()).digest(point) is not None


@pytest.mark.frameworks
def test_a_float32_tensor_keeps_its_seed_but_no_entry_that_a_float64_one_may_have_left(script):
    [(single, double, entry)] = script("""
        import torch
        from isolate._store.inputs.seeds import Speller
        from isolate._store.migrations.old_keys import key_of_format_1
        from isolate_backends import TorchBackend
        ones, backends = torch.ones(2), [TorchBackend()]
        spelt = Speller(backends).digest
        tell([spelt(ones), spelt(ones.double()), key_of_format_1(ones, backends)])
    """).finish()
    assert (single, double, entry) == ("3ebc5c413967bd9b3c7193fdbe6b8623", None, None)


def test_isolates_own_definitions_keep_their_keys_in_a_resume_file_of_format_1():
    point = [isolate.Fault("hardware"), isolate.Usage(3), isolate.Context(3), isolate.report]
    assert key_of_format_1(point, ()) == "619f31ace1b69e6cc1e955acdcdd5560"


def test_a_layer_is_known_by_its_configuration_though_no_framework_is_imported():
    class Dense:
        __module__, from_config = "tf_keras.layers", None

        def __init__(self, units, name):
            self.config, self.variables = {"units": units, "name": name}, []

        def get_config(self):
            return self.config

    def seed(layer):
        return Points(Options(seed=0), [KerasBackend()]).seed(layer)

    assert seed(Dense(1, "dense")) == seed(Dense(1, "dense_7")) != seed(Dense(2, "dense"))


def test_twins_get_their_own_results_and_seeds_in_any_order(tmp_path):
    def sweep(points):
        trial = lambda point: (type(point).__name__, isolate.current().seed)  # noqa: E731
        return isolate.map(trial, points, resume=tmp_path / "sweep.db", devices="cpu", seed=0)

    first = sweep([[1], (1,), 1, np.int64(1)])
    assert len({seed for _, seed in first}) == 4
    second = sweep([np.int8(1), np.int64(1), 1, (1,), [1]])
    assert second[0][0] == "int8" and second[1:] == first[::-1]


def test_a_redefined_function_or_class_is_another_point(script):
    code = counting("""
        import dataclasses
        def act(x): return x + %d
        @dataclasses.dataclass
        class Config:
            dtype: str
            def __call__(self, x): return act(x) * 10
        tell([isolate.map(lambda f: ran(0) or f(1), [act, Config("a"), abs], resume="sweep.db"), len(runs())])
    """)
    told = [script(code % step).finish()[0] for step in (1, 2, 1)]
    assert told == [[[2, 20, 1], 3], [[3, 30, 1], 2], [[2, 20, 1], 0]]


def test_a_pools_seed_follows_the_point():
    from point_zoo import Config

    def seeds(*points):
        with isolate.Pool(seed=1, devices="cpu") as pool:
            return list(pool.map(lambda point: isolate.current().seed, points))

    assert seeds(Config(1), Config(2)) == seeds(Config(2), Config(1))[::-1]


def test_a_seed_does_not_depend_on_whether_numpy_is_imported(script):
    [before, after] = script("""
        import types
        for _ in range(2):
            tell(isolate.map(lambda p: isolate.current().seed, [types.SimpleNamespace(dtype="a")], seed=0))
            import numpy
    """).finish()
    assert before == after


def test_a_point_without_a_key_runs_every_time_and_that_is_said_once(script):
    run = script(
        counting("""
        class Opaque:
            def __init__(self, n): self.n = n
            def __reduce_ex__(self, protocol):
                if protocol < 5: raise TypeError("needs protocol 5")
                return Opaque, (self.n,)
        for _ in range(2):
            tell(isolate.map(lambda p: ran(p.n) or p.n, [Opaque(1), Opaque(2)], resume="sweep.db", seed=0))
            print("swept", file=sys.stderr)
        tell(runs())
        """)
    )
    assert run.finish() == [[1, 2], [1, 2], [1, 1, 2, 2]]
    assert run.stderr.partition("swept")[0].count("cannot be recognised in another run") == 1


@pytest.mark.parametrize("where", ["fixed", "class", "none"])
def test_a_change_is_noticed_in_data_classes_and_missing_values(where, tmp_path):
    def sweep(n):
        class Settings:
            epochs = n if where == "class" else 0

        low, high = (None, 1)[:: 1 if n == 1 or where != "none" else -1]
        fixed = {"table": pd.DataFrame({"y": [n if where == "fixed" else 0]})}
        trial = lambda x, table: (Settings.epochs, low, high, int(table.y[0]))  # noqa: E731
        return isolate.map(trial, [0], fixed=fixed, devices="cpu", resume=tmp_path / "sweep.db")

    first, again, changed = sweep(1), sweep(1), sweep(2)
    assert again.trials[0].history == first.trials[0].history and changed != first


def test_a_released_file_keeps_its_sound_entries_and_runs_the_others_again(script, tmp_path):
    shutil.copy(STORED / "colliding.sqlite", tmp_path / "sweep.db")
    definitions = (STORED / "colliding.py").read_text().partition('if __name__ == "__main__"')[0]
    code = f"""{definitions}
began = time.time()
results = isolate.map(describe, POINTS[::-1], resume="sweep.db", unpack=False)
assert results == [describe(point) for point in POINTS[::-1]]
tell(sorted(trial.value for trial in results.trials if trial.history[-1].began > began))
"""
    first = script(code)
    assert first.finish() == [["Config 0.1", "Config 0.2", "Pattern a", "Pattern b"]]
    assert first.stderr.count("did not tell their points apart") == 1
    assert query(tmp_path / "sweep.db", "PRAGMA user_version") == [(4,)]
    second = script(code)
    assert second.finish() == [[]] and "points apart" not in second.stderr
    assert "changed" not in first.stderr + second.stderr
