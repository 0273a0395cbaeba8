"""Timeouts end a hang and explain it. Without them a hang is left alone, but never silent."""

import signal

import pytest

from isolate._engine.events import Hung
from isolate._results.live.error_text import hang_warning
from overrides import override
from support import wait_for

pytestmark = [pytest.mark.usefixtures("both_ways"), pytest.mark.slow("portable")]


def test_hung_trials_show_every_thread_and_give_their_gpu_back(script, machine):
    [(errors, last, cards)] = script(
        """
        import ctypes, queue, signal, subprocess, threading

        def deaf_and_holding_the_gil():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex)
            libc.pthread_mutex_lock(mutex)

        def deadlock():
            a, b, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
            def left():
                a.acquire(); both.wait()
                b.acquire()
            def right():
                b.acquire(); both.wait()
                a.acquire()
            threads = [threading.Thread(target=left), threading.Thread(target=right)]
            for thread in threads: thread.start()
            threads[0].join()

        def starved():
            queue.Queue().get()

        def asleep_beside_a_helper():
            threading.Thread(target=queue.Queue().get, daemon=True).start()
            time.sleep(600)

        hangs = [deaf_and_holding_the_gil, deadlock, starved, asleep_beside_a_helper]
        results = isolate.map(
            lambda f: f(), [*hangs, *[lambda: "fine"] * 4], per_device=4, trial_timeout=2, on_error="keep"
        )
        assert all(type(error) is isolate.TrialTimeout for error in results[:4])
        tell([[str(error) for error in results[:4]], results[4:], len({t.gpus for t in results.trials})])
        """,
        on=machine([16384]),
    ).finish()
    gil, deadlock, starved, asleep = errors
    assert last == ["fine"] * 4 and cards == 1
    assert all("ran past trial_timeout=2 s" in text and "on GPU 0 (GPU-" in text for text in errors)
    assert "in deaf_and_holding_the_gil" in gil
    assert all(f"in {name}\n" in deadlock for name in ("left", "right", "deadlock"))
    assert "(a guess): a thread is blocked on a lock" in deadlock
    assert "(a guess): a thread is blocked on a queue" in starved
    assert "time.sleep(600)" in asleep and "a guess" not in asleep


@pytest.mark.frameworks
def test_a_rendezvous_that_waits_for_a_rank_is_recognised(script):
    [text] = script("""
        def initializer():
            import torch.distributed

        def trial(_):
            import torch.distributed as dist
            dist.init_process_group("gloo", init_method="tcp://127.0.0.1:0", rank=0, world_size=2)

        options = dict(initializer=initializer, trial_timeout=3, on_error="keep")
        tell(str(isolate.map(trial, [0], **options)[0]))
    """).finish()
    assert "(a guess): a rendezvous is waiting for a rank" in text


def test_output_and_reports_hold_off_the_stall_timeout(script):
    [outcomes] = script("""
        def trial(sign):
            for _ in range(60):
                if sign == "print": print("alive")
                if sign == "bar": os.write(2, b"\\r50%")
                if sign == "report": isolate.report()
                time.sleep(0.05)
            wait_for(lambda: sign != "none")
            return "fine"

        results = isolate.map(trial, ["print", "bar", "report", "none"], n_jobs=4, stall_timeout=2, on_error="keep")
        tell([t.value or t.error.summary for t in results.trials])
    """).finish()
    assert outcomes == ["fine", "fine", "fine", "showed no progress for stall_timeout=2 s"]


@pytest.mark.parametrize("reuse", [False, True])
def test_a_trial_that_our_signals_cut_short_is_no_success(script, reuse):
    [errors] = script(f"""
        import signal

        def trial(woken_by):
            if woken_by == "the request for stacks":
                return signal.pause()
            asked = []
            signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
            wait_for(lambda: asked)
            return "half trained"

        options = dict(n_jobs=2, trial_timeout=1, reuse={reuse}, on_error="keep")
        tell(list(map(str, isolate.map(trial, ["the request for stacks", "SIGTERM"], **options))))
    """).finish()
    assert all("ran past trial_timeout" in text and "in trial" in text for text in errors), errors


def test_the_queue_and_the_initializer_do_not_count_towards_the_timeout(script):
    [values] = script("""
        options = dict(n_jobs=1, reuse=True, trial_timeout=1.5, initializer=time.sleep, initargs=(2,))
        tell(isolate.map(lambda x: time.sleep(0.2) or x, range(10), **options))
    """).finish()
    assert values == list(range(10))


