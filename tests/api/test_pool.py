"""`Pool` as a concurrent.futures.Executor, and the joblib backend on top of it."""

import asyncio
import gc
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import CancelledError, Executor, as_completed, wait

import joblib
import numpy as np
import pytest

import isolate
from support import wait_for

pytestmark = pytest.mark.usefixtures("both_ways")


@pytest.fixture
def pool():
    with isolate.Pool(devices="cpu", n_jobs=2) as pool:
        yield pool


def hold(gate):
    """Say that the call has started, and return once the gate opens."""
    gate.with_suffix(f".{os.getpid()}").touch()
    while not gate.exists():
        time.sleep(0.01)
    return "through"


def holders(gate):
    return len(list(gate.parent.glob(f"{gate.name}.*")))


def test_submit_map_and_as_completed(pool):
    assert isinstance(pool, Executor) and pool.slots == 2
    futures = [pool.submit(lambda a, fn: a * fn, n, fn=3) for n in range(5)]
    assert sorted(future.result() for future in as_completed(futures)) == [0, 3, 6, 9, 12]
    assert list(pool.map(pow, [2, 3], [5, 2])) == [32, 9]


def test_arguments_are_sent_as_they_were_at_submit(pool):
    data = np.zeros(2 << 20)  # large enough to be shared between submits
    futures = []
    for value in (1, 1, 2):
        data[-1] = value
        futures.append(pool.submit(np.sum, data))
    assert [future.result() for future in futures] == [1, 1, 2]


def test_future_raises_what_the_function_raised(pool):
    def fail():
        raise KeyError("missing")

    with pytest.raises(KeyError, match="missing") as caught:
        pool.submit(fail).result()
    assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "fail"


def test_other_failures_are_trial_errors(pool):
    def unrebuildable():
        raise ValueError("with a lock", threading.Lock())

    assert type(pool.submit(os._exit, 3).exception()) is isolate.TrialCrashed
    assert type(pool.submit(sys.exit, 3).exception()) is isolate.TrialFailed
    assert type(pool.submit(lambda: threading.Lock()).exception()) is isolate.TrialFailed
    error = pool.submit(unrebuildable).exception()
    assert type(error) is isolate.TrialFailed and "ValueError" in str(error) and "with a lock" in str(error)
    assert type(pool.submit(id, threading.Lock()).exception()) is isolate.SerializationError
    assert pool.submit(abs, -1).result() == 1


def test_only_waiting_calls_can_be_cancelled(pool, tmp_path):
    gate = tmp_path / "gate"
    running = [pool.submit(hold, gate) for _ in range(2)]
    skipped, last = pool.submit((tmp_path / "ran").touch), pool.submit(abs, -4)
    wait_for(lambda: holders(gate) == 2)
    assert all(future.running() and not future.cancel() for future in running)
    assert skipped.cancel()
    gate.touch()
    assert not wait([*running, skipped, last], timeout=120).not_done
    assert last.result() == 4 and not (tmp_path / "ran").exists()


def test_shutdown_cancels_waiting_calls_and_finishes_running_ones(pool, tmp_path):
    gate = tmp_path / "gate"
    futures = [pool.submit(hold, gate) for _ in range(5)]
    wait_for(lambda: holders(gate) == 2)
    pool.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)
    gate.touch()
    assert [future.result() for future in futures[:2]] == ["through"] * 2
    assert all(future.cancelled() for future in futures[2:])


def test_terminate_ends_running_calls(pool, tmp_path):
    gate = tmp_path / "gate"
    futures = [pool.submit(hold, gate) for _ in range(3)]
    wait_for(lambda: holders(gate) == 2)
    pool.terminate()
    assert [type(future.exception()) for future in futures[:2]] == [isolate.TrialCancelled] * 2
    with pytest.raises(CancelledError):
        futures[2].result()


def test_asyncio(pool):
    async def main():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(pool, abs, -n) for n in range(4)))

    assert asyncio.run(main()) == [0, 1, 2, 3]


