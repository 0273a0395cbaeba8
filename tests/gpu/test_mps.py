"""`mps=True`, and a site's MPS, against a SIMULATED driver and a stand-in for the control program."""

import os
import signal

import pytest

from client import ENV
from gpusim import Card
from isolate._system import processes
from support import wait_for

# Trial 0 works until it is ended. The others work beside it, and once more when it is gone.
NEIGHBOURS = """
        import client, psutil
        def train(i):
            client.hold()
            if i == 0:
                Path("victim").write_text(str(os.getpid()))
                client.work(60, share=0.2)
            wait_for(lambda: Path("victim").exists() and Path("victim").read_text())
            while psutil.pid_exists(int(Path("victim").read_text())):
                client.work(0.05, share=0.2)
            client.work(0.05, share=0.2)
        def sweep(**options):
            limit = lambda i: 30 if i else 1
            results = isolate.map(train, range(3), per_device=3, trial_timeout=limit, on_error="keep", **options)
            tell([[type(trial.error).__name__, trial.attempts] for trial in results.trials])
"""
UNHARMED = [["TrialTimeout", 1], ["NoneType", 1], ["NoneType", 1]]


@pytest.fixture
def card(machine):
    return machine([16384], mps_control=True)


def said(on, what):
    return [event.detail.split()[1:] for event in on.events("mps") if event.detail.startswith(what)]


def has_no_daemon(on):
    return said(on, "start") and not any(processes.is_alive(int(pid)) for pid, _ in said(on, "start"))


def test_without_the_control_program_it_is_an_error_and_on_the_cpu_a_notice(script, machine):
    code = """
        tell(isolate.map(abs, [-1], mps=True, devices="cpu")[0])
        os.environ["PATH"] = os.getcwd()
        try:
            isolate.map(abs, [-1], mps=True)
        except isolate.DeviceError as error:
            tell("nvidia-cuda-mps-control" in str(error))
    """
    running = script(code, on=machine([16384]))
    assert running.finish() == [1, True]
    assert "no effect from mps=" in running.stderr


def test_simulated_work_that_needs_a_fifth_of_the_card_overlaps(script, machine):
    code = """
        import client
        def train(i, group):
            client.hold()
            Path(f"{group}{i}").touch()
            wait_for(lambda: len(list(Path().glob(f"{group}?"))) == 5)
            began = time.monotonic()
            client.work(0.4, share=0.2)
            return time.monotonic() - began
        for mps in (False, True):
            tell(max(isolate.map(train, range(5), fixed={"group": mps}, per_device=5, mps=mps)))
    """
    on = machine([16384], mps_control=True)
    plain, overlapping = script(code, on=on, env=ENV).finish()
    assert plain / overlapping >= 2.5
    assert has_no_daemon(on)


@pytest.mark.usefixtures("both_ways")
def test_a_timeout_costs_no_neighbour_anything(script, machine):
    on = machine([Card(16384, compute_mode="exclusive")], mps_control=True)
    running = script(NEIGHBOURS + "        sweep(mps=True)", on=on, env=ENV)
    assert running.finish() == [UNHARMED]
    assert len(said(on, "terminate")) == 1 and not on.events("fault")
    assert "corrupt" not in running.stderr


@pytest.mark.slow
@pytest.mark.parametrize("refuses", [False, True])
def test_a_sites_daemon_is_asked_too(script, card, tmp_path, refuses):
    code = """
        import subprocess
        subprocess.run(["nvidia-cuda-mps-control", "-d"], check=True)
        try:
            sweep()
        finally:
            subprocess.run(["nvidia-cuda-mps-control"], input=b"quit")
    """
    (tmp_path / "site").mkdir()
    if refuses:
        (card.directory / "mps-refuses").touch()
    running = script(
        NEIGHBOURS + code, on=card, env=ENV | {"CUDA_MPS_PIPE_DIRECTORY": str(tmp_path / "site")}
    )
    assert running.finish() == [
        [["TrialTimeout", 1], ["NoneType", 2], ["NoneType", 2]] if refuses else UNHARMED
    ]
    assert ("can hang or corrupt" in running.stderr) == refuses
    wait_for(lambda: has_no_daemon(card))


