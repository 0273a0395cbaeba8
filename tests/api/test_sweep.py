"""The caller's side of a sweep: one door for entry points, Ctrl-C at awkward moments, and very large grids."""

import ast
import itertools
import signal
import warnings
from pathlib import Path

import pytest

import isolate
from isolate._api import grid
from isolate._workers.local import LocalNode
from support import wait_for

PACKAGE = Path(isolate.__file__).parent
CALLS = {
    "map": 'isolate.map(abs, [1], resume="sweep.db")',
    "imap": 'list(isolate.imap(abs, [1], resume="sweep.db"))',
    "Pool": "isolate.Pool().shutdown()",
    "launch": "isolate.launch(abs, 1, ranks=1)",
}


def test_entry_points_talk_to_the_sweep_alone():
    behind = {"supervisor", "mailbox", "display", "builder", "resume_file"}
    hidden = ("isolate._engine", "isolate._results.live", "isolate._store", "sweep.job")
    shared = ("live.interrupt.", "live.sweep_error.", "points.point_of", "anatomy.")  # they hold no state
    paths = [*(PACKAGE / "_api").glob("*.py"), *(PACKAGE / "_integrations").glob("*.py")]
    paths += (PACKAGE / "_integrations" / "optuna").glob("*.py")
    assert len(paths) > 10
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)) and path.stem != "debug":  # it makes no Sweep
                names = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
                names = [name for name in names if not any(part in name for part in shared)]
                assert not [name for name in names if any(part in name for part in hidden)], path
            elif isinstance(node, ast.Attribute):
                assert node.attr not in behind, (path, node.lineno)
                private = node.attr.startswith("_") and ast.unparse(node.value).endswith("sweep")
                assert not private, (path, node.lineno)


@pytest.mark.parametrize("entry", CALLS)
def test_ctrl_c_at_any_step_of_the_start_leaves_nothing(script, entry):
    [(interrupts, result)] = script(f"""
        import itertools, signal, threading
        ENTRY_AND_RECORD = [f"_api/{{name}}" for name in ("map", "pool", "launch", "grid", "spellings", "sweep/sweep")]
        ENTRY_AND_RECORD += [f"_store/{{name}}" for name in ("database", "lease", "ledger", "recorder", "store")]
        OURS = tuple(os.path.join(isolate.__path__[0], part) for part in ENTRY_AND_RECORD)
        {CALLS[entry]}
        kept = []  # as a notebook keeps a traceback, and with it every frame
        for aim in itertools.count():
            steps, began = {{}}, []
            def interrupt(frame, event, arg):
                if event in ("call", "return") and frame.f_code.co_filename.startswith(OURS):
                    if frame.f_code.co_name in ("start", "shutdown"):
                        sys.setprofile(None)
                    elif steps.setdefault((frame.f_code, frame.f_lineno, event), len(steps)) == aim:
                        sys.setprofile(None)
                        began.append(frame.f_code.co_name)
                        signal.raise_signal(signal.SIGINT)
            sys.setprofile(interrupt)
            try:
                {CALLS[entry].replace("[1]", "[aim + 2]")}
            except KeyboardInterrupt as error:
                # Once a call has returned, what it made is the program's to drop.
                kept += [] if began[0] in ("imap", "__init__") and {entry in ("imap", "Pool")} else [error]
            if not began:
                break
            ours = ("isolate-supervisor", "isolate-pool", "isolate-recorder", "isolate-lease")
            wait_for(lambda: not [t for t in threading.enumerate() if t.name in ours], 20)
        tell([len(kept), isolate.map(abs, [-1], resume="sweep.db")])
    """).finish()
    assert interrupts > 3 and result == [1]


def test_a_second_ctrl_c_loses_no_trial_and_the_next_call_works(script):
    [first, outcomes, again] = script("""
        import signal
        def trial(n):
            if n:
                signal.signal(signal.SIGTERM, lambda *_: os.kill(caller, signal.SIGINT) if n == 1 else None)
                meet(2)
                if n == 1:
                    os.kill(caller, signal.SIGINT)
                while True: time.sleep(1)
            return "done"
        caller = os.getpid()
        try:
            isolate.map(trial, range(9), n_jobs=2, resume="sweep.db")
        except KeyboardInterrupt as error:
            tell(type(error.__context__).__name__)
        held = sys.modules["isolate._results.latest"].results
        again = isolate.map(trial, [0], resume="sweep.db")
        tell([t.value or t.error.summary for t in held().trials])
        tell(again)
    """).finish()
    assert first == "KeyboardInterrupt" and again == ["done"]
    assert outcomes == ["done", "was stopped", "was stopped", *["was never started"] * 6]


