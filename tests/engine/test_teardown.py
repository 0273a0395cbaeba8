"""Nothing outlives its trial or its caller, and the sweep outlives its own machinery."""

import ctypes
import os
import signal
import sys
import textwrap

import psutil
import pytest

from overrides import override
from support import is_alive, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")

TREE = """
import signal, subprocess
import psutil

def note(name, value):
    Path(f"{name}.tmp").write_text(json.dumps(value))
    os.rename(f"{name}.tmp", name)

def grow(name):
    "Start a child, a child in its own session, and an orphaned daemon. All ignore SIGTERM."
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pids = [subprocess.Popen(["sleep", "600"], start_new_session=new).pid for new in (False, True)]
    daemon = subprocess.run(
        ["sh", "-c", "sleep 600 >/dev/null & echo $!"], start_new_session=True, stdout=subprocess.PIPE
    )
    note(name, [os.getpid(), *pids, int(daemon.stdout)])

def alive(name):
    pids = json.loads(Path(name).read_text())
    return [p.pid for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"]
"""


def with_tree(code):
    return TREE + textwrap.dedent(code)


def noted(path):
    wait_for(path.exists)
    return [int(word) for word in path.read_text().strip("[]").split(",")]


def assert_gone_within_5_s(run):
    run.process.wait(60)
    wait_for(lambda: not run.descendants(), limit=5)


@pytest.mark.usefixtures("both_ways")
def test_a_trials_whole_tree_is_gone_when_it_is_reported(script):
    [outcomes] = script(
        with_tree("""
        from isolate._workers.wire.orders import EXIT_CHILDLESS

        def trial(ending):
            grow(ending)
            if ending == "raise": raise ValueError
            if ending == "exit": os._exit(EXIT_CHILDLESS)
            if ending == "killed": os.kill(os.getpid(), signal.SIGKILL)
            if ending == "timeout": time.sleep(600)

        endings = ["return", "raise", "exit", "killed", "timeout"]
        trials = isolate.imap(trial, endings, n_jobs=5, trial_timeout=3)
        tell({t.params: [t.error and t.error.summary, alive(t.params)] for t in trials})
        """)
    ).finish()
    assert outcomes == {
        "return": [None, []],
        "raise": ["raised ValueError", []],
        "exit": ["exited with code 113 before it returned a value", []],
        "killed": ["died of SIGKILL", []],
        "timeout": ["ran past trial_timeout=3 s", []],
    }


@pytest.mark.usefixtures("both_ways")
def test_a_trial_is_asked_before_it_is_killed(script, tmp_path):
    script(
        with_tree("""
        def trial(_):
            signal.signal(signal.SIGTERM, lambda *_: (Path("checkpoint").touch(), sys.exit()))
            time.sleep(600)
        assert type(isolate.map(trial, [0], trial_timeout=1, on_error="keep")[0]) is isolate.TrialTimeout
        """)
    ).finish()
    assert (tmp_path / "checkpoint").exists()


@pytest.mark.parametrize(
    ("number", "options"),
    [
        (signal.SIGTERM, "reuse=True, stop_timeout=0.2"),
        (signal.SIGKILL, "reuse=False"),
        (signal.SIGKILL, "preload=False"),
    ],
)
@pytest.mark.usefixtures("both_ways")
def test_nothing_survives_the_caller(script, tmp_path, number, options):
    run = script(
        with_tree(f"""
        def trial(name):
            grow(name)
            if name == "stopped": os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(600)
        isolate.map(trial, ["asleep", "stopped"], n_jobs=2, {options})
        """)
    )
    assert all(map(is_alive, noted(tmp_path / "asleep") + noted(tmp_path / "stopped")))
    run.process.send_signal(number)
    assert_gone_within_5_s(run)


@pytest.mark.frameworks
def test_data_loader_workers_survive_neither_their_trial_nor_the_caller(script, tmp_path):
    run = script(
        with_tree("""
        def trial(ending):
            from torch.utils.data import DataLoader

            loader = DataLoader(range(100), batch_size=10, num_workers=2, persistent_workers=True)
            total = sum(int(batch.sum()) for batch in loader)
            note(ending, [child.pid for child in psutil.Process().children()])
            if ending == "killed": os.kill(os.getpid(), signal.SIGKILL)
            if ending == "orphaned": time.sleep(600)
            return total

        for t in isolate.imap(trial, ["return", "killed", "orphaned"], n_jobs=1):
            tell([t.value or t.error.summary, alive(t.params)])
        """)
    )
    assert len(noted(tmp_path / "killed")) == 2
    assert [is_alive(pid) for pid in noted(tmp_path / "orphaned")] == [True, True]
    assert wait_for(lambda: run.told[1:] and run.told) == [[4950, []], ["died of SIGKILL", []]]
    run.process.kill()
    assert_gone_within_5_s(run)


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.usefixtures("both_ways")
def test_ctrl_c_keeps_what_finished_and_the_next_call_works(script, tmp_path, reuse):
    run = script(
        with_tree(f"""
        def trial(index):
            if index >= 2:
                grow(f"tree{{index}}")
                while True: print("noise" * 20); time.sleep(0.001)
            return index

        try:
            isolate.map(trial, range(6), n_jobs=2, reuse={reuse})
        except KeyboardInterrupt:
            tell("interrupted")
        tell([t.value if t.ok else t.error.summary for t in isolate.last_results().trials])
        tell(alive("tree2") + alive("tree3"))
        tell(isolate.map(trial, range(2)))
        """)
    )
    noted(tmp_path / "tree2"), noted(tmp_path / "tree3")
    run.process.send_signal(signal.SIGINT)
    how, outcomes, left, again = run.finish()
    assert how == "interrupted"  # although the trials never end, and ignore SIGTERM
    assert outcomes == [0, 1, "was stopped", "was stopped", "was never started", "was never started"]
    assert left == []
    assert again == [0, 1]