@pytest.mark.usefixtures("both_ways")
@pytest.mark.parametrize("options", ["", "minimize='loss', prune=Always(), exit_timeout=0.3"])
def test_a_trial_that_leaves_while_it_has_gpu_work_harms_no_neighbour(script, card, options):
    code = f"""
        import client, optuna, psutil, threading
        class Always(optuna.pruners.BasePruner):
            def prune(self, study, trial):
                return True
        def train(i, is_pruned={bool(options)}):
            client.hold()
            if i == 0:
                threading.Thread(target=client.work, args=(60,), kwargs=dict(share=0.2), daemon=True).start()
                Path("leaver").write_text(str(os.getpid()))
                wait_for(Path("beside").exists)
                try:
                    return isolate.report(loss=1)
                finally:
                    time.sleep(60 * is_pruned)
            wait_for(lambda: Path("leaver").exists() and Path("leaver").read_text())
            while psutil.pid_exists(int(Path("leaver").read_text())):
                client.work(0.2, share=0.2)
                Path("beside").touch()
            client.work(0.05, share=0.2)
            return dict(loss=0)
        tell([trial.attempts for trial in isolate.map(train, range(2), per_device=2, mps=True, {options}).trials])
    """
    running = script(code, on=card, env=ENV)
    assert running.finish() == [[1, 1]]
    assert not card.events("fault") and "Traceback" not in running.stderr


def test_a_trial_that_starts_again_for_an_import_harms_no_neighbour(script, card):
    code = """
        import client, psutil, threading
        def train(i):
            client.hold()
            if i == "beside":
                wait_for(lambda: Path("leaver").exists() and Path("leaver").read_text())
                while psutil.pid_exists(int(Path("leaver").read_text())):
                    client.work(0.2, share=0.2)
                    Path("beside").touch()
                return client.work(0.05, share=0.2)
            if i == "leaver" and not Path("leaver").exists():
                threading.Thread(target=client.work, args=(60,), kwargs=dict(share=0.2), daemon=True).start()
                Path("leaver").write_text(str(os.getpid()))
                wait_for(Path("beside").exists)
                os.environ["LATE"] = "1"
            import pluggy
            return str(os.getpid())
        isolate.map(train, ["teaches the import"], mps=True)
        leaver, _ = isolate.map(train, ["leaver", "beside"], per_device=2, mps=True)
        tell(leaver != Path("leaver").read_text())
    """
    assert script(code, on=card, env=ENV).finish() == [True]
    assert not card.events("fault")


def test_only_the_culprit_pays_for_a_fault(script, card):
    code = """
        import client
        def train(i):
            client.hold()
            if isolate.current().attempt == 1:
                meet(3)
                client.work(30 * bool(i), share=0.2)
            return i or client.fault()
        results = isolate.map(train, range(3), memory="1GB", mps=True, on_error="keep")
        tell([[type(trial.error).__name__, trial.attempts] for trial in results.trials])
    """
    assert script(code, on=card, env=ENV).finish() == [[["TrialFailed", 2], ["NoneType", 2], ["NoneType", 2]]]


@pytest.mark.slow
def test_a_process_outside_mps_is_an_error_and_a_dead_daemon_is_replaced(script, card):
    code = """
        import client, subprocess, psutil
        def train(how):
            if how == "child":
                env = {k: v for k, v in os.environ.items() if "MPS" not in k}
                subprocess.run([sys.executable, "-c", "import client; client.work(30)"], env=env)
            elif isolate.current().attempt == 1:
                pid = int(Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"], "nvidia-cuda-mps-control.pid").read_text())
                os.kill(pid, 9)
                wait_for(lambda: not isolate._system.processes.is_alive(pid))
            client.work(0.01)
        child, dead = isolate.map(train, ["child", "dead"], mps=True, on_error="keep").trials
        tell(["outside MPS" in str(child.error), dead.error is None, dead.attempts])
    """
    assert script(code, on=card, env=ENV).finish() == [[True, True, 2]]
    assert len(said(card, "start")) == 2 and has_no_daemon(card)


@pytest.mark.usefixtures("both_ways")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_clients_and_the_daemon_end_with_the_caller(script, card, tmp_path, number):
    code = """
        import client
        Path("caller").write_text(str(os.getpid()))
        def train(i):
            Path(f"folder{i}").write_text(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
            client.work(60, share=0.2)
        isolate.map(train, range(2), per_device=2, mps=True)
    """
    script(code, on=card, env=ENV)
    wait_for(lambda: len(card.ledger()) == 2)
    os.kill(int((tmp_path / "caller").read_text()), number)
    wait_for(lambda: has_no_daemon(card) and not any(context.alive for context in card.ledger()))
    wait_for(lambda: not os.path.exists((tmp_path / "folder0").read_text()))
    assert {int(pid) for (pid,) in said(card, "terminate")} == {context.pid for context in card.ledger()}


