"""One run of a command: what it is given, and its value or its error."""

from __future__ import annotations

import contextlib
import os
import random
import re
import sys
import time
from collections.abc import Mapping
from typing import Any

from isolate import _context
from isolate._backend import Backend, Settings, known_backends, known_libraries
from isolate._errors import TrialError, warn
from isolate._state.files import observer
from isolate._state.pickles.parcel import pack, unpack
from isolate._system import conventions, is_portable, origins, processes, tree
from isolate._workers.child.frameworks import derived_seed
from isolate._workers.wire import messages
from isolate._workers.wire.blob import Descriptor
from isolate._workers.wire.sightings import Saw

from . import command_host, locating
from .failure import LastOutput
from .metrics import Matcher
from .output import Output
from .process import Process
from .scripts import PythonScript, RunScript, ScriptEnded

# Held in a buffer, a program's lines would reach neither the live view nor stall_timeout. They are read as UTF-8.
_READABLE_OUTPUT = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}


class CommandRun:
    """Works outside a trial too, where nothing is pinned."""

    def __init__(
        self, variables: Mapping[str, str], words: list[str], patterns: Mapping[str, re.Pattern[str]]
    ) -> None:
        self._variables, self._words, self._patterns = variables, words, patterns
        self._head = locating.head_of(variables, words)
        self._value: dict[str, Any] = {}
        self._matcher = Matcher(patterns)
        self._last = LastOutput()
        self._ended = ScriptEnded("", None, None, None)
        self._script: PythonScript | None = None
        self._pruned: messages.Pruned | None = None
        host = self._host = command_host.current()
        known = [*known_backends().values(), *known_libraries()] if host is None else []
        self._packed = host.setup.job.backends if host else pack({"backends": known, "backend": []}, ())
        self._backends: list[Backend]
        self._backends, chosen = unpack(self._packed)
        self._settings = host.setup.settings if host else {}
        settings = Settings(**self._settings, warn=self._warn)

        self._pinned = {
            name: text for backend in chosen for name, text in backend.environment(settings).items()
        }
        self._pinned |= host.setup.pinned if host else {}
        for name in [name for name, text in variables.items() if self._pinned.get(name, text) != text]:
            self._warn(
                f"A command tried to change {name}. isolate sets it for each trial, so that was ignored."
            )
        self._environment = _changed({**os.environ, **variables}, self._pinned)
        self._caps: dict[str, str | None] = {}  # a script's children read them too
        for backend in chosen:
            self._caps |= backend.program_environment(settings, self._environment)

    def value(self) -> dict[str, Any]:
        """Run it to its end."""
        children = _started_here()
        with contextlib.ExitStack() as owner:
            output = self._output = Output(owner, is_ordered=bool(self._patterns))
            stop_timeout = self._host.setup.job.stop_timeout if self._host else None
            process = self._process = Process(owner, output, stop_timeout)
            self._start(process, owner)
            if self._host:
                owner.enter_context(process.standing_in(self._host.stacks_fd))
            code = process.follow(self._on_output, self._on_message)
        if self._pruned:
            raise self._pruned
        if code:
            raise self._failure(code)
        if (
            self._host
            and self._host.commands.is_alone
            and not self._script
            and children is not None
            and _has_left_some(children)
        ):
            self._warn(
                "A command ended while processes that it started were still running. They end with its trial. "
                "Fix: have it wait for them; in a shell script, with `wait`."
            )
        for name in self._patterns.keys() - self._value.keys() if _context.current().rank == 0 else ():
            self._warn(
                f"The metric {name!r} matched no line of a command's output, so it is missing from that "
                f"trial's value. Its pattern is: {self._patterns[name].pattern}"
            )
        return self._value

    def _start(self, process: Process, owner: contextlib.ExitStack) -> None:
        host, environment = self._host, _changed(self._environment, self._caps)
        rendezvous = host.rendezvous if host else None
        if host:
            host.rendezvous = None
        script = self._script = self._known_script() or locating.locate(self._head, environment)
        if observer.active:
            observer.active.command_starts([*self._words, *self._variables.values()], script is not None)
        if script is None:
            if conventions.UNWATCHED and self._settings.get("memory_limit"):
                self._warn(
                    f"{self._words[0]} is held to its cap only if its framework reads one from a variable: "
                    f"{conventions.UNWATCHED}. Fix: run a Python script with {sys.executable}."
                )
            if rendezvous:
                rendezvous.close()  # so that the program can listen on MASTER_PORT itself
            return process.start_program(self._words, _READABLE_OUTPUT | environment)
        server = (
            host.server if host and host.suits(script) and not host.has_changed(self._environment) else None
        )
        if server and owner.enter_context(server.reserved()):
            process.start_fork(server)
        else:
            process.start_interpreter(script, environment)
        assert process.channel
        process.channel.send(self._order(script, environment, rendezvous))

    def _order(
        self, script: PythonScript, environment: dict[str, str], rendezvous: Descriptor | None
    ) -> RunScript:
        host, settings = self._host, self._settings
        if host and script.sets_threads and not host.setup.job.threads:  # our defaults would overrule it
            given = {**host.setup.job.environment, **host.setup.job.env}
            ours = [name for name in environment if name.endswith("_NUM_THREADS") and name not in given]
            environment, settings = _changed(environment, dict.fromkeys(ours)), settings | {"threads": None}
        return RunScript(
            script,
            self._words[len(self._head.words) :],
            os.getcwd(),
            environment,
            self._pinned,
            _context.current(),
            settings,
            self._packed,
            list(sys.path),
            measure=bool(host and host.setup.measure),
            rendezvous=rendezvous,
            stacks=Descriptor(os.dup(host.stacks_fd)) if host else None,
            observed=observer.active.observed if observer.active else None,
        )

    def _known_script(self) -> PythonScript | None:
        """Return the script as the caller read it, unless the trial has moved to another folder."""
        for script in self._host.commands.scripts if self._host else ():
            if script.head == self._head and (
                script.folder == os.getcwd() or not os.path.isdir(script.folder)
            ):
                if script.executable == sys.executable:
                    return script
                own = [folder for folder in script.path if not origins.is_installed_path(folder)]
                return script._replace(path=(*own, *filter(origins.is_installed_path, sys.path)))  # on a node
        return None

    def _on_output(self, stream: int, data: bytes) -> None:
        target = sys.stdout if stream == 1 else sys.stderr
        target.flush()
        if hasattr(target, "buffer"):
            target.buffer.write(data)
        else:  # a notebook's
            target.write(data.decode(errors="replace"))
        target.flush()
        self._last.add(data, may_be_error=stream == 2 or self._output.is_merged)
        with self._host.channel.corked() if self._host else contextlib.nullcontext():
            for metrics in self._matcher.feed(stream, data):
                self._on_message(messages.Report(metrics))

    def _on_message(self, message: object) -> None:
        host, script = self._host, self._script
        match message:
            case messages.Report(metrics):
                self._value |= metrics
                self._report(metrics)
            case messages.Warn(text):
                self._warn(text)
            case messages.Paused() | messages.StartAgain():
                self._send(message)
            case messages.Stopping() if host and not self._pruned:  # or the signal was ours
                self._send(message)
            case Saw(sightings) if observer.active:
                observer.active.add(sightings)
            case messages.Imported(modules):
                # Only parts of what is preloaded anyway: no other run of the script can be harmed by those.
                if host and script and host.suits(script) and not script.sets_variables:
                    parts = [module for module in modules if origins.top(module[0]) in script.packages]
                    self._send(messages.Imported(tuple(parts)))
            case ScriptEnded(_, _, peak, overhead):
                self._ended = message
                if host and peak is not None:
                    host.peak, host.overhead = max(peak, host.peak or 0), overhead

    def _report(self, metrics: dict[str, Any]) -> None:
        try:
            _context.report(**metrics)
        except messages.Pruned as pruned:
            # It is raised once the program has ended, and its last words are in the log.
            self._pruned = pruned
            self._process.ask_to_end()

    def _failure(self, code: int) -> TrialError:
        exception, fault = self._ended.error, self._ended.fault
        if not exception and not fault:
            fault = self._last.fault(self._backends)
        for text in () if fault else self._last.refusals(self._caps):
            self._warn(text)
        error = self._last.error(self._words, code, exception, fault)
        error.index = _context.current().index or 0
        if self._host:
            self._host.failure = error, fault
        return error

    def _warn(self, text: str) -> None:
        if self._host:
            self._send(messages.Warn(text))
        else:
            warn(text)

    def _send(self, message: object) -> None:
        assert _context.worker
        _context.worker.send(message)


def of_the_trial(name: str) -> str:
    """Return the text of {directory}, {index} or {seed}."""
    here, host = _context.current(), command_host.current()
    if name == "directory":
        return str(here.directory)
    if name == "index":
        return str(here.index or 0)
    if here.seed is not None:
        return str(here.seed)
    # The trial's own stream, as every rank and attempt of it sees it.
    sweep = host.setup.job.state.random if host else {"random": random.getrandbits(31)}
    return str(derived_seed(sweep, "random", here.index or 0, 0, 0))


def _started_here() -> set[int] | None:
    """A forked worker adopts what its command leaves behind, and a spawned one has it in its tree."""
    return processes.own_tree() if is_portable() else tree.own_children()


def _has_left_some(earlier: set[int]) -> bool:
    """Helpers get a moment to follow their program."""
    deadline = time.monotonic() + 1
    while left := any(map(processes.is_alive, (_started_here() or earlier) - earlier)):
        if time.monotonic() > deadline:
            break
        time.sleep(0.02)
    return left


def _changed(environment: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    return {name: text for name, text in {**environment, **changes}.items() if text is not None}
