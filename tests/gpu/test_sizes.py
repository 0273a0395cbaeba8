"""Trials of different sizes, on the simulated driver."""

import pytest

from client import ENV
from gpusim import MIB, Card

GIB = 1024 * MIB


@pytest.mark.frameworks
def test_a_grid_of_small_large_and_two_card_trials_needs_no_retry(script, machine):
    code = """
        import torch
        def train(gib, cards):
            held = [torch.empty(int(0.9 * gib * GIB), dtype=torch.uint8, device=n) for n in range(cards)]
            time.sleep(0.3)
            return [isolate.current().memory_limit // GIB, torch.cuda.device_count()]
        grid = [{"gib": gib, "cards": cards} for gib, cards in [(1, 1)] * 3 + [(12, 1), (1, 1), (6, 2)]] * 3
        results = isolate.map(train, grid, memory=lambda p: f"{p['gib']}GB", gpus_per_trial=lambda p: p["cards"])
        assert results == [list(point.values()) for point in grid], results
        tell([trial.attempts for trial in results.trials])
    """
    cards = machine([16384, 16384])
    assert script(code, on=cards).finish() == [[1] * 18]
    assert not cards.events("oom")


def test_ranks_and_timeouts_follow_the_point_and_none_means_the_default(script, machine):
    code = """
        def train(ranks, limit):
            time.sleep(600 if limit else 0)
            here = isolate.current()
            return [here.world_size, len(here.gpus), "RANK" in os.environ, here.memory_limit]
        asked = []
        results = isolate.map(
            train, [dict(ranks=2, limit=None), dict(ranks=None, limit=None), dict(ranks=None, limit=0.2)],
            ranks=lambda p: p.pop("ranks"), trial_timeout=lambda p: p["limit"], memory=asked.append, on_error="keep",
        )
        tell([*results[:2], results[2].summary, len(asked)])
    """
    assert script(code, on=machine([8192, 8192])).finish() == [
        [[2, 2, True, None], [1, 1, False, None], "ran past trial_timeout=0.2 s", 3]
    ]


def test_a_request_that_cannot_be_met_names_its_point(script, machine):
    code = """
        import optuna
        def train(size):
            Path(f"ran-{size}").touch()
        grid = {"size": [1, 2, 40]}
        def refusal(call, *args, **options):
            try:
                call(*args, **options)
            except (isolate.DeviceError, ValueError, TypeError) as error:
                tell(f"{type(error).__name__}: {error}")
        refusal(isolate.map, train, grid, memory=lambda p: f"{p['size']}GB")
        refusal(isolate.map, train, grid, gpus_per_trial=lambda p: p["size"])
        refusal(isolate.map, train, grid, memory=lambda p: p["size"])
        refusal(isolate.map, train, grid, memory=lambda p: p["hidden"])
        refusal(isolate.map, train, grid, ranks=lambda p: 2, reuse=True)
        refusal(isolate.optimize, optuna.create_study(), train, 1, memory=lambda p: "1GB")
        with isolate.Pool() as pool:
            refusal(pool.options(memory="40GB").submit, train, size=7)
            refusal(pool.options, retries=2)
        assert not list(Path().glob("ran-*"))
        trials = isolate.imap(train, grid, memory=lambda p: f"{p['size']}GB")
        tell(sorted([t.index, t.ok, "cannot fit" in str(t.error)] for t in trials))
    """
    *refusals, streamed = script(code, on=machine([16384, 16384])).finish()
    expected = [
        "DeviceError: Point 2 (size=40): A trial cannot fit: it needs 40.0 GiB",
        "DeviceError: Point 2 (size=40): A trial needs 40 GPUs",
        'led to TypeError("memory=1 has no unit',
        "Point 0 (size=1) has no size. The function in memory=, which gets the whole point, led to KeyError",
        "leave out reuse=True",
        "TypeError: optimize() cannot take a function for memory=",
        "DeviceError: The call (size=7): A trial cannot fit",
        "TypeError: Pool.options() has no option 'retries'",
    ]
    for words, text in zip(expected, refusals, strict=True):
        assert words in text
    assert streamed == [[0, True, False], [1, True, False], [2, False, True]]


@pytest.mark.parametrize("reuse", [False, True])
def test_a_pools_small_calls_pass_a_large_one_that_waits(script, machine, reuse):
    code = f"""
        import gc
        from client import hold
        def work(until=None):
            if not hasattr(hold, "called"):  # a reused process keeps what it took
                hold.called = hold(isolate.current().memory_limit - MIB)
            wait_for(lambda: not until or Path(until).exists())
            return [isolate.current().memory_limit // GIB, len(isolate.current().gpus)]
        large = isolate.Pool(memory="1GB", reuse={reuse}).options(memory="12GB")  # it keeps its pool alive
        gc.collect()
        with large:
            first, second, third, fourth = [large.submit(work, "go") for _ in range(4)]
            tell(large.options(memory=lambda until: "2GB").submit(work).result(60))
            tell([third.done(), fourth.cancel()])
            wide = large.options(gpus_per_trial=2).submit(work)
            Path("go").touch()
            tell([third.result(), wide.result()])
    """
    cards = machine([16384, 16384])
    assert script(code, on=cards, env=ENV).finish() == [[2, 1], [False, True], [[12, 1], [12, 2]]]
    assert not cards.events("oom")


def test_shutting_down_cancels_a_call_that_waits_for_a_strangers_memory(script, machine):
    code = """
        pool = isolate.Pool(memory="1GB")
        future = pool.options(memory="12GB").submit(int)
        wait_for(lambda: "trial 0 needs 12.0 GiB" in Path("script_0.err").read_text())
        pool.shutdown(cancel_futures=True)
        tell(type(future.exception()).__name__)
    """
    assert script(code, on=machine([Card(16384, used_mib=6000)])).finish() == ["TrialCancelled"]
