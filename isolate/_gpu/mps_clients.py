"""Processes as clients of MPS, a site's or a sweep's own: whether they are, and ending them without harm."""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict, deque
from collections.abc import Collection

import psutil

from isolate._errors import DeviceError
from isolate._system import processes

from . import driver
from .faults import UNCONFIRMED
from .mps_control import PIPES, ask, clients, daemon_of
from .variables import VISIBLE

OUTSIDE = "used the GPU outside MPS"
OUTSIDE_ADVICE = f"Fix: let each of its processes inherit {PIPES}, or leave out mps=True."
_SITE = "/tmp/nvidia-mps"  # NVIDIA's default
_LEFT_ALONE = 30.0  # seconds; a daemon that is silent must not cost every signal a wait
_silent_until: dict[str, float] = {}
_terminated: deque[psutil.Process] = deque(maxlen=256)
refusals: deque[str] = deque(maxlen=1)  # for a sweep to pass on


def terminate(pids: Collection[int]) -> None:
    """Have MPS stop these processes' GPU work. Killed with work in flight, they can corrupt its other clients."""
    by_folder = defaultdict(list)
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            if (process := psutil.Process(pid)) not in _terminated:
                by_folder[process.environ().get(PIPES, _SITE)].append(process)
    for folder, members in by_folder.items():
        is_listening = time.monotonic() >= _silent_until.get(folder, 0)
        if is_listening and os.path.isdir(folder):
            _terminate_at(folder, members)


def _terminate_at(folder: str, members: list[psutil.Process]) -> None:
    began = time.monotonic()
    servers = clients(folder)
    for process in members:
        if not servers or process.pid not in servers:
            continue
        answer = ask(folder, f"terminate_client {servers[process.pid]} {process.pid}")
        _terminated.append(process)
        if answer != ["0"] and process.is_running():
            refusals.append(" ".join(answer or ["no answer"]))
        if answer is None:
            servers = None
            break
    if servers is None and time.monotonic() - began > 1:  # a folder that is left over fails at once
        _silent_until[folder] = time.monotonic() + _LEFT_ALONE
        refusals.append("no answer")


def confirm() -> None:
    """As a trial ends: raise if it has used a GPU outside MPS, or its children may have. CUDA says nothing of that."""
    folder, gpus = os.environ[PIPES], os.environ[VISIBLE].split(",")
    has_context = any(map(driver.has_context, range(len(gpus))))
    if not daemon_of(folder) or (has_context and os.getpid() not in (clients(folder) or ())):
        raise DeviceError(UNCONFIRMED)


processes.before_signal.append(terminate)