def test_submits_from_several_threads(pool):
    futures = {}

    def submit_some(base):
        futures.update({base + n: pool.submit(lambda x: -x, base + n) for n in range(10)})

    threads = [threading.Thread(target=submit_some, args=(base,)) for base in range(0, 40, 10)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {n: future.result() for n, future in futures.items()} == {n: -n for n in range(40)}


def test_callbacks_that_submit_and_shut_down(pool):
    seen, ended = [], threading.Event()

    def chain(future):
        seen.append(future.result())
        if len(seen) < 4:
            pool.submit(lambda x: x + 1, seen[-1]).add_done_callback(chain)
        else:
            pool.shutdown()
            ended.set()

    pool.submit(int).add_done_callback(chain)
    assert ended.wait(120) and seen == [0, 1, 2, 3]


def test_failing_initializer_fails_every_future_with_its_cause():
    with isolate.Pool(devices="cpu", n_jobs=1, initializer=lambda: 1 / 0) as pool:
        errors = [future.exception() for future in [pool.submit(abs, n) for n in range(8)]]
    assert all(isinstance(error, isolate.TrialError) for error in errors)
    assert "ZeroDivisionError" in str(errors[0]) and "ZeroDivisionError" in str(errors[-1].__cause__)


def test_fixed_seed_and_reuse():
    def draw(n, scale):
        return os.getpid(), np.random.rand() * scale

    with isolate.Pool(devices="cpu", n_jobs=1, fixed={"scale": 2}, seed=1, reuse=True) as pool:
        pids, draws = zip(*pool.map(draw, [0, 1]), strict=True)
    assert len(set(pids)) == 1
    expected = isolate.map(draw, [0, 1], devices="cpu", fixed={"scale": 2}, seed=1)
    assert list(draws) == [value for _, value in expected]


def test_a_dropped_pool_finishes_its_calls_and_its_threads():
    before = set(threading.enumerate())
    future = isolate.Pool(devices="cpu").submit(abs, -2)
    gc.collect()
    assert future.result() == 2
    wait_for(lambda: set(threading.enumerate()) <= before)


def test_program_waits_for_its_futures_at_exit(script, tmp_path):
    script("""
        pool = isolate.Pool(devices="cpu", n_jobs=1)
        for n in range(3):
            pool.submit(Path(f"made.{n}").touch)
    """).finish()
    assert len(list(tmp_path.glob("made.*"))) == 3


def test_ctrl_c_leaves_the_with_block(script, tmp_path):
    running = script("""
        with isolate.Pool(devices="cpu") as pool:
            pool.submit(lambda: (Path("started").touch(), time.sleep(1000))).result()
    """)
    wait_for((tmp_path / "started").exists)
    running.process.send_signal(signal.SIGINT)
    running.finish(code=-signal.SIGINT)


class TestJoblib:
    @pytest.fixture(autouse=True)
    def _registered(self):
        isolate.register_joblib()

    @pytest.mark.parametrize("n_jobs", [None, 1, 2])
    def test_every_call_is_a_trial(self, n_jobs):
        with joblib.parallel_config(backend="isolate", devices="cpu"):
            calls = (joblib.delayed(lambda n: (n, isolate.current().index))(n) for n in range(6))
            assert joblib.Parallel(n_jobs=n_jobs)(calls) == [(n, n) for n in range(6)]

    def test_errors_come_back_and_stop_the_rest(self):
        calls = [joblib.delayed(time.sleep)(1000), joblib.delayed(divmod)(1, 0)]
        with joblib.parallel_config(backend="isolate", devices="cpu"), pytest.raises(ZeroDivisionError):
            joblib.Parallel(n_jobs=2)(calls)

    def test_wrong_option(self):
        with pytest.raises(TypeError, match="per_device"):
            joblib.parallel_config(backend="isolate", per_devices=2)

    @pytest.mark.frameworks
    def test_grid_search_spreads_over_gpu_slots(self, script, machine):
        gpus = machine([16384, 16384])
        (best, seen), *_ = script(
            """
            import joblib
            from sklearn.datasets import load_iris
            from sklearn.model_selection import GridSearchCV
            from sklearn.neighbors import KNeighborsClassifier

            class Model(KNeighborsClassifier):
                def fit(self, x, y):
                    if isolate.current().gpus:
                        Path("on." + isolate.current().gpus[0]).touch()
                        meet(4)
                    return super().fit(x, y)

            isolate.register_joblib()
            with joblib.parallel_config(backend="isolate", per_device=2):
                search = GridSearchCV(Model(), {"n_neighbors": [5, 100]}, cv=3).fit(*load_iris(return_X_y=True))
            tell([search.best_params_, sorted(path.name[3:] for path in Path().glob("on.*"))])
            """,
            on=gpus,
        ).finish()
        assert best == {"n_neighbors": 5} and seen == sorted(gpus.uuids)