@pytest.mark.slow
def test_ctrl_c_does_no_work_for_each_point_of_a_huge_map(script, tmp_path):
    run = script("""
        def trial(n):
            Path("running").touch()
            time.sleep(600)
        import signal
        def interrupt(*received):
            global began
            began = time.process_time()
            signal.default_int_handler(*received)
        signal.signal(signal.SIGINT, interrupt)
        try:
            isolate.map(trial, range(1_000_000), n_jobs=1)
        except KeyboardInterrupt:
            tell(time.process_time() - began)
        tell([len(isolate.last_results()), isolate.last_results()[-1].summary])
    """)
    wait_for((tmp_path / "running").exists)
    run.process.send_signal(signal.SIGINT)
    cpu_seconds, results = run.finish()
    assert cpu_seconds < 0.5 and results == [1_000_000, "was never started"]


HUGE = [dict.fromkeys("abcdefghi", range(10)), range(10**30), {"a": [1, 2], "b": range(10**30)}]


@pytest.mark.parametrize("points", HUGE)
def test_a_huge_grid_is_refused_by_map_and_read_lazily_by_imap(points):
    with pytest.raises(ValueError, match=r"up to 2,000,000 points.*use imap"):
        isolate.map(repr, points)
    stream = isolate.imap(lambda point: point, points, devices="cpu", n_jobs=1, progress=True)
    values = [trial.value for trial in itertools.islice(stream, 2)]
    stream.close()
    assert [list(value.values())[-1] if isinstance(value, dict) else value for value in values] == [0, 1]


def test_an_endless_generator_is_refused(monkeypatch):
    monkeypatch.setattr(grid, "MOST_POINTS", 100)
    with pytest.raises(ValueError, match="or no end: use imap"):
        isolate.map(abs, (n for n in itertools.count()))


def test_the_caller_running_out_of_memory_is_no_bug(monkeypatch):
    def poll(node, timeout):
        raise MemoryError

    monkeypatch.setattr(LocalNode, "poll", poll)
    with pytest.raises(MemoryError, match="calling process ran out of memory"):
        isolate.map(abs, [1], devices="cpu")


class Prior:
    def rvs(self):
        return 1


def typed(C: float):
    return C


def layered(layers: list[int], acts):
    return layers


def said(fn, points):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = isolate.map(fn, points, devices="cpu")
    assert len(results) == (len(points) if isinstance(points, list) else 1)
    return [str(warning.message) for warning in caught if warning.category is isolate.IsolateWarning]


@pytest.mark.parametrize(
    ("fn", "points", "fix"),
    [
        (lambda C, kernel="rbf": 0, [{"C": [1, 10], "kernel": ["a", "b"]}], "ParameterGrid"),
        (lambda **p: 0, [{"C": [1, 10], "kernel": ["a"]}, {"C": [1], "kernel": ["b"]}], "ParameterGrid"),
        (typed, [{"C": [1, 10]}], "ParameterGrid"),
        (lambda C: 0, {"C": Prior()}, "isolate.sample"),
        (lambda C: 0, [{"C": Prior()}], "isolate.sample"),
    ],
)
def test_scikit_learns_spellings_are_named(fn, points, fix):
    [text] = said(fn, points)
    assert fix in text


@pytest.mark.parametrize(
    ("fn", "points"),
    [
        (lambda layers: 0, [{"layers": [64, 32]}, {"layers": [128]}]),
        (lambda layers, acts: 0, [{"layers": [6, 3], "acts": ["a", "b"]}, {"layers": [1], "acts": ["a"]}]),
        (lambda layers, lr=0.1: 0, [{"layers": [64, 32], "lr": 0.1}]),
        (layered, [{"layers": [64, 32], "acts": ["relu"]}]),
        (lambda prior: prior.rvs(), {"prior": Prior()}),
        (lambda prior: 0, {"prior": [Prior()]}),
    ],
)
def test_lists_and_distributions_that_are_meant_pass_in_silence(fn, points):
    assert said(fn, points) == []


def test_a_doubtful_list_of_grids_is_named_once_a_trial_fails():
    with pytest.raises(isolate.SweepError, match=r"C=\[1, 10\] is passed whole.*ParameterGrid"):
        isolate.map(lambda C: C / 2, [{"C": [1, 10]}], devices="cpu")


def test_devices_0_gets_advice_that_works():
    with pytest.raises(TypeError, match=r"devices=\[0\] for the first GPU, or devices='cpu'"):
        isolate.map(abs, [1], devices=0)


def test_keywords_of_joblibs_parallel_reach_that_call_only():
    joblib = pytest.importorskip("joblib")
    isolate.register_joblib()
    read = [joblib.delayed(lambda: __import__("os").environ.get("WHO"))()]
    with joblib.parallel_config(backend="isolate", devices="cpu", env={"WHO": "config"}):
        assert joblib.Parallel(env={"WHO": "call"})(read) == ["call"]
        assert joblib.Parallel()(read) == ["config"]
        with pytest.warns(isolate.IsolateWarning, match="Did you mean 'memory'"):
            joblib.Parallel(memroy="1GB")(read)
        with pytest.raises(ValueError, match="per_device"):
            joblib.Parallel(per_device=0)(read)
