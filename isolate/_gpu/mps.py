"""A sweep's own MPS daemon."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import subprocess
import sys
import threading
from collections.abc import Collection

from isolate._errors import DeviceError

from . import mps_control
from .mps_control import LOCATION, PATIENCE, PIPES, PROGRAM
from .variables import VISIBLE

_START_LIMIT = 20.0
# Names of folders that are no longer in use. A template serves one name, so a new one would cost its imports.
_spare: list[str] = []


class Daemon:
    """It serves a fixed set of GPUs, and can be started again for another while it has no clients."""

    def __init__(self, uuids: Collection[str]) -> None:
        if not (program := shutil.which(PROGRAM)):
            raise DeviceError(
                f"mps=True needs {PROGRAM}, which is not on the PATH. It comes with NVIDIA's driver for Linux, "
                "and not for Windows or WSL 2. Install it, or leave out mps=True."
            )
        if len(uuids) > 1 and any(uuid.startswith("MIG-") for uuid in uuids):
            raise DeviceError("mps=True can serve a MIG slice only by itself. Choose one with devices=.")
        # Not under TMPDIR: its sockets need a short path, on a local disk.
        self.folder = _spare.pop() if _spare else f"/tmp/isolate-mps-{os.urandom(6).hex()}"
        # A keeper needs them too, to end its clients.
        self.variables = {PIPES: self.folder, LOCATION: os.path.abspath(program)}
        self.gpus: list[str] = []
        self.outsiders: set[int] = set()
        self._parent: subprocess.Popen[bytes] | None = None
        self._attached: set[int] = set()
        self._doubted: set[int] = set()
        self._is_silent = False
        self._asking: threading.Thread | None = None

    @property
    def works(self) -> bool:
        return not self._is_silent and mps_control.daemon_of(self.folder) is not None

    def start(self, uuids: list[str]) -> None:
        """Raises OSError."""
        self.stop()
        os.mkdir(self.folder, 0o700)
        own = {**self.variables, "CUDA_MPS_LOG_DIRECTORY": self.folder, VISIBLE: ",".join(uuids)}
        self._parent = parent = subprocess.Popen(
            [sys.executable, "-I", "-S", mps_control.__file__, self.folder, str(os.getpid())],
            env=os.environ | own,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            bufsize=0,
        )
        assert parent.stdout
        poller = select.poll()
        poller.register(parent.stdout, select.POLLIN)
        if (said := parent.stdout.read(4096) if poller.poll(_START_LIMIT * 1000) else b"") != b"\n":
            self.stop()
            raise OSError(f"{PROGRAM} -d failed: {said.decode(errors='replace').strip() or 'no answer'}")
        self.gpus, self._is_silent = uuids, False

    def check(self, pids: set[int]) -> None:
        """Take the trials' processes that are on a GPU. Those that are no clients come to be in `outsiders`."""
        if not (self._asking and self._asking.is_alive()):
            self._attached &= pids
            self.outsiders &= pids
            if unknown := pids - self._attached:
                self._asking = threading.Thread(target=self._ask, args=(unknown,), daemon=True)
                self._asking.start()

    def _ask(self, pids: set[int]) -> None:
        clients = mps_control.clients(self.folder)
        self._is_silent = clients is None
        if clients is not None:
            self._attached = set(clients)
            missing = pids - self._attached
            # Twice in a row, since one that is leaving may be off the list and still on the GPU.
            self.outsiders, self._doubted = missing & self._doubted, missing

    def stop(self) -> None:
        parent, self._parent, self.gpus = self._parent, None, []
        if parent:
            with contextlib.suppress(subprocess.TimeoutExpired):  # it then goes on by itself
                parent.communicate(b"\n", timeout=2 * PATIENCE + 2)

    def close(self) -> None:
        self.stop()
        if not os.path.exists(self.folder):
            _spare.append(self.folder)


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_spare.clear)
