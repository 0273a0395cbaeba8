"""Admission by memory, out-of-memory retries and per_device="auto", on the simulated driver."""

import json

import pytest

from client import ENV
from gpusim import MIB

GIB = 1024 * MIB
TAKE = {
    "torch": """
        import torch
        def take(nbytes):
            return torch.empty(int(nbytes), dtype=torch.uint8, device=isolate.device())
    """,
    "tensorflow": """
        import numpy, tensorflow as tf
        def take(nbytes):
            with tf.device("GPU:0"):
                return tf.constant(numpy.zeros(int(nbytes) // 4, "float32"))
    """,
}


def with_framework(name, code):
    return TAKE[name].rstrip() + code


def test_impossible_requests_fail_at_once_with_the_figures(script, machine):
    code = """
        for options in (
            {"memory": "40GB"}, {"devices": [2]}, {"memory": "6GB", "per_device": 3}, {"per_device": 50},
            {"gpus_per_trial": 3}, {"memory": 0.01},
        ):
            try:
                isolate.map(lambda _: Path("ran").touch(), [0], **options)
            except isolate.DeviceError as error:
                tell(str(error))
        assert not Path("ran").exists()
    """
    large, absent, three, fifty, wide, tiny = script(code, on=machine([16384, 16384])).finish()
    assert "40.0 GiB plus 640 MiB" in large and "GPU 1: 16.0 GiB free of 16.0 GiB" in large
    assert "GPU 2 is not there" in absent and "1: Simulated GPU, 16.0 GiB" in absent
    assert "At most 2 would fit" in three and "At most 23 would fit" in fifty
    assert "needs 3 GPUs" in wide and "Give a larger share" in tiny


def test_auto_measures_running_trials_that_use_no_framework(script, machine):
    code = """
        from client import hold
        def work(number):
            hold(256 * MIB)
            isolate.report(step=1)
            meet(6)
        results = isolate.map(work, range(6), per_device="auto", n_jobs=8)
        tell(results.trials[0].peak_memory)
    """
    assert script(code, on=machine([16384]), env=ENV).finish() == [756 * MIB]  # NVML counts the context


@pytest.mark.frameworks
def test_admission_and_retries_with_torch(script, machine):
    box = machine([10240] * 3)
    code = """
        def six(number):
            held = take(4 * GIB)
            meet(6)
            return isolate.current().gpus[0]
        results = isolate.map(six, range(7), memory="4GB")
        tell([results[:6], [trial.peak_memory for trial in results.trials]])
        *first, seventh = [trial.history[0] for trial in results.trials]
        tell(seventh.began >= min(span.began + span.seconds for span in first) - 0.01)

        def share(fraction):
            take(fraction * 10 * GIB)
            return isolate.current().memory_limit
        results = isolate.map(share, [0.1, 0.6, 0.1, 0.9, 1.1, 0.1, 0.1], per_device=4, devices=[0], on_error="keep")
        tell([[trial.attempts, trial.value, type(trial.error).__name__] for trial in results.trials])
        tell(str(results[4]))

        def creep(fraction):
            return len([take(256 * MIB) for _ in range(int(fraction * 40))])
        tell(isolate.map(creep, [0.6, 0.9, 0.1, 0.1], per_device=4, devices=[0]))

        [trial] = isolate.map(share, [0.3], memory="2GB", on_error="keep").trials
        tell([trial.attempts, type(trial.error).__name__, str(trial.error)])
        [trial] = isolate.map(lambda _: torch.empty(1 << 50), [0], per_device=4, on_error="keep").trials
        tell([trial.attempts, type(trial.error).__name__, str(trial.error)])
    """
    (cards, peaks), waited, shares, alone, crept, given, host = script(
        with_framework("torch", code), on=box
    ).finish()
    assert sorted(cards) == sorted(box.uuids * 2) and waited and peaks == [4 * GIB] * 7
    assert [attempts for attempts, _, _ in shares] == [1, 2, 1, 2, 2, 1, 1]
    assert 6 * GIB < shares[1][1] < 8 * GIB and shares[3][1:] == [None, "NoneType"]
    assert shares[4][2] == "TrialOutOfMemory" and "It had the GPU to itself" in alone
    assert crept == [24, 36, 4, 4]
    assert given[:2] == [1, "TrialOutOfMemory"] and "Its cap was 2.0 GiB, set by memory=" in given[2]
    assert host[:2] == [1, "TrialFailed"] and "host's memory" in host[2]
    assert len(box.events("oom")) <= 2  # only the trial that is larger than the card reached its end


