"""Contexts that are opened ahead of their trials, on the simulated driver."""

import pytest

from client import ENV
from gpusim import Card

TRIAL = """
        import ctypes, client
        def is_open():
            flags, active = ctypes.c_uint(), ctypes.c_int()
            ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
            return bool(active.value)
        def listed():
            import pynvml
            pynvml.nvmlInit()
            return len(pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0)))
        def await_next():
            wait_for(lambda: listed() > 1)
"""


@pytest.mark.frameworks
@pytest.mark.parametrize(("options", "more"), [("", 15), ("memory='6GB', n_jobs=1", 6)])
def test_each_trial_has_a_new_process_whose_context_is_open_and_whose_cap_holds(
    script, machine, options, more
):
    code = f"""
        import torch
        def train(i):
            early = is_open()
            held = torch.empty(GIB, dtype=torch.uint8, device="cuda")
            if 0 < i < 3:
                await_next()
            try:
                if i == 2:
                    torch.empty({more} * GIB, dtype=torch.uint8, device="cuda")
                    return None
            except torch.OutOfMemoryError:
                pass
            return os.getpid(), early
        results = isolate.map(train, range(4), {options})
        tell([len({{pid for pid, _ in results}}), [early for _, early in results[:3]], listed()])
    """
    cards = machine([16384], context_seconds=0.1)
    running = script(TRIAL + code, on=cards, env=ENV)
    assert running.finish() == [[4, [False, False, True], 0]]
    assert ("Trial 2 was refused GPU memory" in running.stderr) == (not options)


def test_no_context_is_opened_where_it_could_change_a_result_or_take_needed_memory(script, machine):
    code = """
        def train(i, first, gib=1):
            early = is_open()
            first()
            client.hold(int(gib * GIB)) if gib else None
            time.sleep(0.6 if gib > 1 else 0.1)
            return early
        def fork():
            os.wait() if os.fork() else os._exit(0)
        def run(first=int, gib=1, **options):
            tell(any(isolate.map(train, range(4), fixed={"first": first, "gib": gib}, **{"devices": [0], **options})))
        run()
        run(gib=0)
        run(lambda: os.environ.update(CUDA_LAUNCH_BLOCKING="1"))
        run(fork)
        run(gib=14.5)
        run(memory="15GB")
        run(devices=[1])
    """
    cards = machine([16384, Card(16384, compute_mode="exclusive")])
    assert script(TRIAL + code, on=cards, env=ENV).finish() == [True] + [False] * 6
    assert len(cards.ledger()) == 6 * 4 and not cards.events("oom")


@pytest.mark.parametrize(
    ("late", "said"),
    [("variable", "Trial 2 set CUDA_LAUNCH_BLOCKING"), ("fork", "Trial 2 forked"), ("memory", "run again")],
)
def test_a_later_trial_that_cannot_bear_it_runs_again(script, machine, late, said):
    code = f"""
        def train(i, late={late!r}):
            early = is_open()
            if i == 2 and late == "variable":
                os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
            if i == 2 and late == "fork":
                if not os.fork():
                    client.hold()
                    os._exit(0)
                assert os.wait()[1] == 0
            client.hold()
            if i == 1 or (i == 2 and early and isolate.current().attempt == 1):
                await_next()
            if i == 2 and late == "memory":
                client.hold(15500 * MIB)
            return early
        results = isolate.map(train, range(5))
        tell([results[2], results.trials[2].attempts])
    """
    running = script(TRIAL + code, on=machine([16384]), env=ENV)
    assert running.finish() == [[True, 2] if late == "memory" else [False, 1]]
    assert said in running.stderr


def test_a_later_trial_does_not_run_twice_without_need(script, machine):
    code = """
        def train(i):
            early = is_open()
            os.mkdir(f"run-{i}")
            if i == 2:
                os.environ["WANDB_MODE"] = "offline"
                os.wait() if os.fork() else os._exit(0)
            client.hold()
            await_next() if i == 1 else None
            return early
        tell(isolate.map(train, range(3)))
    """
    assert script(TRIAL + code, on=machine([16384]), env=ENV).finish() == [[False, False, True]]


def test_an_idle_pool_gives_the_context_back(script, machine):
    code = """
        def train(last):
            client.hold()
            await_next() if last else None
        with isolate.Pool() as pool:
            [pool.submit(train, last).result() for last in (False, True)]
            wait_for(lambda: listed() == 0)
            tell(pool.submit(is_open).result())
    """
    assert script(TRIAL + code, on=machine([16384]), env=ENV).finish() == [False]