def test_a_trial_that_is_stopped_while_it_exits_runs_again(script, tmp_path):
    [first, second] = script("""
        import threading

        def save():
            threading.main_thread().join()  # the value has been sent
            Path("saving").touch()
            wait_for(Path("mended").exists)
            Path("saved").touch()

        def trial(kind):
            if kind == "saves":
                return threading.Thread(target=save).start()
            wait_for(Path("saving").exists)
            assert Path("mended").exists()

        for _ in "12":
            try:
                isolate.map(trial, ["saves", "fails"], n_jobs=2, on_error="stop", resume="r.db", exit_timeout=200)
            except isolate.SweepError:
                Path("mended").touch()
            tell([t.error and t.error.summary for t in isolate.last_results().trials])
    """).finish()
    assert first == ["was stopped", "raised AssertionError"] and second == [None, None]
    assert (tmp_path / "saved").exists()


@pytest.mark.parametrize("victim", ["keeper", "spare", "importer"])
def test_the_portable_path_outlives_its_machinery(script, tmp_path, slow_import, victim):
    env, importer = slow_import
    if victim != "importer":
        (tmp_path / "importer").touch()
    run = script(
        with_tree("""
        def trial(index):
            import slow
            if index == 0 and isolate.current().attempt == 1:
                grow("tree")
                wait_for(Path("gate").exists)
            return index

        results = isolate.map(trial, range(3), n_jobs=1)
        tell([results, [t.attempts for t in results.trials]])
        """),
        env=env | {"ISOLATE_PORTABLE": "1"},
    )
    if victim == "importer":
        os.kill(importer(), signal.SIGKILL)
    worker = psutil.Process(noted(tmp_path / "tree")[0])
    keeper = worker.parent()
    if victim == "keeper":
        keeper.kill()
        wait_for(lambda: not is_alive(worker.pid))
    elif victim == "spare":
        [spare] = wait_for(
            lambda: [p for p in keeper.children() if p != worker and "spawn_main" in " ".join(p.cmdline())]
        )
        spare.kill()
    (tmp_path / "gate").touch()
    assert run.finish() == [[[0, 1, 2], [1 + (victim == "keeper"), 1, 1]]]


def strike(template, victims, number):
    keeper = psutil.Process(template).ppid()
    for victim in victims.split():
        os.kill({"template": template, "keeper": keeper}[victim], number)


VICTIMS = [
    ("template", signal.SIGKILL),
    ("template", signal.SIGSTOP),
    ("keeper", signal.SIGKILL),
    ("keeper", signal.SIGHUP),
    ("keeper template", signal.SIGKILL),
]


@pytest.mark.parametrize(("victims", "number"), [*VICTIMS, ("keeper template", signal.SIGTERM)])
def test_the_sweep_goes_on_if_its_machinery_dies_while_trials_run(script, tmp_path, victims, number):
    run = script(
        with_tree("""
        def trial(index):
            if index < 2 and isolate.current().attempt == 1:
                grow(f"tree{index}")
                wait_for(Path("gate").exists)
            if index == 5:  # its template has a keeper again
                assert psutil.Process().parent().parent().ppid() == caller
            return index

        caller = os.getpid()
        results = isolate.map(trial, range(6), n_jobs=2)
        tell([results, [t.attempts for t in results.trials], isolate.map(abs, [-1])])
        note("done", 0)
        wait_for(Path("checked").exists)
        """)
    )
    trees = noted(tmp_path / "tree0") + noted(tmp_path / "tree1")
    strike(psutil.Process(trees[0]).ppid(), victims, number)
    unwatched = (victims, number) in [("keeper template", signal.SIGKILL), ("keeper", signal.SIGHUP)]
    wait_for(lambda: not unwatched or not is_alive(trees[0]))
    (tmp_path / "gate").touch()
    wait_for(lambda: (tmp_path / "done").exists() or run.process.poll() is not None)
    assert not any(map(is_alive, trees))
    (tmp_path / "checked").touch()
    [(values, attempts, again)] = run.finish()
    assert values == list(range(6)) and again == [1]
    assert attempts == [1 + unwatched] * 2 + [1] * 4


