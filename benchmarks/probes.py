"""One measurement, in a new interpreter: `probes.py NAME ARGUMENTS_AS_JSON`. compare.py starts these."""

import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import tools
import workloads


def tell(value):
    print("RESULT", json.dumps(value), flush=True)


def calibrate(workload):
    tell(workloads.epochs_for_a_second(getattr(workloads, workload)))


def sweep(tool, workload, point, count):
    """Seconds from a cold start, the tool's own import included; for isolate, also a trial's mean seconds."""
    began = time.perf_counter()
    with tools.started(tool):
        values = tools.RUNNERS[tool](getattr(workloads, workload), [point] * count)
        seconds = time.perf_counter() - began
    assert len(values) == count and min(values) > 0.8, values[:5]
    trials = sys.modules["isolate"].last_results().trials if tool.startswith(("isolate", "portable")) else ()
    tell({"sweep": seconds, "trial": sum(trial.history[-1].seconds for trial in trials) / count})


def importing(module):
    began = time.perf_counter()
    __import__(module)
    tell(time.perf_counter() - began)


def second_call():
    def trial(_):
        import torch

        return torch.ones(1).item() * time.time()

    tools.run_isolate(trial, [0])
    began = time.time()
    tell(tools.run_isolate(trial, [0])[0] - began)


def between_trials():
    """The median milliseconds from the end of one trial to the start of the next, on one slot."""

    def trial(_):
        import torch

        began, layer = time.time(), torch.nn.Linear(8, 1)
        layer(torch.ones(8)).backward()
        torch.optim.Adam(layer.parameters()).step()
        return began, time.time()

    times = tools.run_isolate(trial, range(60), n_jobs=1)
    tell(1000 * median(after[0] - before[1] for before, after in itertools.pairwise(times)))


def project():
    """Milliseconds for a call whose trial imports 100 modules: without their state to carry, and with it."""

    def trial(_):
        import part99

        return part99.depth(0)

    def call(expected):
        began = time.perf_counter()
        assert tools.run_isolate(trial, [0]) == [expected]
        return 1000 * (time.perf_counter() - began)

    with tempfile.TemporaryDirectory() as folder:
        sys.path.insert(0, folder)
        sys.dont_write_bytecode = False
        names = [f"part{number}" for number in range(100)]
        for number, name in enumerate(names):
            Path(folder, f"{name}.py").write_text(workloads.project_module(number))
        __import__("part99")
        sys.modules["part0"].SETTINGS["depth"] = 7
        times = []
        for _ in range(25):
            modules = {name: sys.modules.pop(name) for name in names}  # the caller has never imported them
            without = call(1)
            sys.modules.update(modules)
            times.append((without, call(7)))
    tell([median(column) for column in zip(*times, strict=True)])


def shared_data(kind):
    """MiB: the growth of the machine's shared memory, and what four workers hold for themselves."""
    import psutil

    library = __import__("numpy" if kind == "module" else kind)
    data = library.ones(1 << 27, dtype=library.float64)
    workloads.DATA = data if kind == "module" else None
    before = psutil.virtual_memory().shared

    def trial(_):
        assert data.sum() == 1 << 27 and (kind != "module" or workloads.DATA is data)
        time.sleep(2)  # so that all four have mapped it, and then stay until all have measured
        private = psutil.Process().memory_full_info().uss / 2**20
        time.sleep(1)
        return psutil.virtual_memory().shared - before, private

    stored, private = zip(*tools.run_isolate(trial, range(4), n_jobs=4), strict=True)
    tell([max(stored) / 2**20, sum(private)])


def caller_cost(count, slots, reuse):
    """The caller's CPU microseconds and bytes of memory for each trial."""
    import isolate

    options = {"devices": "cpu", "n_jobs": slots, "reuse": reuse, "progress": False}
    isolate.map(workloads.empty, range(slots), **options)
    memory, cpu = workloads.anonymous_mib(), time.process_time()
    results = isolate.map(workloads.empty, range(count), **options)
    tell(
        [
            (time.process_time() - cpu) / count * 1e6,
            (workloads.anonymous_mib() - memory) * 2**20 / len(results),
        ]
    )


def idle_cost():
    """The share of a core that the caller uses while two ten-second trials run."""
    tools.run_isolate(time.sleep, [0])
    began, cpu = time.perf_counter(), time.process_time()
    tools.run_isolate(time.sleep, [10, 10])
    tell((time.process_time() - cpu) / (time.perf_counter() - began))


def faults(tool, cells):
    """For each fault: whether the five healthy trials beside it gave their results."""
    with tools.started(tool):
        for stage, fault in cells:
            tell("begin")
            bad = workloads.WhenLoaded(fault) if stage == "loading" else (stage, fault)
            values = tools.RUNNERS[tool](workloads.faulty, [1, bad, 2, 3, 4, 5], 1.0)
            tell(sorted(values) == [1, 2, 3, 4, 5])


if __name__ == "__main__":
    globals()[sys.argv[1]](*json.loads(sys.argv[2]))
