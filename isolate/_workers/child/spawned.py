"""A spawned worker before it has a trial: it imports what a template would have."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import sys
import time
from typing import NoReturn

from isolate._gpu.driver import has_started_cuda
from isolate._system import origins, processes
from isolate._workers.wire import orders
from isolate._workers.wire.pipes import ChildEnd, multiprocess

from . import worker
from .environment import assign
from .imports import import_if_installed


def main(folder: str, channel: ChildEnd) -> NoReturn:
    processes.become_worker()
    multiprocess.set_start_method(None, force=True)  # a trial may use the library too
    with contextlib.suppress(OSError):
        os.chdir(folder)
    _silence()
    order = channel.receive()
    brought = _preload(order, channel) if order else None
    if brought is None or (streams := channel.receive()) is None:
        atexit._run_exitfuncs()  # they remove what the imports made
        os._exit(0)
    for descriptor, target in ((streams.stdout, 1), (streams.stderr, 2)):
        os.dup2(descriptor.fd, target)
        descriptor.close()
    worker.serve(channel, streams.stacks.detach(), brought, exit_code=0)


def _silence() -> None:
    """These objects stay, with the trial's pipes underneath. Those that Python made may be a console's, or None."""
    with open(os.devnull, "wb") as nowhere:
        for name, fd in (("stdout", 1), ("stderr", 2)):
            os.dup2(nowhere.fileno(), fd)
            buffer = open(fd, "wb", buffering=0 if os.environ.get("PYTHONUNBUFFERED") else -1, closefd=False)  # noqa: SIM115
            is_raw = isinstance(buffer, io.RawIOBase)
            stream = io.TextIOWrapper(buffer, "utf-8", "backslashreplace", "\n", True, write_through=is_raw)
            vars(stream)["mode"] = "w"
            for each in (name, f"__{name}__"):
                setattr(sys, each, stream)


def _preload(order: orders.Preload, channel: ChildEnd) -> dict[str, set[str]] | None:
    """Return the packages that came with each one, or None if an import has spoilt this process."""
    assign(order.visibility)
    brought: dict[str, set[str]] = {}
    gc.disable()  # imports make few cycles, and collecting meanwhile takes a fifth of their time
    for name in order.modules:
        channel.send(orders.Importing(name, {}))
        before, began = set(sys.modules), time.monotonic()
        imported = import_if_installed(name)
        new = sys.modules.keys() - before
        packages = {origins.top(module) for module in new}
        # Either must wait for the trial's GPU, cap and files.
        own = next(filter(origins.is_users, new), None)
        problem = f"imports your own {own}" if own else "starts CUDA" if has_started_cuda() else ""
        if new and (problem or not imported):
            channel.send(
                orders.Unfit(name, sorted(packages), problem * imported, time.monotonic() - began, False)
            )
            return None
        brought.setdefault(origins.top(name.partition(":")[0]), set()).update(packages - before)
    gc.enable()
    gc.freeze()  # so that the worker's exit looks only at what the trial has made
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    channel.send(orders.Importing(None, {}))
    return brought
