"""A rerun does only what is missing, whatever happened to the last run or to its file."""

import argparse
import collections
import contextlib
import functools
import pathlib
import shutil
import sqlite3
import textwrap

import numpy as np
import pytest

import isolate
from isolate._store.inputs.seeds import digest, trial_seed
from support import DATA, wait_for

VERSION_1 = DATA / "resume-v1.sqlite"

COUNTING = """
def ran(label):
    with open("runs", "a") as file:
        file.write(json.dumps(label) + "\\n")

def runs():
    "Return the labels of the trials that have run since the last call."
    lines = Path("runs").read_text().splitlines() if Path("runs").exists() else []
    Path("runs").unlink(missing_ok=True)
    return sorted(map(json.loads, lines))
"""


def counting(code):
    return COUNTING + textwrap.dedent(code)


def query(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def test_a_rerun_matches_trials_by_their_parameters(script):
    code = counting("""
        def trial(a, b):
            ran(a)
            isolate.report(loss=a / 2)
            assert a != 2 or Path("fixed").exists()
            return [a, os.urandom(4).hex()]

        results = isolate.map(trial, %s, resume="deep/sweep.db", on_error="keep")
        tell([[t.value for t in results.trials], runs(), results.trials[0].metrics])
        Path("fixed").touch()
    """)
    [(first, ran, _)] = script(code % "[dict(a=a, b='x') for a in (1, 1, 2, 3)]").finish()
    assert ran == [1, 1, 2, 3] and first[2] is None and first[0] != first[1]
    run = script(code % "[dict(b='x', a=a) for a in (3, 4, 1, 2, 1, 1)]")
    [(second, ran, metrics)] = run.finish()
    assert ran == [1, 2, 4]
    assert [second[0], second[2], second[4]] == [first[3], first[0], first[1]]
    assert metrics == {"loss": 1.5}
    assert "Warning" not in run.stderr


def test_a_trial_is_on_disk_before_it_is_reported(script):
    code = counting("""
        for t in isolate.imap(lambda x: ran(x) or x, range(3), resume="sweep.db", n_jobs=1):
            tell(t.value)
            if not Path("killed").exists():
                Path("killed").touch()
                os.kill(os.getpid(), 9)
        tell(runs().count(0))
    """)
    assert script(code).finish(code=-9) == [0]
    *values, runs_of_the_first = script(code).finish()
    assert sorted(values) == [0, 1, 2] and runs_of_the_first == 1


def test_a_kill_in_the_middle_of_a_write_loses_only_that_trial(script, tmp_path):
    code = counting("""
        import resource, signal

        def trial(size):
            ran(size)
            return b"x" * size

        def sizes():
            yield 10
            if not Path("killed").exists():
                wait_for(lambda: Path("runs").exists())
                Path("killed").touch()
                # The kernel kills the caller inside the write that crosses this size.
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (10 * MIB, 10 * MIB))
            yield 20 * MIB

        trials = list(isolate.imap(trial, sizes(), resume="sweep.db", n_jobs=1))
        tell([sorted(t.value.count(b"x") for t in trials), runs()])
    """)
    script(code).finish(code=-25)
    assert (tmp_path / "sweep.db-wal").stat().st_size == 10 << 20
    assert script(code).finish() == [[[10, 20 << 20], [10, 20 << 20, 20 << 20]]]
    assert query(tmp_path / "sweep.db", "PRAGMA integrity_check") == [("ok",)]


def test_a_full_disk_costs_no_result_and_writing_resumes_when_there_is_room(script, tmp_path):
    run = script(
        counting("""
        import resource

        def trial(kib):
            ran(kib)
            return b"x" * (kib << 10)

        def room(kib):
            resource.setrlimit(resource.RLIMIT_FSIZE, (kib << 10, resource.RLIM_INFINITY))

        room(2000)
        options = dict(resume="sweep.db", n_jobs=1)
        isolate.map(trial, [1], **options)
        for t in isolate.imap(trial, [1, 1500, 5000], **options):
            tell(len(t.value) >> 10)
            room(2000 if t.params == 5000 else 1000)
            if t.params == 1500:
                try:
                    isolate.map(trial, [1], **options)
                except isolate.IsolateError as error:
                    assert "in use" in str(error)
                else:
                    raise AssertionError("a failed write gave up the lock")
        runs()
        room(1 << 20)
        isolate.map(trial, [1, 1500, 5000], **options)
        tell(runs())
        """)
    )
    assert run.finish() == [1, 1500, 5000, [5000]]
    assert run.stderr.count("could not be written") == 1
    assert query(tmp_path / "sweep.db", "PRAGMA integrity_check") == [("ok",)]


def test_a_second_writer_is_refused(script, tmp_path):
    attempt = """
        def attempt():
            try:
                return isolate.map(abs, [-1], resume="sweep.db")
            except isolate.IsolateError as error:
                return str(error)
    """
    first = script(f"""{attempt}
        for t in isolate.imap(abs, [-1], resume="sweep.db"):
            tell(attempt())
            wait_for(Path("gate").exists)
        tell(attempt())
    """)
    wait_for(lambda: first.told)
    [other_process] = script(f"{attempt}\n        tell(attempt())").finish()
    (tmp_path / "gate").touch()
    same_process, afterwards = first.finish()
    assert "is in use by another sweep" in other_process and same_process == other_process
    assert afterwards == [1]


@pytest.mark.parametrize(
    ("old", "new", "values"),
    [
        ("x * 2", "x * 3", [3, 6]),
        ("return 0", "return 1", [3, 5]),
        ("EPOCHS = 0", "EPOCHS = 1", [3, 5]),
        ("fixed=dict(k=0)", "fixed=dict(k=1)", [3, 5]),
        ("def trial", "# a comment\n        def trial", [2, 4]),
    ],
)
def test_a_changed_function_runs_again(script, old, new, values):
    code = """
        EPOCHS = 0
        def helper(): return 0 + EPOCHS
        def trial(x, k): return x * 2 + helper() + k
        tell(isolate.map(trial, {"x": [1, 2]}, fixed=dict(k=0), resume="sweep.db"))
    """
    script(code).finish()
    run = script(code.replace(old, new))
    assert run.finish() == [values]
    assert run.stderr.count("has changed") == (values != [2, 4])


def test_files_that_cannot_be_used_are_left_alone(script, tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, but long enough to look like one" * 10)
    query(tmp_path / "other.db", "CREATE TABLE studies (name)")
    query(shutil.copy(VERSION_1, tmp_path / "newer.db"), "PRAGMA user_version = 5")
    query(shutil.copy(VERSION_1, tmp_path / "damaged.db"), "UPDATE trials SET facts = '{'")
    names = ["notes.txt", "other.db", "newer.db", "damaged.db"]
    before = [(tmp_path / name).read_bytes() for name in names]
    told = script(f"""
        for path in {[*names, ".", "notes.txt/sweep.db"]}:
            try:
                isolate.map(lambda kind: 0, dict(kind=["builtin"]), resume=path)
            except isolate.IsolateError as error:
                tell(str(error))
    """).finish()
    causes = ["not a database", "another program's", "format 5", "is damaged", "a folder", "is a file"]
    assert [cause in text for cause, text in zip(causes, told, strict=True)] == [True] * 6
    assert [(tmp_path / name).read_bytes() for name in names] == before


def test_a_value_that_no_longer_loads_runs_again(script, tmp_path):
    shutil.copy(VERSION_1, tmp_path / "sweep.db")
    run = script('tell(isolate.map(lambda kind: "anew", {"kind": ["instance"]}, resume="sweep.db"))')
    assert run.finish() == [["anew"]]
    assert "cannot be loaded" in run.stderr and "Score is no longer defined" in run.stderr


def test_a_version_1_file_still_opens(script, tmp_path):
    assert query(shutil.copy(VERSION_1, tmp_path / "sweep.db"), "PRAGMA user_version") == [(1,)]
    [(metrics, node, attempts)] = script("""
        class Score:
            pass

        def trial(kind):
            raise AssertionError("every trial is in the file")

        results = isolate.map(trial, {"kind": ["instance", "builtin", "builtin"]}, resume="sweep.db")
        assert type(results[0]) is Score and vars(results[0]) == {"accuracy": 0.75}
        values = {"loss": 0.25, "shape": (2, 3), "tags": {"a"}, "raw": b"\\xff", "name": "\\u00e9", "none": None}
        assert results[1:] == [values | {"index": 0}, values | {"index": 1}]
        tell([results.trials[0].metrics, results.trials[0].node, results.trials[0].attempts])
    """).finish()
    assert (metrics, node, attempts) == ({"epoch": 3}, "example", 1)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, "dc937b59892604f5a86ac96936cd7ff0"),
        (True, "3cbc87c7681f34db4617feaa2c880193"),
        (1, "6b86b273ff34fce19d6b804eff5a3f57"),
        (1.0, "d0ff5974b6aa52cf562bea5921840c03"),
        ("é", "0e09b0e67834fc29c9cb4a4c722334d4"),
        (b"\xff", "f390eb2d25dcdf302152b7de3f62ddff"),
        ({"lr": 0.1, "layers": (64, 32)}, "f01260290855a1bf36da5cb4b1ac7012"),
        ({3, "a"}, "9fbb5f364187ba927f3e0a92fe7efb51"),
        (pathlib.PurePosixPath("a/b"), "fc1e97644fb62eba396e5c754470758e"),
        (range(3), "51b2795e906e85f7b02314db8c88934a"),
    ],
)
def test_the_digests_in_stored_files_do_not_change(value, expected):
    assert digest(value) == expected


