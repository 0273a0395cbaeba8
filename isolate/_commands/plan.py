"""In the caller: the commands that a function holds, and what can be prepared for them."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from isolate._api.options import Options
from isolate._backend import Backend
from isolate._gpu.variables import CHOSEN_IN_TEXT, VISIBLE
from isolate._gpu.visibility import devices
from isolate._results.results import Trial
from isolate._state.remarks import Remark
from isolate._system import is_portable, origins

from . import locating, reading
from .command import Command
from .command_host import Commands
from .metric_kinds import MetricKinds
from .scripts import Head, PythonScript

_OURS = ("isolate._commands.command", "isolate._commands.running")
_SET_AFTER_A_FORK = {"-u", "-B"}
_MOST_BYTES = 16 << 20


def environment_of(options: Options) -> dict[str, str]:
    """Return the variables by which programs are found."""
    merged = {**os.environ, **options.env}
    return {name: text for name, text in merged.items() if text is not None}


class CommandPlan:
    """Reads each script once, so that edits made during a sweep do not reach its trials."""

    def __init__(self, options: Options, frameworks: Sequence[Backend]) -> None:
        self._options, self._frameworks = options, frameworks
        self._scripts: dict[Head, tuple[PythonScript, list[str]] | None] = {}
        self._sources: dict[str, bytes] = {}
        self.words: list[str] = []
        self._kinds = MetricKinds()

    def review(self, functions: Sequence[Command], is_alone: bool) -> Iterator[Remark]:
        heads = _heads_of(functions)
        self._kinds.names.update(name for function in functions for name in function.metrics)
        self.words = [word for head in heads for word in head.words]
        if is_alone and not self._options.cluster:  # a cluster's nodes may have programs of their own
            for head in heads:
                locating.locate(head, environment_of(self._options))
        return self._remarks(heads)

    def guests(self, functions: Sequence[Command]) -> Commands:
        return self._commands(_heads_of(functions), is_alone=False)

    def guests_of_point(self, function: Command, params: Mapping[str, Any]) -> tuple[Any, Commands]:
        head = function.head(params)
        return head and tuple(head), self._commands([head] if head else [], is_alone=True)

    def _commands(self, heads: Iterable[Head], is_alone: bool) -> Commands:
        found = list(filter(None, map(self._read, heads)))
        modules = [name for _, preloaded in found for name in preloaded]
        if not is_alone and (self._options.ranks > 1 or "ranks" in self._options.by_point):
            modules = []  # a rank's worker would open a context of its own with them
        return Commands(
            tuple(script for script, _ in found), is_alone, tuple(dict.fromkeys([*_OURS, *modules]))
        )

    def ended(self, trial: Trial) -> Iterable[str]:
        return self._kinds.warnings_after(trial)

    def source_of(self, path: str) -> bytes | None:
        return self._sources.get(path)

    def _remarks(self, heads: Iterable[Head]) -> Iterator[Remark]:
        """Point out a Python that is not ours by accident, and another program that would undo its pinning."""
        others = [head for head in heads if not self._read(head)]
        environment = environment_of(self._options)
        for name in dict.fromkeys(head.words[0] for head in others if head.words[1:]):
            found = shutil.which(name, path=environment.get("PATH"))
            if (
                found
                and found != name
                and locating.is_python(name)
                and not locating.as_ours(found, (), environment)
            ):
                text = (
                    f"{name} is {found}, not the Python that runs isolate, so its script runs as any other "
                    f"program would. Fix: write {sys.executable}; or the other's full path, if you mean it."
                )
                yield Remark((), text, is_error=False)
        for file, source in (each for head in others for each in _files_of(head)):
            if (match := CHOSEN_IN_TEXT.search(source)) and self._has_a_choice_of_gpus():
                line = source.count(b"\n", 0, match.start()) + 1
                text = (
                    f"{file}, line {line} sets {VISIBLE}, so its trials would leave the GPUs that "
                    "they are given. Fix: remove that, and choose GPUs with devices= or --devices."
                )
                yield Remark((str(file), os.path.basename(file)), text)

    def _has_a_choice_of_gpus(self) -> bool:
        is_narrowed = os.environ.get(VISIBLE, "") not in ("", "0", "-1")
        return self._options.devices != "cpu" and bool(self._options.cluster or is_narrowed or devices()[1:])

    def _read(self, head: Head) -> tuple[PythonScript, list[str]] | None:
        if head not in self._scripts:
            self._scripts[head] = None
            with contextlib.suppress(OSError):  # the trial may find it all the same, or will say so
                if script := locating.locate(head, environment_of(self._options)):
                    self._scripts[head] = self._prepare(script)
        return self._scripts[head]

    def _prepare(self, script: PythonScript) -> tuple[PythonScript, list[str]]:
        script, names = reading.read(script, [backend.module for backend in self._frameworks])
        self._sources.update((os.path.abspath(path), text) for path, text in script.sources)
        if is_portable() or not _can_fork(script):
            return script, []
        modules = list(script.early)
        for backend in self._frameworks:
            if backend.module in script.packages and not script.sets_variables:
                modules += backend.preload(names)
        return script._replace(can_fork=True), modules


def _heads_of(commands: Sequence[Command]) -> list[Head]:
    return [head for command in commands for head in command.heads()]


def _can_fork(script: PythonScript) -> bool:
    """A template has the caller's flags and finds the caller's packages, which the script must share."""
    flags = {*script.flags} ^ {*locating.python_line([word for word in sys.orig_argv if word != "-i"]).flags}
    theirs = list(filter(origins.is_installed_path, script.path))
    inside = tuple(
        folder + os.sep for folder in theirs
    )  # packages add folders of their own, for what they bundle
    ours = [folder for folder in map(str, sys.path) if origins.is_installed_path(folder)]
    same_packages = [f for f in ours if f in theirs or not f.startswith(inside)][: len(theirs)] == theirs
    return flags <= _SET_AFTER_A_FORK and same_packages and not script.head.variables


def _files_of(head: Head) -> list[tuple[str, bytes]]:
    """Read another program, or its script, if the command names it by its path."""
    files = []
    for word in dict.fromkeys((head.words[0], head.words[-1])):
        if os.path.isfile(word) and not locating.is_python(word):
            with contextlib.suppress(OSError), open(word, "rb") as file:
                files.append((word, file.read(_MOST_BYTES)))
    return files