def test_a_timeout_ends_a_hung_initializer(script):
    [text] = script(f"""
        {override("_engine.deadlines", _FIRST_START=1.5)}
        def never_ready(): time.sleep(600)
        tell(str(isolate.map(abs, [1], initializer=never_ready, trial_timeout=1, on_error="keep")[0]))
    """).finish()
    assert "was still loading or in its initializer" in text and "in never_ready" in text


SHORT_MINUTE = f"""
        {override("_engine.deadlines", IDLE_AFTER=1.0)}
        {override("_workers.local", _CPU_INTERVAL=0.5)}
"""


def test_an_idle_trial_is_reported_once_and_left_running(script, tmp_path):
    run = script(f"""{SHORT_MINUTE}
        import subprocess, warnings
        warnings.simplefilter("always")
        os.mkfifo("gate")

        def trial(how):
            if how == "idle":
                return open("gate").read()
            if how == "idle in another program":
                os.execvp("sleep", ["sleep", "600"])
            subprocess.run([sys.executable, "-c", "while True: pass"])  # only its child is busy

        for t in isolate.imap(trial, ["idle", "idle in another program", "busy"], n_jobs=3):
            tell([t.index, t.value])
            break
    """)
    wait_for(lambda: run.stderr.count("has been idle") == 2)
    (tmp_path / "gate").write_text("released")
    assert run.finish() == [[0, "released"]]
    assert run.stderr.count("Trial 0 ('idle') on the CPU has been idle") == 1
    assert "Trial 2 (" not in run.stderr
    assert "stall_timeout=" in run.stderr and 'return open("gate").read()' in run.stderr


def test_a_busy_trial_that_outlasts_the_others_is_reported(script, tmp_path):
    run = script(f"""{SHORT_MINUTE}
        def spin(forever):
            while forever and not os.path.exists("gate"): pass
            return "fine"
        tell(isolate.map(spin, [False, True], n_jobs=2))
    """)
    wait_for(lambda: "in spin" in run.stderr)
    (tmp_path / "gate").touch()
    assert run.finish() == [["fine", "fine"]]
    assert "has shown no progress for" in run.stderr and "finished trials took at most" in run.stderr


@pytest.mark.parametrize("limit", ["trial_timeout", "stall_timeout", "exit_timeout"])
def test_time_that_the_caller_was_suspended_runs_down_no_limit(script, tmp_path, limit):
    run = script(f"""
        import atexit

        def outlast_the_limit():
            Path("began").touch()
            wait_for(Path("suspended").exists)
            time.sleep(4)
            Path("outlasted").touch()
            wait_for(Path("resumed").exists)
            time.sleep(0.5)  # so that the deadline is looked at first
            Path("saved").touch()

        def trial(_):
            if "{limit}" != "exit_timeout":
                return outlast_the_limit() or "fine"
            atexit.register(outlast_the_limit)
            atexit.register(time.sleep, 0.3)  # while its value arrives
            return "fine"

        results = isolate.map(trial, [0], {limit}=3)
        tell([results, results.trials[0].history[0].seconds > 4 or "{limit}" == "exit_timeout"])
    """)
    wait_for((tmp_path / "began").exists)
    run.process.send_signal(signal.SIGSTOP)
    (tmp_path / "suspended").touch()
    wait_for((tmp_path / "outlasted").exists)
    run.process.send_signal(signal.SIGCONT)
    (tmp_path / "resumed").touch()
    assert run.finish() == [[["fine"], True]]
    assert (tmp_path / "saved").exists() and not run.stderr


def test_an_override_of_a_name_that_is_gone_fails():
    with pytest.raises(AttributeError):
        exec(override("_workers.local", _NO_SUCH_LIMIT=1))


def test_a_warning_without_a_stack_says_so():
    assert hang_warning(Hung(0, "GPU 1", "is idle", ("",)), {}).endswith("Its stack could not be read.")


@pytest.mark.parametrize("name", ["données 試🙂.py", r"a\xe9.py"])
def test_a_stack_spells_files_and_functions_as_they_are(script, name):
    code = """
        def arrêt(_):
            os.abort()  # here
        tell(str(isolate.map(arrêt, [0], on_error="keep")[0]))
    """
    [text] = script(code, name=name).finish()
    assert name in text and "in arrêt" in text and "# here" in text