@pytest.fixture
def slow_import(tmp_path):
    """Install a package whose first import notes its process and hangs."""
    (site := tmp_path / "site-packages").mkdir()
    (site / "slow.py").write_text(
        textwrap.dedent(f"""
        import os, time
        if not os.path.exists({str(tmp_path / "importer")!r}):
            os.symlink(str(os.getpid()), {str(tmp_path / "pid")!r})
            open({str(tmp_path / "importer")!r}, "w").close()
            time.sleep(600)
        """)
    )

    def importer():
        wait_for((tmp_path / "importer").exists)
        return int(os.readlink(tmp_path / "pid"))

    return {"PYTHONPATH": str(site)}, importer


IMPORTING = """
def trial(index):
    import slow
    return index
results = isolate.map(trial, range(4), n_jobs=2)
tell([results, [t.attempts for t in results.trials]])
"""


@pytest.mark.parametrize(("victims", "number"), [*VICTIMS, ("template", signal.SIGTERM)])
def test_the_sweep_goes_on_if_its_machinery_dies_in_an_import(script, slow_import, victims, number):
    env, importer = slow_import
    run = script(IMPORTING, env=env)
    assert psutil.Process(importer()).parent().ppid() == run.pid
    strike(importer(), victims, number)
    assert run.finish() == [[[0, 1, 2, 3], [1] * 4]]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("victims", ["", "keeper"])
def test_an_import_does_not_outlive_the_caller(script, slow_import, victims, number):
    env, importer = slow_import
    run = script(IMPORTING, env=env)
    strike(importer(), victims, signal.SIGKILL)
    if victims:  # with nobody to watch it, it is replaced at once
        wait_for(lambda: not is_alive(importer()))
    run.process.send_signal(number)
    assert_gone_within_5_s(run)


@pytest.mark.usefixtures("both_ways")
def test_a_template_that_hangs_in_an_import_is_replaced(script, slow_import):
    run = script(
        override("_workers.pool_policy", SILENCE_LIMIT=3) + IMPORTING,
        env=slow_import[0],
    )
    assert run.finish() == [[[0, 1, 2, 3], [1] * 4]]
    assert "while importing slow, which is now left to each trial" in run.stderr


@pytest.fixture
def make_unkillable():
    """Hold a process at the start of its exit, as a debugger can. SIGKILL then does not remove it."""
    libc, held = ctypes.CDLL(None, use_errno=True), []
    seize, stop_at_exit, resume = 0x4206, 0x40, 7

    def ptrace(request, pid, data=0):
        return libc.ptrace(*map(ctypes.c_long, (request, pid, 0, data)))

    def hold(pid):
        if ptrace(seize, pid, stop_at_exit):
            pytest.skip(f"ptrace is not allowed here: {os.strerror(ctypes.get_errno())}")
        held.append(pid)

    yield hold
    for pid in held:
        os.kill(pid, signal.SIGKILL)
        ptrace(resume, pid)
        os.waitpid(pid, 0)


@pytest.mark.parametrize(("who", "cards"), [("worker", 2), ("child", 2), ("worker", 1)])
def test_a_process_that_cannot_be_killed_costs_only_its_slot(
    script, machine, make_unkillable, tmp_path, who, cards
):
    run = script(
        with_tree(f"""
        {override("_workers.worker_handle", KILL_LIMIT=2)}

        def trial(index):
            if index == 0:
                note("victim", os.getpid() if {who == "worker"} else subprocess.Popen(["sleep", "600"]).pid)
                while not Path("held").exists():
                    isolate.report()
                    time.sleep(0.01)
                time.sleep(600 * {who == "worker"})
            return index

        def points():
            yield 0
            wait_for(Path("held").exists)
            yield from range(1, 4)

        options = dict(stall_timeout=1, exit_timeout=60)
        try:
            for t in isolate.imap(trial, points(), **options):
                tell([t.index, t.error and t.error.summary, t.gpus])
        except isolate.SweepError as error:
            tell(str(error).splitlines()[0])
        """),
        on=machine([16384] * cards),
    )
    [victim] = noted(tmp_path / "victim")
    make_unkillable(victim)
    (tmp_path / "held").touch()
    assert run.process.wait(120) == 0, run.stderr
    assert is_alive(victim)
    assert "cannot be killed" in run.stderr
    if cards == 1:
        assert run.told[-1].startswith("The sweep was given up, because no usable device is left.")
    else:
        first, *others = sorted(run.told)
        assert first[1] == ("showed no progress for stall_timeout=1 s" if who == "worker" else None)
        assert [other[1] for other in others] == [None] * 3
        assert first[2] not in [other[2] for other in others]