@pytest.mark.slow
def test_it_shuns_a_stranger_and_keeps_other_sweeps_off(script, machine):
    code = """
        import client, subprocess
        from isolate._gpu.gpus import Gpus
        code = "import client, sys; client.hold(); print(flush=True); sys.stdin.read()"
        stranger = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stranger.stdout.readline()
        where = lambda: isolate.current().gpus[0]
        with isolate.Pool(mps=True, memory="1GB") as pool:
            tell(list({future.result() for future in [pool.submit(where) for _ in range(3)]}))
            tell([gpu.promised == gpu.total - gpu.foreign for gpu in Gpus("auto", print).read()])
            # An idle pool gives way, and then takes the GPU back.
            tell([isolate.map(lambda _: where(), [0], devices=[1])[0], pool.submit(where).result()])
        stranger.communicate()
    """
    on = machine([16384, 16384], mps_control=True)
    assert script(code, on=on, env=ENV).finish() == [[on.uuids[1]], [False, True], [on.uuids[1]] * 2]
    assert {gpus for _, gpus in said(on, "start")} == {on.uuids[1]}


@pytest.mark.slow
def test_auto_packs_a_busy_card_and_commands_are_clients_too(script, card):
    code = """
        import client
        def train(i):
            client.hold(GIB)
            client.work(0.1, share=0.2)
            isolate.report(step=1)
            Path(f"at{i}").touch()
            while len(list(Path().glob("at?"))) < 4:
                client.work(0.1, share=0.2)
        tell(len(isolate.map(train, range(4), per_device="auto", n_jobs=4, mps=True, trial_timeout=30)))
        command = isolate.command([sys.executable, "-c", "import client; client.work(60, share=0.{n})"])
        results = isolate.map(command, {"n": [1, 2]}, per_device=2, mps=True, trial_timeout=1.5, on_error="keep")
        tell([type(trial.error).__name__ for trial in results.trials])
    """
    assert script(code, on=card, env=ENV).finish() == [4, ["TrialTimeout"] * 2]
    assert len(said(card, "terminate")) == 2 and not card.events("fault")


@pytest.mark.slow
def test_ranks_reused_workers_and_pruned_commands(script, machine):
    code = """
        import client
        tell(isolate.launch(lambda: client.work(0.01), ranks=2, mps=True, backend=None))
        tell(list(isolate.map(lambda i: client.work(0.01), range(3), reuse=True, mps=True, env={"PATH": "/none"})))
        import optuna
        text = "import client; client.hold(); print('loss {n}', flush=True); client.work(60)"
        command = isolate.command([sys.executable, "-c", text], metrics={"loss": r"loss (.+)"})
        pruner = optuna.pruners.ThresholdPruner(upper=1)
        tell(isolate.map(command, {"n": [5]}, mps=True, minimize="loss", prune=pruner).trials[0].pruned)
    """
    on = machine([16384, 16384], mps_control=True)
    assert script(code, on=on, env=ENV).finish() == [[None] * 2, [None] * 3, True]
    assert len(said(on, "terminate")) == 1 and not on.events("fault") and has_no_daemon(on)


def test_the_daemon_is_no_input_of_a_result(script, card):
    code = """
        import client
        isolate.map(lambda i: client.hold(), [0], mps=True, directory="runs")
        tell(any(b"mps-control" in file.read_bytes() for file in Path("runs").glob("isolate.sqlite*")))
    """
    assert script(code, on=card, env=ENV).finish() == [False]


@pytest.mark.slow
def test_a_trial_can_save_from_its_gpu_when_the_job_is_stopped(script, card, tmp_path):
    code = """
        import client, signal
        def train(i):
            told = []
            signal.signal(signal.SIGTERM, lambda *_: told.append(True))
            client.hold()
            os.kill(caller, signal.SIGTERM)
            wait_for(lambda: told)
            client.work(0.01)
            Path("saved").touch()
        caller = os.getpid()
        isolate.map(train, [0], mps=True)
    """
    script(code, on=card, env=ENV).process.wait(30)
    assert (tmp_path / "saved").exists()
    wait_for(lambda: has_no_daemon(card))


@pytest.mark.slow
def test_a_silent_daemon_stops_no_timeout(script, card):
    code = """
        import client
        def train(i):
            client.hold()
            Path(os.environ["GPUSIM_DIR"], "mps-hangs").touch()
            client.work(60)
        tell(type(isolate.map(train, [0], mps=True, trial_timeout=1, on_error="keep").trials[0].error).__name__)
    """
    running = script(code, on=card, env=ENV)
    assert running.finish() == ["TrialTimeout"]
    assert "terminate_client (no answer)" in running.stderr
    wait_for(lambda: has_no_daemon(card))
