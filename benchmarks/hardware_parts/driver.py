"""The driver's own costs and blind spots, measured without isolate."""

import contextlib
import multiprocessing
import os
import statistics
import time
from importlib.util import find_spec

from . import card, models
from .card import MIB
from .rows import KIND, record, trying

PROCESSES = multiprocessing.get_context("forkserver")  # whose forks have seen neither NVML nor CUDA
HELD = 256 * MIB
ROOM = 1024 * MIB  # for a context and HELD
NOISE = 32 * MIB


@contextlib.contextmanager
def child(function):
    """Start `function(pipe)` in a new process, and wait until it says that it is ready."""
    ours, theirs = PROCESSES.Pipe()
    process = PROCESSES.Process(target=function, args=(theirs,))
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield process, ours
    finally:
        process.kill()
        process.join()


def hold(pipe):
    pipe.send("ready")
    pipe.recv()
    began = time.monotonic()
    card.open_context()
    seconds = time.monotonic() - began
    card.allocate(HELD)
    pipe.send(seconds)
    pipe.recv()
    os._exit(0)


def start_together(pipes):
    for pipe in pipes:
        pipe.send("start")
    return [pipe.recv() for pipe in pipes]


def one_life(killed):
    """Return the seconds to start CUDA, to end, and from then until NVML shows the memory free."""
    before = card.memory().used
    with child(hold) as (process, pipe):
        (starting,) = start_together([pipe])
        began = time.monotonic()
        process.kill() if killed else pipe.send("exit")
        process.join()
        ended = time.monotonic()
    while card.memory().used > before + NOISE:
        if time.monotonic() > ended + 3:
            raise TimeoutError("the memory is not free after 3 s; is someone else using the card?")
        time.sleep(0.001)
    return starting, ended - began, time.monotonic() - ended


def as_many_as_fit(wanted):
    return max(1, min(wanted, card.memory().free // ROOM))


def start():
    for killed, how in ((False, "exit"), (True, "SIGKILL")):
        with trying(how):
            lives = [one_life(killed) for _ in range(3)]
            starting, ending, freeing = map(statistics.median, zip(*lives, strict=True))
            if not killed:
                record("start CUDA, alone", starting, "s", f"median of 3; the first took {lives[0][0]:.2f} s")
            record(f"{how} with a context", ending, "s")
            record(f"free in NVML after {how}", freeing, "s")
    with trying("start CUDA, several at once"), contextlib.ExitStack() as stack:
        seconds = start_together([stack.enter_context(child(hold))[1] for _ in range(as_many_as_fit(8))])
        note = f"median; the slowest took {max(seconds):.2f} s"
        record(f"start CUDA, {len(seconds)} at once", statistics.median(seconds), "s", note)


def readings():
    with trying("a worker in the list"), child(hold) as (process, pipe):
        before = card.memory().used
        start_together([pipe])
        listed = card.processes()
        size = listed.get(process.pid)
        record("a worker's pid is listed", process.pid in listed, note=f"{len(listed)} listed in all")
        note = f"it allocated {HELD // MIB} MiB, and the card gained {(card.memory().used - before) // MIB}"
        record("its size", size // MIB if size else "not given", "MiB" if size else "", note)
    with trying("a reading"):
        reading_costs()
    if KIND == "simulated" or find_spec("torch"):
        with trying("utilisation"):
            utilization_lag()
    else:
        record("utilisation", "skipped", note="it needs torch to keep the card busy")


def reading_costs():
    def timed_reading():
        began = time.monotonic()
        card.memory(), card.processes()
        return 1000 * (time.monotonic() - began)

    record("a reading, idle", statistics.median(timed_reading() for _ in range(20)), "ms", "memory and pids")
    workers, costs, until = as_many_as_fit(16), [], time.monotonic() + 4
    with PROCESSES.Pool(workers, maxtasksperchild=1) as pool:
        visits = [pool.apply_async(card.open_context) for _ in range(50 * workers)]
        while time.monotonic() < until:
            costs.append(timed_reading())
            time.sleep(0.02)
        came = [visit.get() for visit in visits if visit.ready()]
    note = f"median of {len(costs)}; the slowest took {max(costs):.0f} ms; {len(came)} contexts were opened"
    record(f"a reading, {workers} workers coming and going", statistics.median(costs), "ms", note)


def keep_busy(pipe):
    step = models.stepper("GPU-bound")
    step(1)
    pipe.send("ready")
    pipe.recv()
    began = time.monotonic()
    while time.monotonic() < began + 2:
        step(1)
    pipe.send((began, time.monotonic()))
    pipe.recv()


def utilization_lag():
    def watch(is_over):
        samples = []
        while not is_over():
            samples.append((time.monotonic(), card.utilization()))
            time.sleep(0.01)
        return samples

    def watch_for(seconds):
        until = time.monotonic() + seconds
        return watch(lambda: time.monotonic() > until)

    with child(keep_busy) as (_, pipe):
        watch_for(1.2)  # until the first step has left the driver's window
        pipe.send("start")
        busy = watch(pipe.poll)
        began, ended = pipe.recv()
        after = watch_for(2)
    record("utilisation of a busy card", max(percent for _, percent in busy), "%")
    rise = [at - began for at, percent in busy if percent >= 50]
    fall = [at - ended for at, percent in after if percent < 10]
    for what, lags in (("reaches 50% after", rise), ("falls below 10% after", fall)):
        record(f"utilisation {what}", lags[0] if lags else "over 2", "s")
