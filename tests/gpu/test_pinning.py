"""Which card a trial gets, asked of the simulated driver itself."""

import textwrap

import pytest

from gpusim import MIB, Card

pytestmark = pytest.mark.usefixtures("both_ways")

# `card()` opens a context as a framework would, and names every card that the process sees.
DRIVER = """
import ctypes, uuid
def card():
    cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuInit(0):
        return []
    cuda.cuDeviceGetCount(ctypes.byref(count))
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0
    return [f"GPU-{uuid.UUID(bytes=raw.raw)}" for n in range(count.value) if not cuda.cuDeviceGetUuid(raw, n)]
"""


@pytest.fixture
def run(script):
    return lambda code, **settings: script(DRIVER + textwrap.dedent(code), **settings)


def test_cards_go_to_whichever_trial_is_next(run, machine):
    gpus = machine([16384, 16384])
    running = run(
        """
        def trial(n):
            seen = card()
            Path(f"done.{n}").touch()
            if n == 0:  # holds its card until the other one has done all the rest
                wait_for(lambda: len(list(Path().glob("done.*"))) == 8)
            return seen, isolate.device(), isolate.current().gpus
        results = isolate.map(trial, range(8))
        tell([results, [trial.gpus for trial in results.trials]])
        """,
        on=gpus,
    )
    ((results, reported),) = running.finish()
    expected = [[gpus.uuids[0]]] + [[gpus.uuids[1]]] * 7
    assert results == [[uuids, "cuda:0", uuids] for uuids in expected] and reported == expected
    # A next worker may have opened one more, and got no trial.
    assert len({context.pid for context in gpus.ledger()} - {running.pid}) == len(gpus.ledger()) >= 8


@pytest.mark.parametrize(
    ("visible", "devices", "cards"),
    [
        ("2,5", "auto", [1, 5]),  # the fast card 4 comes first in CUDA's order
        (" 2, 5", [1], [5]),
        ("{3},{0:.12}", "cuda:1", [0]),
        ("{3},{0}", "{3:.12}", [3]),
        (None, "0,1", [4, 0]),
        ("", "auto", []),
        ("-1", "auto", []),
        ("NoDevFiles", "auto", []),
    ],
)
def test_numbers_mean_what_they_mean_to_the_caller(run, machine, visible, devices, cards):
    gpus = machine([8192, 8192, 8192, 8192, Card(8192, speed=1), 8192])
    env = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible.format(*gpus.uuids)}
    devices = devices.format(*gpus.uuids) if isinstance(devices, str) else devices
    code = f"tell(isolate.map(lambda _: (card(), isolate.device()), range(4), devices={devices!r}))"
    (results,) = run(code, on=gpus, env=env).finish()
    expected = {((gpus.uuids[index],), "cuda:0") for index in cards} or {((), "cpu")}
    assert {(tuple(seen), device) for seen, device in results} == expected


def test_a_trial_cannot_move_itself(run, machine):
    gpus = machine([8192, 8192])
    running = run(
        """
        def trial(how):
            if how == "set":
                os.environ["CUDA_VISIBLE_DEVICES"] = "0"
            elif how == "putenv":
                os.putenv("CUDA_VISIBLE_DEVICES", "0")
            elif how == "delete":
                del os.environ["CUDA_VISIBLE_DEVICES"]
            else:
                kept = dict(os.environ, CUDA_VISIBLE_DEVICES="0,1")
                os.environ.clear()
                os.environ.update(kept)
            return card()
        tell(isolate.map(trial, ["set", "putenv", "delete", "clear"], devices=[1]))
        """,
        on=gpus,
    )
    assert running.finish() == [[[gpus.uuids[1]]] * 4]
    assert running.stderr.count("tried to change CUDA_VISIBLE_DEVICES") == 1


def test_caller_that_used_cuda_and_holds_a_lock(run, machine):
    gpus = machine([8192])
    assert run(
        """
        import logging, threading, numpy
        card()
        numpy.ones((1000, 1000)) @ numpy.ones((1000, 1000))
        held, release = threading.Event(), threading.Event()
        def hold():
            with logging.lastResort.lock:
                held.set()
                release.wait()
        threading.Thread(target=hold, daemon=True).start()
        held.wait()
        def trial(_):
            logging.getLogger("trial").warning("takes that lock")
            return card(), (numpy.ones((500, 500)) @ numpy.ones((500, 500)))[0, 0]
        tell([isolate.map(trial, [0]), isolate.map(trial, [0])])
        release.set()
        """,
        on=gpus,
    ).finish() == [[[[[gpus.uuids[0]], 500]]] * 2]


def test_n_jobs_above_the_gpu_count_packs(run, machine):
    gpus = machine([8192, 8192])
    code = (
        "tell(isolate.map(lambda _: (meet(4), card(), isolate.current().memory_limit), range(4), n_jobs=4))"
    )
    (results,) = run(code, on=gpus).finish()
    assert sorted(seen[0] for _, seen, _ in results) == sorted(gpus.uuids * 2)
    assert all(3000 * MIB < cap < 4096 * MIB for _, _, cap in results)


def test_broken_driver_is_said_once(run, machine):
    running = run(
        "tell(isolate.map(lambda _: isolate.device(), range(3)))", on=machine([8192], driver="mismatch")
    )
    assert running.finish() == [["cpu"] * 3]
    assert running.stderr.count("Trials run on the CPU: the NVIDIA driver does not answer") == 1
