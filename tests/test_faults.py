"""Whatever happens to one trial, the others finish and the error says what happened."""

import signal
import textwrap

import pytest

FAULTS = """
import atexit, ctypes, gc, resource, signal, threading
import psutil

def hold_the_gil():
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)

def strike(fault):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print("last words before", fault)
    if fault == "raise": raise ValueError("boom")
    if fault == "sys.exit": sys.exit(3)
    if fault == "os._exit": os._exit(0)
    if fault == "segfault": ctypes.string_at(0)
    if fault == "SIGKILL": os.kill(os.getpid(), signal.SIGKILL)
    if fault == "SIGSTOP": os.kill(os.getpid(), signal.SIGSTOP)
    if fault == "hang": hold_the_gil()

FAULTS = ["raise", "sys.exit", "os._exit", "segfault", "SIGKILL", "SIGSTOP", "hang"]

def holdings():
    "Processes, threads and descriptors. The warm template and its keeper are among them."
    gc.collect()
    me = psutil.Process()
    return len(me.children(recursive=True)), threading.active_count(), me.num_fds()
"""

RAISED = {"raise": "ValueError: boom", "sys.exit": "SystemExit: 3"}
STAGES = {"loading": "could not load its arguments", "running": "raised", "returning": "cannot be sent back"}
DIED = {
    "os._exit": ("exited with code 0", None, 0),
    "segfault": ("died of SIGSEGV", signal.SIGSEGV, None),
    "SIGKILL": ("died of SIGKILL", signal.SIGKILL, None),
}


def with_faults(code):
    return FAULTS + textwrap.dedent(code)


@pytest.mark.parametrize("reuse", [False, True])
def test_fault_table(script, reuse):
    run = script(
        with_faults(f"""
        class StrikesWhenLoaded:
            def __init__(self, fault): self.fault = fault
            def __reduce__(self): return strike, (self.fault,)

        class StrikesWhenSent(StrikesWhenLoaded):
            def __reduce__(self): strike(self.fault)

        def trial(stage, fault, cargo=None):
            if stage == "running": strike(fault)
            return StrikesWhenSent(fault) if stage == "returning" else fault

        points = []
        for stage in ("loading", "running", "returning"):
            for fault in FAULTS:
                cargo = StrikesWhenLoaded(fault) if stage == "loading" else None
                points += [dict(stage=stage, fault=fault, cargo=cargo), dict(stage="none", fault=fault)]
        options = dict(n_jobs=8, on_error="keep", reuse={reuse})
        isolate.map(trial, points[1:2], **options)
        before = holdings()
        results = isolate.map(trial, points, trial_timeout=3, **options)
        tell([before, holdings()])
        tell(results[1::2] == FAULTS * 3)
        for t in results.trials[::2]:
            e = t.error
            facts = [getattr(e, "signal", None), getattr(e, "exit_code", None)]
            tell([t.index, t.params["stage"], t.params["fault"], type(e).__name__, str(e), facts])
        """)
    )
    (before, after), others_arrived, *rows = run.finish()
    assert after == before
    assert others_arrived
    assert len(rows) == 21
    for index, stage, fault, kind, text, facts in rows:
        first = text.splitlines()[0]
        assert first.startswith(f"Trial {index} (stage='{stage}', fault='{fault}'"), text
        assert "on the CPU" in text
        assert f"Last output:\n    last words before {fault}" in text
        if fault in RAISED:
            assert kind == "TrialFailed", text
            assert STAGES[stage] in first and RAISED[fault] in first
        elif fault in DIED:
            assert kind == "TrialCrashed", text
            assert DIED[fault][0] in first and tuple(facts) == DIED[fault][1:]
        else:
            assert kind == "TrialTimeout", text
        evidence = {
            "raise": "in strike",
            "segfault": "in strike",
            "SIGKILL": "(a guess): the host ran out of RAM",
            "SIGSTOP": "stopped (SIGSTOP)",
            "hang": "in hold_the_gil\n        libc.pthread_mutex_lock(mutex)",
        }
        assert evidence.get(fault, "") in text


@pytest.mark.parametrize("reuse", [False, True])
def test_a_fault_while_exiting_keeps_the_result(script, reuse):
    run = script(
        with_faults(f"""
        def trial(fault):
            if fault:
                meet(len(FAULTS))  # each in its own process
                wait_for(Path("8").exists)  # or the last trial could reuse it, and label its output
                atexit.register(strike, fault)
            else:
                Path(str(isolate.current().index)).touch()
            return fault

        isolate.map(trial, [None], n_jobs=8, reuse={reuse})
        before = holdings()
        tell(isolate.map(trial, [*FAULTS, None, None], n_jobs=8, exit_timeout=2, reuse={reuse}))
        tell([before, holdings()])
        """)
    )
    values, (before, after) = run.finish()
    assert values == ["raise", "sys.exit", "os._exit", "segfault", "SIGKILL", "SIGSTOP", "hang", None, None]
    assert after == before
    assert "still running 2 s after the trial had ended" in run.stderr
    assert "died of SIGSEGV after the trial had ended" in run.stderr
    assert "[0] last words before raise" in run.stdout


