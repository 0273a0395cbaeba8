"""Cards that are lost, broken, sliced, exclusive or badly described by NVML, on the simulated driver."""

import pytest

from client import ENV
from gpusim import Card
from isolate._gpu import faults

WORK = """
        from client import hold
        def work(number):
            hold(GIB)
            return isolate.current().gpus[0]
"""
REFUSED = """
        try:
            isolate.map(abs, [1], {})
        except isolate.DeviceError as error:
            tell(str(error))
"""


@pytest.mark.parametrize("options", ["", "per_device=2", "devices=[0, 1]", "memory='2GB'", "devices='free'"])
def test_a_card_that_was_lost_before_the_sweep_is_skipped(script, machine, options):
    box = machine([16384, 16384])
    box.lose(0)
    run = script(WORK + f"        tell(isolate.map(work, range(4), {options}))", on=box, env=ENV)
    assert run.finish() == [[box.uuids[1]] * 4]
    assert run.stderr.count("IsolateWarning") == 1 and "lost" in run.stderr


def test_with_every_card_lost_the_call_fails_at_once(script, machine):
    box = machine([16384])
    box.lose(0)
    assert "lost" in script(REFUSED.format(""), on=box).finish()[0]


@pytest.mark.parametrize("reuse", [False, True])
def test_trials_on_a_card_that_falls_off_the_bus_run_elsewhere(script, machine, reuse):
    box = machine([16384, 16384])
    code = f"""
        from client import hold
        def work(number):
            if number < 4 and isolate.current().attempt == 1:
                meet(4)
                if isolate.current().gpus == ({box.uuids[1]!r},):
                    Path(os.environ["GPUSIM_DIR"], "lost-1").touch()
                    if number < 2:
                        time.sleep(1000)  # one hangs there, the other fails
            hold(GIB)
            return isolate.current().gpus[0]
        tell(isolate.map(work, range(12), per_device=2, reuse={reuse}))
    """
    run = script(code, on=box, env=ENV)
    assert run.finish() == [[box.uuids[0]] * 12]
    assert run.stderr.count("is set aside: the driver reports it lost") == 1


def test_losing_the_last_card_ends_the_sweep_and_keeps_what_finished(script, machine):
    code = """
        from client import hold
        def work(number):
            if number == 2:
                Path(os.environ["GPUSIM_DIR"], "lost-0").touch()
            hold()
        try:
            isolate.map(work, range(5))
        except isolate.SweepError as error:
            tell([[trial.ok for trial in error.results.trials], str(error)])
    """
    [[oks, text]] = script(code, on=machine([16384]), env=ENV).finish()
    assert oks == [True, True, False, False, False] and "no usable device is left" in text


def test_a_card_with_hardware_errors_is_set_aside_once_and_the_queue_goes_on(script, machine):
    box = machine([16384, 16384])
    code = f"""
        def work(number):
            if isolate.current().gpus == ({box.uuids[0]!r},):
                raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
            return number
        results = isolate.map(work, range(20), per_device=2)
        tell([results, sum(trial.attempts - 1 for trial in results.trials)])
    """
    run = script(code, on=box)
    [[values, wasted]] = run.finish()
    assert values == list(range(20)) and 2 <= wasted <= 4
    assert run.stderr.count("is set aside") == 1 and f"GPU 0 ({box.uuids[0]}) is set aside" in run.stderr


def test_a_users_bug_is_never_blamed_on_a_card(script, machine):
    box = machine([16384, 16384])
    code = f"""
        def work(bug):
            if bug == "everywhere":
                raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
            if bug == "one card" and isolate.current().gpus == ({box.uuids[0]!r},):
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            if bug == "none":
                meet(2)
                return isolate.current().gpus[0]
        results = isolate.map(work, ["everywhere"] * 4 + ["one card"] * 6 + ["none"] * 2, on_error="keep")
        tell([[trial.attempts for trial in results.trials], sorted(results[-2:])])
    """
    run = script(code, on=box)
    assert run.finish() == [[[2] * 4 + [1] * 8, sorted(box.uuids)]]
    assert "set aside" not in run.stderr


