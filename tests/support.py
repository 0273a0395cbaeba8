"""Helpers for tests that run users' scripts as real processes."""

import contextlib
import json
import subprocess
import time
import uuid
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"

# What every script run by the `script` fixture starts with.
PRELUDE = """\
import json, os, sys, time
from pathlib import Path
import isolate
MIB, GIB = 1 << 20, 1 << 30
def tell(value): print("TOLD", json.dumps(value), flush=True)
def wait_for(condition, limit=120):
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
def private_mib():
    "This process's share of anonymous memory: what it has written, as against mapped."
    return int(Path("/proc/self/smaps_rollup").read_text().split("Pss_Anon:")[1].split()[0]) >> 10
def meet(count, group="meet"):
    "Return once `count` processes are here."
    Path(f"{group}.{os.getpid()}").touch()
    wait_for(lambda: len(list(Path().glob(f"{group}.*"))) >= count)
"""


def wait_for(condition, limit=120):
    deadline = time.monotonic() + limit
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return found


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Script:
    """A running script. Its output goes to files, so it can be read at any time."""

    def __init__(self, command, folder, env, name):
        self._mark = uuid.uuid4().hex
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env=env | {"ISOLATE_TEST_MARK": self._mark},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )
        self.pid = self.process.pid

    @property
    def stdout(self):
        return self._out.read_text(errors="replace")

    @property
    def stderr(self):
        return self._err.read_text(errors="replace")

    @property
    def told(self):
        """Everything that the script itself has passed to `tell`."""
        return [json.loads(line[5:]) for line in self.stdout.splitlines() if line.startswith("TOLD ")]

    def finish(self, code=0, limit=280):
        """Wait for the exit, check its code and that nothing is left running, and return `told`."""
        assert self.process.wait(limit) == code, f"{self.stdout[-3000:]}\n{self.stderr[-6000:]}"
        wait_for(lambda: not self.descendants(), limit=5)
        return self.told

    def descendants(self):
        """Every live process that the script started, wherever it has been reparented to."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid != self.pid and process.environ().get("ISOLATE_TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def kill(self):
        self.process.kill()
        self.process.wait()
        for process in self.descendants():
            with contextlib.suppress(psutil.Error):
                process.kill()
