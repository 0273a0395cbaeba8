"""Trials that take memory outside any cap, and their neighbours, on the simulated driver."""

import pytest

from client import ENV

HELPERS = """
    import subprocess, client
    def outcomes(results):
        return [[attempt.outcome for attempt in trial.history] for trial in results.trials]
    def in_a_child(gib):
        code = f"import client, sys; client.hold({gib} << 30); print(flush=True); sys.stdin.read()"
        child = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        child.stdout.readline()
        return child
"""
REFUSED = "TrialOutOfMemory"


def test_a_booking_grows_where_there_is_room_and_other_sweeps_see_it(script, machine):
    code = """
    from isolate._gpu.overview import overview
    def train(_):
        child = in_a_child(9)
        wait_for(lambda: overview().gpus[0]["sweeps"][0]["memory"] == 9 * GIB + 500 * MIB)
        child.communicate()
    tell(outcomes(isolate.map(train, [0], per_device=4)))
    """
    running = script(HELPERS + code, on=machine([16384]), env=ENV)
    assert running.finish() == [[["ok"]]] and "booking" not in running.stderr


@pytest.mark.parametrize(
    ("options", "greedy"),
    [
        ("per_device=2", [REFUSED, "ok"]),
        ("per_device=2, devices='free', backend=None", [REFUSED, "ok"]),
        ("memory='7GB'", [REFUSED]),
    ],
)
def test_without_room_the_trial_is_ended_and_its_neighbour_goes_on(script, machine, options, greedy):
    code = f"""
    def train(is_greedy):
        if is_greedy:
            meet(2)
            client.hold(11 * GIB)
            Path("draft").write_text(str(os.getpid()))
            os.replace("draft", "greedy")
            wait_for(lambda: isolate.current().attempt > 1)
        else:
            meet(2)
            wait_for(Path("greedy").exists)
            wait_for(lambda: not Path("/proc", Path("greedy").read_text()).exists())
            client.hold(6 * GIB)
    results = isolate.map(train, [True, False], on_error="keep", {options})
    tell(outcomes(results))
    tell(str(results.trials[0].error))
    """
    box = machine([16384])
    told, error = script(HELPERS + code, on=box, env=ENV).finish()
    assert told == [greedy, ["ok"]] and not box.events("oom")
    assert ("held 11.5 GiB of GPU memory, more than its booking of 7.6 GiB" in error) == (len(greedy) == 1)


@pytest.mark.parametrize("text", ["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_NOT_INITIALIZED"])
def test_a_neighbour_that_was_refused_in_a_moment_runs_again_without_a_retry(script, machine, text):
    code = f"""
    def train(_):
        if isolate.current().attempt == 1:
            meet(2)
        if isolate.current().index == 0:
            child = in_a_child(11)
            Path("taken").touch()
            wait_for(Path("refused").exists)
            child.communicate()
            Path("freed").touch()
            return
        wait_for(Path("taken").exists)
        try:
            client.hold(6 * GIB)
        except RuntimeError:
            Path("refused").touch()
            wait_for(Path("freed").exists)
            raise RuntimeError({text!r}) from None
    import isolate._workers.local
    isolate._workers.local._GPU_INTERVAL = 600  # so that no survey sees it
    tell(outcomes(isolate.map(train, range(2), memory="7GB"))[1])
    """
    [neighbour] = script(HELPERS + code, on=machine([16384]), env=ENV).finish()
    assert neighbour[1:] == ["ok"]


def test_a_neighbour_whose_child_was_refused_runs_again_whatever_its_error(script, machine):
    code = """
    def train(is_greedy):
        if isolate.current().attempt > 1:
            return
        meet(2)
        if is_greedy:
            signal.signal(signal.SIGTERM, lambda *_: Path("seen").touch())
            client.hold(11 * GIB)
            time.sleep(600)
        wait_for(Path("seen").exists)
        raise subprocess.CalledProcessError(1, "train")
    import signal, subprocess
    tell(outcomes(isolate.map(train, [True, False], memory="7GB", on_error="keep"))[1])
    """
    assert script(HELPERS + code, on=machine([16384]), env=ENV).finish() == [["TrialFailed", "ok"]]
