"""Whatever happens to one trial, the others finish and the error says what happened."""

import signal
import textwrap

import pytest

pytestmark = [pytest.mark.usefixtures("both_ways"), pytest.mark.slow("portable")]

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
    assert "/logs/trial-0.log\n" in text
    assert "/isolate/_child/" not in text


def test_a_launcher_that_kills_its_trial_is_not_taken_for_lack_of_ram(script):
    [text] = script(
        with_faults("""
        import subprocess

        def trial(_):
            if subprocess.run([sys.executable, __file__], capture_output=True).returncode:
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
            "Strike from inside the lowest call that sends, once half of the message has passed."
            owner, name = socket.socket, "send"
            if "ISOLATE_PORTABLE" in os.environ:
                owner, name = sys.modules["multiprocess.connection"].Connection, "_send"
            passed, send = 0, getattr(owner, name)
            def sending(self, data, *rest):
                nonlocal passed
                sent = send(self, data[:MIB], *rest)
                passed += sent or len(data)
                if passed > 250 * MIB:
                    halfway(fault)
                return sent
            setattr(owner, name, sending)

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


@pytest.mark.parametrize("handler", ["isolate.report(alive=True)", "interrupt()"])
def test_a_signal_handler_may_cut_into_a_report(script, handler):
    [outcome] = script(f"""
        import signal

        def trial(_):
            calls, armed = [], []
            def interrupt():
                if armed: raise armed.pop()
            signal.signal(signal.SIGALRM, lambda *_: (calls.append(0), {handler}))
            signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
            while len(calls) < 200:
                try:
                    armed.append(TimeoutError())
                    isolate.report(text="x" * MIB)
                    armed.clear()
                except TimeoutError:
                    pass
            signal.setitimer(signal.ITIMER_REAL, 0)
            isolate.report(text="last")
            return "fine"

        [t] = isolate.map(trial, [0], trial_timeout=100).trials
        tell([t.value, t.metrics])
    """).finish()
    assert outcome == ["fine", {"text": "last"} | ({"alive": True} if "report" in handler else {})]


@pytest.mark.parametrize("reuse", [False, True])
def test_a_bad_message_costs_only_its_trial(script, reuse):
    [outcomes] = script(f"""
        from isolate._workers.wire.messages import Report

        class Undecodable:
            def __reduce__(self): return int, ("x",)

        def trial(kind):
            channel = isolate._context.worker._channel
            connection = channel.pair.outbound if "ISOLATE_PORTABLE" in os.environ else channel.socket
            if kind == "stray": os.write(connection.fileno(), b"meant for a log file")
            if kind == "undecodable": channel.send(Undecodable())
            if kind == "unexpected": channel.send([])
            if kind == "malformed": channel.send(Report(5))
            return kind

        kinds = ["stray", "undecodable", "unexpected", "malformed", "fine"]
        results = isolate.map(trial, kinds, n_jobs=2, reuse={reuse}, on_error="keep")
        tell([t.value or t.error.summary.partition(" (")[0] for t in results.trials])
    """).finish()
    assert outcomes == ["sent a message that could not be read"] * 4 + ["fine"]


@pytest.mark.parametrize("limit", ["descriptors", "descriptors and ranks", "processes"])
def test_a_limit_of_the_system_means_fewer_trials_at_once(script, limit):
    run = script(f"""
        import errno, resource
        from isolate._workers.worker_handle import WorkerHandle

        if "{limit}" == "processes":  # RLIMIT_NPROC counts other programs too, and does not bind root
            workers, open_worker = [], WorkerHandle.open
            def limited(worker, *arguments):
                if sum(not other.finished for other in workers) >= 3:
                    raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")
                workers.append(worker)
                return open_worker(worker, *arguments)
            WorkerHandle.open = limited
        else:
            resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80))

        def trial(x):
            meet(2)
            print(x)
            return x

        options = dict(progress=False) | (dict(ranks=2) if "ranks" in "{limit}" else {{}})
        results = isolate.map(trial, range(40), n_jobs=24, log_dir="logs", resume="r.db", **options)
        tell([results, sorted({{t.attempts for t in results.trials}})])
    """)
    assert run.finish() == [[list(range(40)), [1]]]
    assert [line[:35] for line in run.stderr.splitlines()] == ["isolate: Fewer trials run at once: "]


def test_a_recorder_that_fails_does_not_end_the_sweep(script):
    run = script("""
        from unittest import mock
        with mock.patch("isolate._store.logs.Logs.record", side_effect=KeyError("bug")):
            tell(isolate.map(abs, [-1, -2], log_dir="logs"))
    """)
    assert run.finish() == [[1, 2]] and run.stderr.count("its record may be incomplete") == 1


def test_only_the_functions_own_exception_counts_as_raised_by_it(script):
    [facts, raised] = script("""
        import pickle

        def run_out(*_): raise RuntimeError("CUDA error: out of memory")

        errors = [isolate.map(run_out, [0], on_error="keep", initializer=i)[0] for i in (None, run_out)]
        errors += pickle.loads(pickle.dumps(errors))
        tell([[type(error).__name__, error.raised_by_function] for error in errors])
        with isolate.Pool(initializer=run_out) as pool:
            tell(type(pool.submit(abs, 1).exception()).__name__)
    """).finish()
    assert facts == [["TrialOutOfMemory", True], ["TrialOutOfMemory", False]] * 2
    assert raised == "TrialOutOfMemory"
