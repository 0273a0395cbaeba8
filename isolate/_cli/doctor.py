"""`isolate doctor`: what this machine has, and whether pins and caps really hold on it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import time
import uuid
import warnings
from collections.abc import Collection, Iterator
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import psutil

from isolate import __version__, _context
from isolate._api.options import parse
from isolate._api.sweep.sweep import Sweep
from isolate._backend import Backend, known_backends
from isolate._errors import IsolateError, TrialOutOfMemory
from isolate._gpu import nvml, visibility
from isolate._gpu.bookings import BookingFiles, Entry
from isolate._gpu.variables import VISIBLE
from isolate._results.results import Trial
from isolate._system import conventions, resources
from isolate._text import GIB, MIB, size

_CAP = 128 * MIB
_ROOM = GIB  # for a context and twice the cap: only the cap may be what refuses the large allocation
_PATIENCE = 5.0  # with a card that others have booked
_DRIVER = "driver"  # the check that needs no framework
FRAMEWORKS = {name: b for name, b in known_backends().items() if type(b).allocate is not Backend.allocate}


def inspect() -> dict[str, Any]:
    """Describe the machine, without running anything on a GPU."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they advise running the doctor; the checks show the cause
        seen = visibility.visible(os.environ)
    problems = [seen.problem] if seen.problem else []
    sweeps: dict[str, Entry] = {}
    try:
        with contextlib.closing(BookingFiles()) as shared:
            sweeps = shared.others()
    except OSError as error:
        problems.append(f"sweeps cannot see each other's bookings ({error}): set ISOLATE_STATE_DIR")
    return {
        "isolate": __version__,
        "python": platform.python_version(),
        "cores": resources.usable_cores(),
        "cuda_visible_devices": os.environ.get(VISIBLE),
        "gpus": [_describe(index, gpu, sweeps) for index, gpu in enumerate(seen.gpus)],
        "frameworks": {name: _version(name) for name in FRAMEWORKS},
        "problems": problems,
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


def _describe(index: int, gpu: nvml.Gpu, sweeps: dict[str, Entry]) -> dict[str, Any]:
    memory = nvml.memory(gpu)
    booked = {
        int(name.partition("-")[0]): sum(b.size for b in entry.bookings if gpu.uuid in b.gpus)
        for name, entry in sweeps.items()
        if not entry.scope and any(gpu.uuid in booking.gpus for booking in entry.bookings)
    }
    return {
        "index": index,
        "uuid": gpu.uuid,
        "name": gpu.name,
        "lost": memory is None,
        "mode": "prohibited" if gpu.prohibited else "exclusive" if gpu.exclusive else "default",
        "memory_total": memory and memory.total,
        "memory_free": memory and memory.total - memory.used,
        "users": [_user(pid, held) for pid, held in nvml.processes(gpu).items()],
        "sweeps": [{"pid": pid, "memory": total} for pid, total in booked.items()],
    }


def _user(pid: int, held: int) -> dict[str, Any]:
    name = user = None
    with contextlib.suppress(psutil.Error):
        name, user = psutil.Process(pid).name(), psutil.Process(pid).username()
    return {"pid": pid, "name": name, "user": user, "memory": held or None}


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
        _context.report(gpus=_visible_uuids())
        if name != _DRIVER:
            FRAMEWORKS[name].allocate(2 * _CAP, on_gpu)


def _visible_uuids() -> list[str]:
    cuda = ctypes.CDLL(conventions.CUDA_LIBRARY)
    number, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    if code := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(number)):
        raise RuntimeError(f"CUDA does not start (error {code})")
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", cuda.cuDeviceGetUuid)  # the older one cannot name a slice
    return [str(uuid.UUID(bytes=raw.raw)) for index in range(number.value) if not get_uuid(raw, index)]