def test_the_error_names_the_gpu_the_attempts_and_the_log(script, machine):
    cards = machine([16384, 16384])
    run = script(
        with_faults("""
        try:
            isolate.map(lambda lr: strike("segfault"), {"lr": [0.1]}, devices=[1], retries=1, log_dir="logs")
        except isolate.SweepError as error:
            tell([str(error), isolate.devices()[1].uuid, error.results.trials[0].attempts])
        """),
        on=cards,
    )
    [(text, uuid, attempts)] = run.finish()
    assert attempts == 2
    assert "Trial 0 (lr=0.1) died of SIGSEGV\nThe last of 2 attempts ran for " in text
    assert f" on GPU 1 ({uuid}).\n" in text
    assert text.endswith("/logs/trial-0.log")
    assert "/isolate/_child/" not in text


def test_a_launcher_that_kills_its_trial_is_not_taken_for_lack_of_ram(script):
    [text] = script(
        with_faults("""
        import subprocess

        def trial(_):
            if subprocess.run([sys.executable, __file__]).returncode:
                strike("SIGKILL")

        tell(str(isolate.map(trial, [0], on_error="keep")[0]))
        """)
    ).finish()
    assert "Pass ranks=N" in text and "out of RAM" not in text


def test_retries_and_metrics(script):
    [(values, attempts, metrics)] = script(
        with_faults("""
        def trial(fault, good_from):
            isolate.report(attempt=isolate.current().attempt, fault=fault)
            isolate.report(fault="latest")
            if isolate.current().attempt < good_from:
                strike(fault)
            return "fine"

        isolate.report(outside="is ignored")
        grid = {"fault": ["raise", "SIGKILL"], "good_from": [1, 3, 4]}
        results = isolate.map(trial, grid, retries=2, on_error="keep")
        tell([
            [t.value or type(t.error).__name__ for t in results.trials],
            [t.attempts for t in results.trials],
            [t.metrics for t in results.trials],
        ])
        """)
    ).finish()
    assert values == ["fine", "fine", "TrialFailed", "fine", "fine", "TrialCrashed"]
    assert attempts == [1, 3, 3] * 2
    assert metrics == [{"attempt": attempt, "fault": "latest"} for attempt in attempts]


@pytest.mark.parametrize("direction", ["argument", "result"])
def test_a_worker_killed_or_stopped_halfway_through_a_huge_message(script, direction):
    [outcomes] = script(
        with_faults(f"""
        import numpy, socket

        def interrupt_halfway(fault):
            "Strike from inside the socket's send, once half of the message has passed."
            passed, send = 0, socket.socket.send
            def sending(self, data, *rest):
                nonlocal passed
                passed += (sent := send(self, data[:MIB], *rest))
                if passed > 250 * MIB:
                    halfway(fault)
                return sent
            socket.socket.send = sending

        class Loaded:
            "Large arguments travel in a memory file, so there the fault comes between two halves."
            def __init__(self, fault): self.fault = fault
            def __reduce__(self): return halfway, (self.fault,)

        def halfway(fault):
            Path("struck." + fault).touch()
            strike(fault)

        def trial(fault, cargo=None):
            if fault is None:
                wait_for(lambda: len(list(Path().glob("struck.*"))) == 2)
                return "fine"
            interrupt_halfway(fault)
            return bytes(500 * MIB)

        halves = [numpy.zeros(250 * MIB, "u1") for _ in "ab"] if {direction == "argument"} else None
        points = [
            dict(fault=fault, cargo=halves and [halves[0], Loaded(fault), halves[1]])
            for fault in ("SIGKILL", "SIGSTOP")
        ]
        outcomes = []
        for t in (trials := isolate.imap(trial, [*points, *[dict(fault=None)] * 4], n_jobs=3)):
            outcomes.append(t.value or t.error.summary)
            if len(outcomes) == 5:  # all but the stopped one
                trials.close()
        tell(sorted(outcomes))
        """)
    ).finish()
    assert outcomes == ["died of SIGKILL", "fine", "fine", "fine", "fine"]


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ("import no_such_package", "No module named 'no_such_package'"),
        ("strike('raise')", "could not start: ValueError: boom"),
        ("strike('segfault')", "died of SIGSEGV"),
    ],
)
def test_workers_that_cannot_start_give_one_error(script, tmp_path, start, cause):
    run = script(
        with_faults(f"""
        def initializer():
            Path(f"started.{{os.getpid()}}").touch()
            {start}

        try:
            isolate.map(abs, range(200), initializer=initializer, retries=5, n_jobs=2)
        except isolate.SweepError as error:
            tell([str(error), len(error.results)])
        """)
    )
    [(text, length)] = run.finish()
    assert text.startswith("The sweep was given up, because its workers fail to start.")
    assert cause in text and text.count("Trial ") == 1
    assert length == 200
    assert 3 <= len(list(tmp_path.glob("started.*"))) <= 4


def test_a_reused_process_is_dropped_after_a_device_side_assert(script, machine):
    [pids] = script(
        """
        def trial(index):
            Path(f"pid.{index}").write_text(str(os.getpid()))
            if index == 2:
                raise RuntimeError("CUDA error: device-side assert triggered")

        results = isolate.map(trial, range(5), reuse=True, on_error="keep")
        assert [t.ok for t in results.trials] == [True, True, False, True, True]
        tell([Path(f"pid.{index}").read_text() for index in range(5)])
        """,
        on=machine([16384]),
    ).finish()
    assert pids[0] == pids[1] == pids[2] != pids[3] == pids[4]
