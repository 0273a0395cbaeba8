"""Running a program of tests/state/programs twice: with `run` as a plain loop, and with `run` as a sweep."""

import json
import os
import re
import shutil
import sys

from support import ROOT, Script

PROGRAMS = ROOT / "tests" / "state" / "programs"
EVERY_WAY = ("map", "imap", "pool", "reusing pool", "joblib", "launch", "optimize")
OFFLINE = {
    **dict.fromkeys(("DO_NOT_TRACK", "MLFLOW_DISABLE_TELEMETRY", "WANDB_SILENT"), "true"),
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    **{"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"},
}


class Program:
    """A copy in `folder` of the program `name`.py, or `name`/train.py, and of all that lies beside it."""

    def __init__(self, name, folder):
        source = PROGRAMS / name / "train.py" if (PROGRAMS / name).is_dir() else PROGRAMS / f"{name}.py"
        _copy(PROGRAMS / "site-packages", folder / "site-packages")
        _copy(source.parent, folder)
        self._folder = folder
        self._path = folder / source.name
        self._started = []

    def edit(self, old, new, file=None):
        """Make a variant, by replacing text in the program or in a file beside it."""
        path = self._folder / file if file else self._path
        text = path.read_text()
        assert old in text
        path.write_text(text.replace(old, new))
        return self

    def extend(self, lines):
        self._path.write_text(self._path.read_text() + "\n".join(lines) + "\n")
        return self

    def drop_last_print(self):
        """Make the variant in which the caller reads nothing after the sweep."""
        *kept, last = self._path.read_text().splitlines(keepends=True)
        assert last.startswith("print(")
        self._path.write_text("".join(kept))
        return self

    def start(self, ways=("map",), *, on=None, env=None):
        """Return the running `support.Script`. `on` is a simulated machine."""
        variables = dict(os.environ, ISOLATE_STATE_DIR=str(self._folder / "bookings"))
        if on:
            variables = on.env({k: v for k, v in variables.items() if not k.startswith("CUDA_")})
        paths = [str(self._folder / "site-packages"), variables.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        variables |= OFFLINE | {"WAYS": ",".join(ways)} | (env or {})
        running = Script([sys.executable, str(self._path)], self._folder, variables, self._path.stem)
        self._started.append(running)
        return running

    def kill(self):
        for running in self._started:
            running.kill()

    def run(self, ways=("map",), **settings):
        """Return what the program told, and the warnings that isolate gave in its own process."""
        running = self.start(ways, **settings)
        told = running.finish()
        said = re.findall(rf"SAID {running.pid} (.*)", running.stdout)
        return told, [json.loads(text) for text in dict.fromkeys(said)]

    def same(self, expected, ways=("map",), **settings):
        """The sweeps give the loop's answer, which is `expected`, and say nothing."""
        assert self.run(["loop"], **settings) == ([expected], [])
        assert self.run(ways, **settings) == ([expected], [])

    def said(self, line, *words):
        """There is one warning. It names the program's line that holds `line`, the words and a fix."""
        _, (warning,) = self.run()
        self._check(warning, line, words)

    def refused(self, line, *words, ways=("map",), **settings):
        """The loop runs, and each way ends with a StateError that names the line, the words and a fix."""
        self.run(["loop"], **settings)
        for way in ways:
            running = self.start([way], **settings)
            running.finish(code=1)
            assert "isolate.StateError: " in running.stderr, running.stderr
            self._check(running.stderr.rpartition("isolate.StateError: ")[2], line, words)

    def _check(self, message, line, words):
        for word in (*words, "Fix: "):
            assert word in message
        if line:
            lines = self._path.read_text().splitlines()
            number = next(n for n, text in enumerate(lines, 1) if line in text)
            assert f"{self._path.name}, line {number}:" in message


def _copy(source, target):
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, target, ignore=ignore, copy_function=shutil.copyfile, dirs_exist_ok=True)
