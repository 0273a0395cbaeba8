"""A sweep ends, says why a trial failed, and leaves nothing running."""

import json
import textwrap

import psutil
import pytest

from support import is_alive, wait_for

TREE = """
import ctypes, subprocess
import psutil

def grow(name):
    "Start a child, and an orphan that is detached from the console."
    sleep = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
    start = f"import subprocess as s; print(s.Popen({sleep}, stdout=s.DEVNULL, creationflags=s.DETACHED_PROCESS).pid)"
    orphan = int(subprocess.check_output([sys.executable, "-S", "-c", start]))
    Path(f"{name}.tmp").write_text(json.dumps([os.getpid(), subprocess.Popen(sleep).pid, orphan]))
    os.replace(f"{name}.tmp", name)

def alive(name):
    return [pid for pid in json.loads(Path(name).read_text()) if psutil.pid_exists(pid)]
"""


def with_tree(code):
    return TREE + textwrap.dedent(code)


def noted(path):
    wait_for(path.exists)
    return json.loads(path.read_text())


def test_a_trial_that_raises_or_dies_fails_alone(script):
    [errors] = script(
        with_tree("""
        import faulthandler

        def trial(ending):
            grow(ending)
            if ending == "raises": raise ValueError("no good")
            if ending == "exits": os._exit(300)
            if ending == "crashes": faulthandler._read_null()
            if ending == "once" and isolate.current().attempt == 1: os._exit(1)
            return "fine"

        trials = isolate.imap(trial, ["raises", "exits", "crashes", "once", "returns"], n_jobs=2, retries=1)
        tell({t.params: [type(t.error).__name__, str(t.error or t.value), alive(t.params)] for t in trials})
        """)
    ).finish()
    assert [left for _, _, left in errors.values()] == [[]] * 5
    assert errors["returns"][1] == errors["once"][1] == "fine"
    for ending, kind, *texts in [
        ("raises", "TrialFailed", "ValueError: no good", "in trial"),
        ("exits", "TrialCrashed", "exited with code 300"),
        ("crashes", "TrialCrashed", "SIGSEGV", "faulthandler._read_null()"),
    ]:
        assert errors[ending][0] == kind and all(text in errors[ending][1] for text in texts), errors[ending]


@pytest.mark.parametrize("timeout", ["trial_timeout", "stall_timeout"])
def test_a_hung_trial_shows_its_stack_and_its_children_are_gone(script, timeout):
    [hung] = script(
        with_tree(f"""
        def holding_the_gil():
            ctypes.PyDLL("kernel32").Sleep(600_000)

        def asleep():
            time.sleep(600)

        def trial(hang):
            hang()

        def prepare():
            grow(f"tree{{isolate.current().index}}")

        trials = isolate.imap(trial, [holding_the_gil, asleep], n_jobs=2, initializer=prepare, {timeout}=3)
        tell(sorted([t.index, type(t.error).__name__, str(t.error), alive(f"tree{{t.index}}")] for t in trials))
        """)
    ).finish()
    for (_, kind, text, left), place in zip(hung, ["in holding_the_gil", "in asleep"], strict=True):
        assert kind == "TrialTimeout" and timeout in text and place in text, text
        assert "_answer_requests" not in text
        assert left == []


@pytest.mark.parametrize("with_keeper", [False, True])
def test_a_killed_caller_leaves_nothing_running(script, tmp_path, with_keeper):
    run = script(
        with_tree("""
        def trial(name):
            grow(name)
            ctypes.PyDLL("kernel32").Sleep(600_000)

        isolate.map(trial, list("abcd"), n_jobs=2)
        """)
    )
    trees = noted(tmp_path / "a") + noted(tmp_path / "b")
    everything = {process.pid for process in run.descendants()}
    assert everything > set(trees)
    keeper = psutil.Process(trees[0]).parent()
    if with_keeper:  # so that only the job objects can end the trials
        psutil.Process(run.pid).suspend()
        keeper.kill()
    run.process.kill()
    wait_for(lambda: not any(map(is_alive, everything)) and not run.descendants(), limit=10)


def test_ctrl_c_keeps_what_finished_and_reaches_a_wait_for_a_future(script):
    [outcomes, left, pooled] = script(
        with_tree("""
        import signal, threading

        def press_ctrl_c(name):
            threading.Thread(target=lambda: (wait_for(Path(name).exists), signal.raise_signal(signal.SIGINT))).start()

        def trial(name):
            if name != "quick":
                grow(name)
                time.sleep(600)
            return name

        try:
            press_ctrl_c("slow")
            isolate.map(trial, ["quick", "slow", "never"], n_jobs=1)
        except KeyboardInterrupt:
            tell([t.value or t.error.summary for t in isolate.last_results().trials])
            tell(alive("slow"))
        try:
            press_ctrl_c("pooled")
            with isolate.Pool(n_jobs=1) as pool:
                pool.submit(trial, "pooled").result()
        except KeyboardInterrupt:
            tell(alive("pooled"))
        """)
    ).finish()
    assert outcomes == ["quick", "was stopped", "was never started"]
    assert left == pooled == []
