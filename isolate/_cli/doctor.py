"""`isolate doctor`: what this machine has, and whether pins and caps really hold on it."""

from __future__ import annotations

import contextlib
import os
import platform
import time
import warnings
from collections.abc import Collection, Iterator
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from isolate import __version__, _context
from isolate._api.options import parse
from isolate._api.sweep.sweep import Sweep
from isolate._backend import Backend, known_backends
from isolate._errors import IsolateError, TrialOutOfMemory
from isolate._gpu.driver import visible_uuids
from isolate._gpu.overview import overview
from isolate._gpu.variables import VISIBLE
from isolate._results.results import Trial
from isolate._system import resources
from isolate._text import GIB, MIB, size

_CAP = 128 * MIB
_ROOM = GIB  # for a context and twice the cap: only the cap may be what refuses the large allocation
_PATIENCE = 5.0  # with a card that others have booked
_DRIVER = "driver"  # the check that needs no framework
FRAMEWORKS = {name: b for name, b in known_backends().items() if type(b).allocate is not Backend.allocate}


def inspect() -> dict[str, Any]:
    """Describe the machine, without running anything on a GPU."""
    machine = overview()
    return {
        "isolate": __version__,
        "python": platform.python_version(),
        "cores": resources.usable_cores(),
        "cuda_visible_devices": os.environ.get(VISIBLE),
        "gpus": machine.gpus,
        "frameworks": {name: _version(name) for name in FRAMEWORKS},
        "problems": machine.problems,
    }


def checks(report: dict[str, Any], only: Collection[str] | None) -> Iterator[dict[str, Any]]:
    """Run a trial for each GPU and framework: those in `only`, or else all that are installed."""
    installed = report["frameworks"]
    names = [name for name in FRAMEWORKS if (name in only if only else installed[name])]
    for name in (_DRIVER, *names):
        for gpu in report["gpus"] or [None]:
            label = name if gpu or name != _DRIVER else "python"
            result, detail = _check(name, gpu) if installed.get(name, True) else ("failed", "not installed")
            yield {"gpu": gpu and gpu["index"], "framework": label, "result": result, "detail": detail}


def verdict(report: dict[str, Any]) -> str:
    results = {check["result"] for check in report["checks"]}
    if report["problems"] or "failed" in results:
        return "failed"
    return "incomplete" if "skipped" in results else "ok"


def _version(name: str) -> str | None:
    if not find_spec(name):
        return None
    for distribution in (name, f"{name}-cpu"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution)
    return "unknown version"


def _check(name: str, gpu: dict[str, Any] | None) -> tuple[str, str]:
    if gpu and gpu["lost"]:
        return "failed", "the driver reports this GPU lost"
    if gpu and gpu["mode"] == "prohibited":
        return "skipped", "it is in prohibited compute mode"
    if gpu and gpu["memory_free"] < _ROOM:
        return "skipped", f"the check needs {size(_ROOM)} free"
    try:
        trial = _run(name, gpu["uuid"] if gpu else None)
    except IsolateError as error:
        return "failed", str(error).partition("\n")[0]
    if trial is None:
        return "skipped", "others are using this GPU"
    seen = trial.metrics.get("gpus")
    if trial.error and not (seen and isinstance(trial.error, TrialOutOfMemory)):
        return "failed", f"the trial {trial.error.summary}"
    if gpu is None:
        return "ok", "a trial ran"
    if seen != [gpu["uuid"][4:]]:  # without "GPU-" or "MIG-"
        return "failed", f"a trial pinned to {gpu['uuid']} saw {seen}"
    if name == _DRIVER:
        return "ok", "pinned by UUID"
    if trial.ok:
        return "failed", f"a trial capped at {size(_CAP)} allocated {size(2 * _CAP)}"
    return "ok", f"pinned by UUID; a cap of {size(_CAP)} held"


def _run(name: str, gpu: str | None) -> Trial | None:
    given: dict[str, Any] = {"devices": [gpu], "memory": f"{_CAP // MIB}MB"} if gpu else {"devices": "cpu"}
    given |= {"backend": "auto" if name == _DRIVER else name, "output": "quiet", "progress": False}
    with warnings.catch_warnings(), contextlib.ExitStack() as owner:
        sweep = Sweep(owner, parse("doctor", given | {"trial_timeout": 180}), _probe)
        warnings.simplefilter("ignore")
        sweep.submit(0, name, (name,))
        deadline = time.monotonic() + _PATIENCE
        while not (sweep.waiting and time.monotonic() > deadline):
            for trial in [event for event in sweep.poll() if isinstance(event, Trial)]:
                return trial
    return None


# In the trial


def _probe(name: str) -> None:
    """Say which GPUs CUDA shows, then go over the cap, which should raise."""
    on_gpu = bool(_context.current().gpus)
    if name != _DRIVER:
        FRAMEWORKS[name].allocate(_CAP // 8, on_gpu)
    if on_gpu:
        _context.report(gpus=visible_uuids())
        if name != _DRIVER:
            FRAMEWORKS[name].allocate(2 * _CAP, on_gpu)