@pytest.mark.frameworks
@pytest.mark.slow
def test_a_tensorflow_trial_that_passes_its_cap_is_retried(script, machine):
    box = machine([512], context_mib=20)
    code = """
        def work(fraction):
            take(fraction * 512 * MIB)
        # The second fits, but TensorFlow 2.22 hands it the whole cap, and then lacks room for a scratch buffer.
        results = isolate.map(work, [0.25, 0.1, 0.05, 0.05], per_device=4, context_overhead="32MB")
        tell([[trial.attempts, trial.peak_memory] for trial in results.trials])
    """
    [trials] = script(with_framework("tensorflow", code), on=box).finish()
    (attempts, peak), _, *small = trials
    assert attempts > 1 and peak >= 128 * MIB and [attempts for attempts, _ in small] == [1, 1]


@pytest.mark.frameworks
def test_auto_fills_cards_early_and_never_overbooks_them(script, machine, tmp_path):
    box = machine([16384, 16384])
    code = """
        import random
        def long(number):
            held = take(GIB // 2)
            isolate.report(step=1)
            meet(6)  # more than the first guess, before any trial has ended
        isolate.map(long, range(6), per_device="auto", n_jobs=8, devices=[0])

        def work(gib):
            def note(sign):
                me = isolate.current()
                booked = me.memory_limit + 500 * MIB if me.memory_limit else 16 * GIB
                with open("bookings.log", "a") as log:
                    log.write(json.dumps([me.gpus[0], sign * booked]) + "\\n")
            note(1)
            try:
                held = take(gib * GIB)
                time.sleep(0.1)
            finally:
                note(-1)
        rng = random.Random(0)
        sizes = [0.5, 10] + [rng.uniform(0.5, 10) for _ in range(58)]
        results = isolate.map(work, sizes, per_device="auto", n_jobs=16)
        tell([trial.peak_memory / GIB - trial.params for trial in results.trials])
    """
    run = script(with_framework("torch", code), on=box)
    [excess] = run.finish()
    assert len(excess) == 60 and all(-0.001 < each < 0.01 for each in excess)
    assert "a guess" in run.stderr and "trials have needed" in run.stderr
    assert not box.events("oom")
    booked = dict.fromkeys(box.uuids, 0)
    for card, change in map(json.loads, (tmp_path / "bookings.log").read_text().splitlines()):
        booked[card] += change
        assert booked[card] <= 16 * GIB


@pytest.mark.frameworks
def test_jax_is_told_its_cap_and_its_errors_are_recognised(script, machine):
    code = """
        import jax
        from jaxlib import xla_client
        def options(_):
            jax.numpy.ones(2)
            found = xla_client.generate_pjrt_gpu_plugin_options()
            return [found.get("preallocate"), found.get("memory_fraction"), found["allocator"]]
        tell(isolate.map(options, [0], memory="4GB")[0])
        del os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"]
        tell(isolate.map(options, [0])[0])
        os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION")
        tell(isolate.map(options, [0])[0])
        [trial] = isolate.map(lambda _: jax.numpy.ones(1 << 45) + 1, [0], per_device=4, on_error="keep").trials
        tell([trial.attempts, str(trial.error)])
    """
    env = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    run = script(code, on=machine([16384]), env=env)
    capped, own, alone, (attempts, text) = run.finish()
    assert (capped, own, alone) == (
        [True, 0.25, "default"],
        [None, 0.5, "default"],
        [None, None, "default"],
    )
    assert attempts == 1 and "host's memory" in text
    assert "found none and ran on the CPU" in run.stderr