def test_an_exclusive_card_takes_one_trial_at_a_time(script, machine):
    box = machine([Card(16384, compute_mode="exclusive")])
    code = """
        for options in ({"per_device": 4}, {"memory": "2GB"}, {"per_device": "auto", "n_jobs": 8}):
            tell(len(isolate.map(work, range(4), **options)))
        hold()
    """
    *counts, refusal = script(WORK + code + REFUSED.format(""), on=box, env=ENV).finish()
    assert counts == [4, 4, 4] and "admits one process at a time" in refusal


def test_a_prohibited_card_is_skipped_unless_it_is_asked_for(script, machine):
    box = machine([Card(16384, compute_mode="prohibited"), 16384])
    run = script(
        WORK + "        tell(isolate.map(work, range(2)))" + REFUSED.format("devices=[0]"), on=box, env=ENV
    )
    values, refusal = run.finish()
    assert values == [box.uuids[1]] * 2
    assert "GPU 0 is in prohibited compute mode" in refusal and "prohibited" in run.stderr


def test_mig_slices_are_devices_of_their_own_size(script, machine):
    box = machine([Card(20480, mig=(5120, 10240))])
    code = """
        from client import hold
        def work(number):
            hold(4 * GIB)
            meet(3)
            return isolate.current().gpus[0]
        tell(sorted(isolate.map(work, range(3), memory="4GB")))
    """
    small, large = box.slice_uuids
    assert script(code, on=box, env=ENV).finish() == [sorted([small, large, large])]
    assert sorted(context.slice for context in box.ledger()) == [0, 1, 1]


@pytest.mark.parametrize("process_info", ["none", "no_memory", "foreign_pids"])
def test_without_process_data_our_own_trials_are_not_taken_for_strangers(script, machine, process_info):
    box = machine([Card(16384, used_mib=256, process_info=process_info)])
    code = """
        from client import hold
        def work(number):
            hold(4 * GIB)
            if number < 2:  # the others go through the third slot meanwhile
                Path(f"holding.{number}").touch()
                wait_for(Path("done.5").exists)
            wait_for(lambda: len(list(Path().glob("holding.*"))) == 2)
            Path(f"done.{number}").touch()
        tell(len(isolate.map(work, range(6), memory="4GB", devices="free")))
    """
    assert script(code, on=box, env=ENV).finish() == [6]
    assert not box.events("oom")


def test_a_card_without_memory_figures_is_packed_by_the_hosts_memory(script, machine):
    box = machine([Card(16384, memory_info=False)])
    code = """
        import psutil
        def work(number):
            meet(2)
            return isolate.current().memory_limit
        tell(isolate.map(work, range(2), per_device=2, context_overhead="64MB"))
        tell(psutil.virtual_memory().available)
    """
    caps, ram = script(code, on=box).finish()
    assert min(caps) > 0 and sum(caps) < 0.9 * ram


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RuntimeError("CUDA error: out of memory"), "gpu_memory"),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
            "gpu_memory",
        ),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), "gpu_memory"),
        (MemoryError("Out of memory allocating 1,024 bytes (allocated so far: 0 bytes)."), "gpu_memory"),
        (MemoryError("Unable to allocate 8.00 TiB for an array"), "host_memory"),
        (RuntimeError("CUDA_ERROR_ECC_UNCORRECTABLE"), "hardware"),
        (RuntimeError("CUDA error: device-side assert triggered"), None),
        (RuntimeError("CUDA error: unspecified launch failure"), None),
        (ValueError("the replay buffer is out of memory"), None),
    ],
)
def test_the_drivers_errors_are_told_apart(error, kind):
    fault = faults.of_exception(error)
    assert (fault and fault.kind) == kind
