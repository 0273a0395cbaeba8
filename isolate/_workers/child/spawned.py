"""A spawned worker before it has a trial: it imports what a template would have."""

from __future__ import annotations

import atexit
import contextlib
import io
import os
import sys
from typing import NoReturn

from isolate._system import processes
from isolate._workers.wire.pipes import ChildEnd, multiprocess

from . import worker
from .preloading import Preloader


def main(folder: str, channel: ChildEnd) -> NoReturn:
    processes.become_worker()
    multiprocess.set_start_method(None, force=True)  # a trial may use the library too
    with contextlib.suppress(OSError):
        os.chdir(folder)
    _silence()
    order = channel.receive()
    preloader = Preloader(channel.send)
    if order is None or not preloader.load(order) or (streams := channel.receive()) is None:
        atexit._run_exitfuncs()  # they remove what the imports made
        os._exit(0)
    for descriptor, target in ((streams.stdout, 1), (streams.stderr, 2)):
        os.dup2(descriptor.fd, target)
        descriptor.close()
    worker.serve(channel, streams.stacks.detach(), preloader.brought, exit_code=0)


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
