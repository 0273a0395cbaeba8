"""Errors say where they happened."""

import pickle
import re
import signal
import sys
import traceback

import pytest

import isolate
from isolate import TrialFailed
from isolate._engine.events import Failure
from isolate._results.live.error_text import summary
from isolate._results.live.sweep_error import other_failures
from isolate._state.pickles import pickling
from support import PRELUDE, wait_for

FIRST = PRELUDE.count("\n") + 1


def test_every_distinct_failure_has_its_place(script):
    run = script("""
        import ctypes, threading
        def parse(text):
            return json.loads(text)
        def f(x):
            if x == 0: raise ValueError("bad")
            if x == 1: raise ValueError("bad")
            if x == 2: parse("{")
            if x == 3: ctypes.string_at(0)
            if x == 4:
                threading.Thread(target=lambda: time.sleep(600)).start()
                threading.Event().wait()
            with contextlib.suppress(Exception): x == 5 and breakpoint()
            if x == 6: os._exit(3)
            if x == 7: ThreadPoolExecutor().submit(load).result()
        def load(): time.sleep(600)
        import contextlib
        from concurrent.futures import ThreadPoolExecutor
        try: isolate.map(f, range(8), trial_timeout=lambda x: 3 if x in (4, 7) else None)
        except isolate.SweepError as error:
            tell([str(error), [e.place for e in error.results], error.results[5].summary, str(error.results[4])])
    """)
    [(text, places, refusal, hang)] = run.finish()
    assert places == [
        f'script_0.py, line {FIRST + 5}, in f: if x == 0: raise ValueError("bad")',
        f'script_0.py, line {FIRST + 6}, in f: if x == 1: raise ValueError("bad")',
        f"script_0.py, line {FIRST + 3}, in parse: return json.loads(text)",
        f"script_0.py, line {FIRST + 8}, in f: if x == 3: ctypes.string_at(0)",
        f"script_0.py, line {FIRST + 11}, in f: threading.Event().wait()",
        f"script_0.py, line {FIRST + 12}, in f: with contextlib.suppress(Exception): x == 5 and breakpoint()",
        "",
        f"script_0.py, line {FIRST + 15}, in load: def load(): time.sleep(600)",
    ]
    assert all(f"\n    at {place}\n" in run.stderr for place in places[:6])
    assert all(f"\n    at {place}\n" in text for place in places[1:6])
    assert hang.index(" in f\n") < hang.index(" in <lambda>\n")  # the main thread comes first
    assert "cannot stop at a breakpoint. isolate.debug(fn, trial)" in refusal
    assert text.endswith("isolate.debug(f, isolate.last_results().trials[0])")


def test_a_breakpoint_that_is_switched_off_does_nothing(script):
    code = "tell(isolate.map(lambda x: breakpoint() or x, [1]))"
    assert script(code, env={"PYTHONBREAKPOINT": "0"}).finish() == [[1]]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("In loading Net:\n\tMissing key", "In loading Net: Missing key"),
        ("\nAll fits failed.\nBelow are details", "All fits failed. ..."),
        ("one line\n", "one line"),
    ],
)
def test_a_summary_reaches_the_reason(message, expected):
    assert summary(Failure(TrialFailed, f"raised ValueError: {message}")) == f"raised ValueError: {expected}"


def test_many_texts_from_one_place_do_not_crowd_out_another():
    errors = [TrialFailed(f"raised KeyError: {n}", n) for n in range(50)]
    for error in errors:
        error.place = "a.py, line 1" if error.index < 49 else "a.py, line 2"
    *_, cause, place, rest = other_failures(errors)
    assert (cause, place) == ("  Trial 49: raised KeyError: 49", "    at a.py, line 2")
    assert rest == "  and 40 other causes"


def test_a_traceback_reads_the_same_after_its_journey():
    def deep(n):
        if n:
            return deep(n - 1)
        return 1 + divmod(
            n,
            n,
        )

    try:
        deep(600)
    except ZeroDivisionError as error:
        rebuilt = pickle.loads(pickling.dumps(error))
        assert traceback.format_exception(rebuilt) == traceback.format_exception(error)
        *_, (frame, _) = traceback.walk_tb(rebuilt.__traceback__)
        assert frame.f_code.co_firstlineno == deep.__code__.co_firstlineno


def test_an_interrupt_shows_only_the_users_frames(script, tmp_path):
    run = script("""
        import optuna, traceback
        def hang(x=None):
            Path("hanging").touch()
            time.sleep(600)
        def in_pool():
            with isolate.Pool() as pool:
                pool.submit(hang)
        for call in [
            lambda: isolate.map(hang, [0]),
            lambda: isolate.optimize(optuna.create_study(), hang, 1),
            lambda: list(isolate.imap(hang, [0])),
            lambda: isolate.launch(hang, ranks=1),
            in_pool,
            lambda: isolate.optimize(optuna.create_study(), lambda _: 1, 1, callbacks=[lambda *_: hang()]),
        ]:
            try: call()
            except KeyboardInterrupt as error:
                Path("hanging").unlink()
                tell([str(error), [frame.filename for frame in traceback.extract_tb(error.__traceback__)]])
    """)
    for number in range(6):
        wait_for(lambda n=number: len(run.told) == n and (tmp_path / "hanging").exists())
        run.process.send_signal(signal.SIGINT)
    told = run.finish()
    assert ["isolate.last_results()" in text for text, _ in told] == [True, True, False, False, False, True]
    for _, files in told:
        others = [file for file in files if not re.search(r"script_0\.py$", file)]
        assert len(others) <= (sys.version_info < (3, 11)), others
    assert len(told[-1][1]) >= 4  # the callback's are the user's


def test_a_commands_place_is_in_its_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("import sys\nint(sys.argv[1])\n")
    train = isolate.command([sys.executable, "train.py", "{lr}"])
    with pytest.raises(isolate.SweepError) as raised:
        isolate.map(train, {"lr": ["x"]})
    [error] = raised.value.results
    assert error.place == "train.py, line 2, in <module>: int(sys.argv[1])"
    assert "debug" not in str(raised.value)
    with pytest.warns(isolate.IsolateWarning, match="no debugger reaches it"), pytest.raises(TrialFailed):
        isolate.debug(train, error)
