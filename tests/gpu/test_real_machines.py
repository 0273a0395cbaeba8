"""Small, crowded and shared cards, containers and odd drivers, on the simulated driver."""

import os

import pytest

from client import ENV
from gpusim import Card
from isolate._gpu import nvml
from isolate._gpu.bookings import Booking
from isolate._gpu.readings import Reader
from isolate._system import tree
from support import wait_for

STRANGER = """
        import subprocess, client
        def stranger(gib):
            code = f"import client, sys; client.hold({gib} << 30); print(flush=True); sys.stdin.read()"
            process = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            process.stdout.readline()
            return process
"""


@pytest.mark.parametrize("cards", [[24576, 8192], [16384, Card(16384, used_mib=7400)]])
def test_trials_move_from_a_card_with_too_little_room(script, machine, cards):
    code = """
        from client import hold
        results = isolate.map(lambda i: hold(10 * GIB), range(20))
        tell(sum(trial.attempts for trial in results.trials))
    """
    (attempts,) = script(code, on=machine(cards), env=ENV).finish()
    assert 20 < attempts <= 26


@pytest.mark.parametrize(("options", "gib"), [("", 10), ("memory='6GB'", 5)])
def test_a_trial_that_a_stranger_crowded_out_runs_when_it_has_left(script, machine, options, gib):
    code = f"""
        def train():
            Path("began").touch()
            wait_for(Path("taken").exists)
            client.hold({gib} * GIB)
            return isolate.current().attempt
        with isolate.Pool({options}) as pool:
            future = pool.submit(train)
            wait_for(Path("began").exists)
            other = stranger(12)
            Path("taken").touch()
            wait_for(lambda: "another process" in Path("script_0.err").read_text())
            other.communicate()
            tell(future.result())
    """
    assert script(STRANGER + code, on=machine([16384]), env=ENV).finish() == [2]


def test_the_cap_is_not_blamed_for_a_failure_below_it(script, machine):
    code = """
        def train(text):
            raise RuntimeError(text)
        texts = ["CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "CUDA out of memory.", "CUBLAS_STATUS_NOT_INITIALIZED"]
        for trial in isolate.map(train, texts, memory="2GB", n_jobs=1, on_error="keep").trials:
            tell([type(trial.error).__name__, trial.attempts, "was not the cause" in str(trial.error)])
    """
    assert script(code, on=machine([16384])).finish() == [
        ["TrialOutOfMemory", 3, True],
        ["TrialOutOfMemory", 1, False],
        ["TrialFailed", 1, False],
    ]


@pytest.mark.parametrize("card", [Card(16384), Card(16384, mps=True, compute_mode="exclusive")])
def test_trials_above_their_booking_get_one_warning_and_are_no_strangers(script, machine, card):
    code = """
        from client import hold
        def train(i):
            hold(2 * GIB)
            meet(2)
            wait_for(lambda: "more than its booking" in Path("script_0.err").read_text())
        isolate.map(train, range(4), memory="1GB", devices="free")
    """
    running = script(code, on=machine([card]), env=ENV)
    running.finish()
    assert running.stderr.count("more than its booking of 1.6 GiB") == 1


@pytest.mark.parametrize(("used_mib", "is_free"), [(1500, True), (9000, False)])
def test_a_windows_desktop_does_not_make_a_card_taken(script, machine, used_mib, is_free):
    code = """
        from isolate._gpu.gpus import Gpus
        tell(not Gpus("free", print).read()[0].shared)
        other = stranger(1)
        tell(not Gpus("free", print).read()[0].shared)
        other.communicate()
    """
    card = Card(16384, process_info="desktop", used_mib=used_mib)
    assert script(STRANGER + code, on=machine([card]), env=ENV).finish() == [is_free, False]


def test_watching_processes_reads_only_the_new_and_the_orphaned(monkeypatch):
    parents, read = {1: 0, 10: 1, 11: 10, 12: 11, 20: 1}, []
    monkeypatch.setattr(tree.psutil, "pids", lambda: list(parents))
    monkeypatch.setattr(tree, "_parent", lambda pid: read.append(pid) or parents[pid])
    census = tree.Census()
    assert tree.family([10], census.children_now()) == [10, 11, 12]
    del parents[11], read[:]
    parents |= {12: 10, 13: 12}
    assert tree.family([10], census.children_now()) == [10, 12, 13] and sorted(read) == [12, 13]


@pytest.mark.parametrize("process_info", ["foreign_pids", "zero_memory", "no_memory", "none"])
def test_a_caller_that_filled_the_card_is_told_so_in_a_container(script, machine, process_info):
    code = """
        import client
        client.hold(13 * GIB)
        isolate.map(abs, [1], memory="4GB")
    """
    running = script(code, on=machine([Card(16384, process_info=process_info)]), env=ENV)
    wait_for(lambda: "held by this process" in running.stderr)
    if process_info != "none":  # there it may be anyone's, so the sweep waits
        running.finish(code=1)


def test_the_first_allowance_for_a_context_follows_the_card(script, machine):
    code = """
        for number, gpu in enumerate(isolate.devices()):
            cap = isolate.map(lambda _: isolate.current().memory_limit, [0], devices=[number], per_device=2)[0]
            tell([gpu.name, (gpu.memory_total // 2 - cap) // MIB])
    """
    cards = [Card(15360, capability=(7, 5)), Card(16384, garbled_name=True), Card(81559)]
    told = script(code, on=machine(cards), env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}).finish()
    assert told == [["Simulated GPU", 448], ["NVIDIA GPU", 640], ["Simulated GPU", 800]]


def test_an_old_pynvml_is_named(script, machine):
    code = """
        import pynvml
        del pynvml.nvmlMemory_v2
        isolate.map(abs, [1])
    """
    running = script(code, on=machine([8192]))
    running.finish()
    assert "pip uninstall pynvml" in running.stderr


def test_a_chance_match_of_a_pid_is_not_trusted_for_good(monkeypatch):
    gpu, held = nvml.Gpu("GPU-0", "", 0, 0, None), {}
    monkeypatch.setattr(nvml, "processes", lambda gpu: dict(held))
    monkeypatch.setattr(nvml, "memory", lambda gpu: nvml.Memory(16 << 30, sum(held.values())))
    reader, booking = Reader(0, gpu, None), Booking(["GPU-0"], 4 << 30, [os.getppid()], False)
    for pid in (os.getppid(), 5_000_001):
        held.clear()
        held[pid] = 3 << 30
        assert reader.read({0: booking}, []).foreign == 0


def test_auto_packs_an_idle_card_and_not_a_busy_one_and_the_default_says_so(script, machine):
    code = """
        import client
        def train(i, busy):
            client.hold(GIB // 2)
            Path(f"began-{busy}-{i}").touch()
            while not (Path("enough").exists() if busy else len(list(Path().glob("began-False-*"))) > 2):
                client.work(0.2) if busy else (client.work(0.01), time.sleep(0.09))
                if busy and "idle time decides" in Path("script_0.err").read_text():
                    tell(len(list(Path().glob("began-True-*"))))
                    Path("enough").touch()
        for busy in (False, True):
            isolate.map(train, range(4), fixed={"busy": busy}, per_device="auto", n_jobs=8)
        isolate.map(lambda i: (client.hold(GIB), time.sleep(2)), range(2))
    """
    running = script(code, on=machine([16384]), env=ENV)
    running.finish()
    assert "[0] TOLD 1" in running.stdout and "1 trial per 16.0 GiB GPU" in running.stderr
    assert running.stderr.count("per_device='auto' runs several trials on each") == 1
