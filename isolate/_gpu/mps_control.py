"""Talking to MPS's control daemon. Every call has a time limit.

Run as a script, with the standard library alone, it is the parent that a private daemon lacks: it starts one,
and ends it when its own input ends or the caller dies.
"""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable

PROGRAM = "nvidia-cuda-mps-control"
LOCATION = "ISOLATE_MPS_CONTROL"  # of the program, for trials, whose PATH may be another
PIPES = "CUDA_MPS_PIPE_DIRECTORY"
PATIENCE = 3.0  # seconds for one call
_LAST_CLIENTS = 35.0  # a dead caller's trials may be saving, and their keeper needs the daemon to end them


def ask(folder: str, command: str) -> list[str] | None:
    """Return the words of the answer; None if there is no daemon, or it is silent."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            [os.environ.get(LOCATION, PROGRAM)],
            input=f"{command}\n",
            env={**os.environ, PIPES: folder},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            errors="replace",
            timeout=PATIENCE,
            check=True,
            start_new_session=True,  # a second Ctrl-C must not cut it short
        ).stdout.split()
    return None


def clients(folder: str) -> dict[int, str] | None:
    """Return each client's server; None if the daemon does not say."""
    if (servers := ask(folder, "get_server_list")) is None:
        return None
    found = {}
    for server in filter(str.isdigit, servers):
        if (pids := ask(folder, f"get_client_list {server}")) is None:
            return None
        found.update({int(pid): server for pid in pids if pid.isdigit()})
    return found


def daemon_of(folder: str) -> int | None:
    """Return the pid of a live daemon."""
    with contextlib.suppress(OSError, ValueError), open(f"{folder}/{PROGRAM}.pid") as file:
        pid = int(file.read())
        with open(f"/proc/{pid}/stat") as status:
            return None if status.read().rpartition(") ")[2].startswith("Z") else pid
    return None


def _wait(condition: Callable[[], object], limit: float) -> bool:
    deadline = time.monotonic() + limit
    while not (is_met := bool(condition())) and time.monotonic() < deadline:
        time.sleep(0.02)
    return is_met


def _keep(folder: str, caller: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # a batch system's; ignoring it would be inherited
    try:
        with open(f"{folder}/start.log", "w+") as log:  # a pipe would be held open by the daemon
            with contextlib.suppress(subprocess.TimeoutExpired):
                subprocess.run([PROGRAM, "-d"], stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=10)
            if not _wait(lambda: daemon_of(folder) and clients(folder) is not None, PATIENCE):
                log.seek(0)
                return print(" ".join(log.read().split()) or "it does not answer", flush=True)
        print(flush=True)
        # The pipe is no sign of life: a process that the caller forked may hold it open.
        while os.getppid() == caller and not select.select([0], [], [], 0.2)[0]:
            pass
        _wait(lambda: not clients(folder), _LAST_CLIENTS)
    finally:
        pid = daemon_of(folder)
        ask(folder, "quit")
        has_ended = _wait(lambda: not daemon_of(folder), 1.0)
        shutil.rmtree(folder, ignore_errors=True)
        if pid and not has_ended:
            os.killpg(os.getpgid(pid), signal.SIGKILL)  # with its server


if __name__ == "__main__":
    _keep(sys.argv[1], int(sys.argv[2]))
