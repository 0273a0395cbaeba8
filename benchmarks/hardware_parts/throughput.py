"""Trials per hour. Each way starts trials for the same time, and then finishes those that are running.

The peers are pinned by hand, through the CUDA_VISIBLE_DEVICES that their workers inherit, and have no cap.
Imports that a way pays only once are paid before the clock starts: isolate's template, and joblib's workers.
Every way starts CUDA on the clock.
"""

import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing
import os
import time
from importlib.util import find_spec

import isolate

from . import models
from .rows import KIND, record, seconds_left, trying

PACKED = 4
TRIAL_SECONDS = models.sized(1.0, 0.3)  # of training, on a card of its own
LONGEST_WINDOW = models.sized(15.0, 2.0)
USUAL_TAIL = 5.5  # for the trials that are running when a window closes, and for warming up
MOST_AT_ONCE = 64


def train(name, steps):
    models.stepper(name)(steps)


def steps_for_a_trial(name):
    step = models.stepper(name)
    step(3)
    for count in (2**power for power in itertools.count()):
        began = time.monotonic()
        step(count)
        if (seconds := time.monotonic() - began) > TRIAL_SECONDS / 5:
            return max(1, round(count * TRIAL_SECONDS / seconds))


def with_isolate(trial, window, **options):
    until, done = time.monotonic() + window, 0
    with isolate.Pool(progress=False, **options) as pool:
        pending = {pool.submit(trial) for _ in range(MOST_AT_ONCE)}
        while (left := until - time.monotonic()) > 0:
            ended, pending = concurrent.futures.wait(pending, left, concurrent.futures.FIRST_COMPLETED)
            done += len([future.result() for future in ended])
            pending |= {pool.submit(trial) for _ in ended}
        running = [future for future in pending if not future.cancel()]
        return done + len([future.result() for future in running])


def import_only():
    if KIND != "simulated":
        import torch._dynamo  # noqa: F401  (an optimizer imports it)
    time.sleep(0.1)  # leaves the other calls to the other workers
    return os.getpid()


@contextlib.contextmanager
def warm_joblib():
    import joblib
    from joblib.externals.loky import get_reusable_executor

    try:
        warm = set()
        while len(warm) < PACKED:
            warm.update(joblib.Parallel(PACKED, batch_size=1)([joblib.delayed(import_only)()] * PACKED))
        yield
    finally:  # they would keep their contexts and memory through the next measurement
        get_reusable_executor(reuse=True).shutdown(kill_workers=True)


def with_joblib(trial, window):
    import joblib

    until = time.monotonic() + window
    calls = itertools.takewhile(lambda _: time.monotonic() < until, itertools.repeat(joblib.delayed(trial)()))
    return len(joblib.Parallel(PACKED, batch_size=1, pre_dispatch="n_jobs")(calls))


def with_spawn(trial, window):
    until = time.monotonic() + window

    def keep_one_running(_):
        done = 0
        while time.monotonic() < until:
            pool.apply(trial)
            done += 1
        return done

    with (
        multiprocessing.get_context("spawn").Pool(PACKED, maxtasksperchild=1) as pool,
        concurrent.futures.ThreadPoolExecutor(PACKED) as threads,
    ):
        return sum(threads.map(keep_one_running, range(PACKED)))


def why_no_mps():
    """Try it once, which also warms the template that it uses."""
    if KIND == "cpu":
        return "it needs a GPU"
    try:
        with isolate.Pool(mps=True, progress=False) as pool:
            first = pool.submit(train, models.MODELS[0], 1)
            if not concurrent.futures.wait([first], 30).done and first.cancel():
                return "someone else computes on the card"
            first.result()
    except isolate.IsolateError as error:  # such as the lack of the control program
        return str(error)
    return ""


def ways(with_mps):
    packed = {"n_jobs": PACKED} if KIND == "cpu" else {"per_device": PACKED}
    found = {
        "one per card": functools.partial(with_isolate, n_jobs=1),
        f"{PACKED} per card": functools.partial(with_isolate, **packed),
        '"auto"': functools.partial(with_isolate, per_device="auto"),
        f"{PACKED} per card, reuse=True": functools.partial(with_isolate, **packed, reuse=True),
        f"spawn pool of {PACKED}, a process for each trial": with_spawn,
    }
    if with_mps:
        found[f"{PACKED} per card, mps=True"] = functools.partial(with_isolate, **packed, mps=True)
        found['"auto", mps=True'] = functools.partial(with_isolate, per_device="auto", mps=True)
    return found | ({f"joblib, {PACKED} reused workers": with_joblib} if find_spec("joblib") else {})


def compare():
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    try:
        import joblib  # noqa: F401  (it sets a variable, after which isolate would need a new template)
    except ImportError:
        record("joblib", "skipped", note="it is not installed")
    with isolate.Pool(n_jobs=1, reuse=True, progress=False) as pool:
        steps = {name: pool.submit(steps_for_a_trial, name).result() for name in models.MODELS}
    isolate.map(train, {"name": models.MODELS[:1], "steps": [1, 1]}, n_jobs=1, progress=False)  # warms it
    if no_mps := why_no_mps():
        record("mps=True", "skipped", note=no_mps)
    runs = [(name, way, run) for name in models.MODELS for way, run in ways(not no_mps).items()]
    window = min(LONGEST_WINDOW, max(2.0, (seconds_left() - 10) / len(runs) - USUAL_TAIL))
    note = (
        f"A trial trains for {TRIAL_SECONDS} s alone. With --only throughput, windows are at their longest."
    )
    record("a window", window, "s", note)
    alone = {}
    for name, way, run in runs:
        with trying(f"{name}, {way}"), warm_joblib() if run is with_joblib else contextlib.nullcontext():
            began = time.monotonic()
            done = run(functools.partial(train, name, steps[name]), window)
            seconds = time.monotonic() - began
            rate = done * 3600 / seconds
            if way == "one per card":
                alone[name] = rate
            ratio = f"{rate / alone[name]:.2f}x one per card; " if alone.get(name) else ""
            record(f"{name}, {way}", round(rate), "per hour", f"{ratio}{done} in {seconds:.1f} s")
