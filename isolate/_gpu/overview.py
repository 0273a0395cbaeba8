"""This machine's GPUs and who uses them, as plain data. Nothing here runs on a GPU."""

from __future__ import annotations

import contextlib
import os
import warnings
from typing import Any, NamedTuple

import psutil

from . import nvml, visibility
from .bookings import BookingFiles, SweepBookings


class Overview(NamedTuple):
    gpus: list[dict[str, Any]]  # in CUDA's order, as `isolate doctor --json` shows them
    problems: list[str]


def overview() -> Overview:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they advise running the doctor, whose checks show the cause
        seen = visibility.visible(os.environ)
    problems = [seen.problem] if seen.problem else []
    sweeps: dict[str, SweepBookings] = {}
    try:
        with contextlib.closing(BookingFiles()) as shared:
            sweeps = shared.others()
    except OSError as error:
        problems.append(f"sweeps cannot see each other's bookings ({error}): set ISOLATE_STATE_DIR")
    return Overview([_describe(index, gpu, sweeps) for index, gpu in enumerate(seen.gpus)], problems)


def _describe(index: int, gpu: nvml.Gpu, sweeps: dict[str, SweepBookings]) -> dict[str, Any]:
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