def test_the_seeds_of_stored_trials_do_not_change():
    assert trial_seed(0, digest({"lr": 0.1}), 1) == 1180046975


@pytest.mark.parametrize("binding", ["partial", "closure", "object", "namespace"])
def test_a_changed_setting_that_is_bound_to_the_function_is_noticed(binding, tmp_path):
    class Trainer:
        def __init__(self, epochs):
            self.epochs = epochs

        def __call__(self, n):
            return n * self.epochs

    def sweep(epochs):
        arguments = argparse.Namespace(epochs=epochs)
        functions = {
            "partial": functools.partial(pow, exp=epochs),
            "closure": lambda n: n * epochs,
            "object": Trainer(epochs),
            "namespace": lambda n: n * arguments.epochs,
        }
        return isolate.map(functions[binding], [2], devices="cpu", resume=tmp_path / "sweep.db")

    assert [sweep(1), sweep(1), sweep(5)] == [[2], [2], [32 if binding == "partial" else 10]]


def test_points_that_differ_only_in_a_mask_or_in_field_names_are_told_apart():
    masked = [np.ma.array([1, 2], mask=mask) for mask in ([0, 1], [1, 0])]
    named = [collections.namedtuple("Point", field)(1) for field in "xy"]
    assert len({digest(point) for point in (*masked, *named)}) == 4
