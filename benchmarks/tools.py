"""isolate and its peers behind one signature, on two slots, each in its best documented set-up.

A runner returns the values that arrived. With a `timeout` it also does all that its tool
offers to get past a failed trial.
"""

import contextlib
import multiprocessing
import os

import workloads

SLOTS = 2


def run_isolate(fn, points, timeout=None, **options):
    import isolate

    options = {"devices": "cpu", "n_jobs": SLOTS, "on_error": "keep", **options}
    return [
        trial.value for trial in isolate.map(fn, points, trial_timeout=timeout, **options).trials if trial.ok
    ]


def run_portable(*args, **options):
    """Start workers as on Windows and macOS."""
    os.environ["ISOLATE_PORTABLE"] = "1"
    return run_isolate(*args, **options)


def run_loky(fn, points, timeout=None):
    import joblib

    parallel = joblib.Parallel(SLOTS, timeout=timeout, return_as="generator_unordered" if timeout else "list")
    values = []
    with contextlib.suppress(BaseException if timeout else ()):
        for value in parallel(joblib.delayed(fn)(point) for point in points):
            values.append(value)
    return values


def run_loky_executor(fn, points, timeout=None):
    from joblib.externals.loky import get_reusable_executor

    return list(get_reusable_executor(SLOTS).map(fn, points))


def _context(method, fn):
    context = multiprocessing.get_context(method)
    if method == "forkserver":
        context.set_forkserver_preload(["__main__", "workloads", *workloads.IMPORTS.get(fn.__name__, [])])
    return context


def _gather(getters, timeout):
    values = []
    for get in getters:
        with contextlib.suppress(BaseException if timeout else ()):
            values.append(get())
    return values


def run_multiprocessing(method, fn, points, timeout=None):
    with _context(method, fn).Pool(SLOTS, maxtasksperchild=1) as pool:
        pending = [pool.apply_async(fn, (point,)) for point in points]
        return _gather((lambda result=result: result.get(timeout) for result in pending), timeout)


def run_pebble(fn, points, timeout=None):
    import pebble

    with pebble.ProcessPool(SLOTS, max_tasks=1, context=_context("forkserver", fn)) as pool:
        futures = [pool.schedule(fn, (point,), timeout=timeout) for point in points]
        return _gather((future.result for future in futures), timeout)


def run_ray(fn, points, timeout=None):
    import ray

    task = ray.remote(num_cpus=1, max_retries=0)(fn)
    pending = [task.remote(point) for point in points]

    def get(ref):
        try:
            return ray.get(ref, timeout=timeout and 2 * timeout)  # its clock includes a new worker's start
        except ray.exceptions.GetTimeoutError:
            ray.cancel(ref, force=True)
            raise

    return _gather((lambda ref=ref: get(ref) for ref in pending), timeout)


def run_optuna(fn, points, timeout=None):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.CRITICAL)
    for module in workloads.IMPORTS.get(fn.__name__, []):  # two threads importing at once can deadlock
        __import__(module)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    with contextlib.suppress(BaseException if timeout else ()):
        study.optimize(lambda trial: fn(points[trial.number]), len(points), n_jobs=SLOTS, catch=Exception)
    return [trial.value for trial in study.trials if trial.value is not None]


RUNNERS = {
    "isolate": run_isolate,
    "isolate reuse": lambda *args: run_isolate(*args, reuse=True),
    "portable": run_portable,
    "portable reuse": lambda *args: run_portable(*args, reuse=True),
    "joblib/loky": run_loky,
    "loky executor": run_loky_executor,
    "spawn": lambda *args: run_multiprocessing("spawn", *args),
    "forkserver": lambda *args: run_multiprocessing("forkserver", *args),
    "pebble": run_pebble,
    "ray": run_ray,
    "optuna n_jobs": run_optuna,
}


def started(tool):
    """Return a context in which the tool can run."""
    if tool != "ray":
        return contextlib.nullcontext()
    import ray_sandbox

    return ray_sandbox.cluster({"num_cpus": SLOTS})
