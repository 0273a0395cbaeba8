"""One run of a command: what it is given, and its value or its error."""

from __future__ import annotations

import contextlib
import os
import random
import re
import shlex
import signal
import sys
from collections.abc import Mapping
from typing import Any

from .. import _context
from .._backend import Backend, Fault, Settings, known_backends, known_libraries
from .._child import command_host
from .._child.frameworks import derived_seed
from .._errors import TrialCrashed, TrialError, TrialFailed, TrialOutOfMemory, warn
from .._gpu import faults
from .._host import origins
from .._shipping.parcel import pack, unpack
from .._text import indent, printable, shorten
from .._wire import messages
from .._wire.blob import Descriptor
from .._wire.scripts import PythonScript, RunScript, ScriptEnded
from . import program
from .metrics import Matcher
from .process import Process

_TAIL_BYTES = 4096


class Run:
    """Works outside a trial too, where nothing is pinned."""

    def __init__(
        self, variables: Mapping[str, str], words: list[str], patterns: Mapping[str, re.Pattern[str]]
    ) -> None:
        self._words, self._patterns = words, patterns
        self._head = program.head_of(variables, words)
        self._value: dict[str, Any] = {}
        self._matchers = {1: Matcher(patterns), 2: Matcher(patterns)}
        self._tails = {0: b"", 2: b""}  # of both streams, and of stderr
        self._ended = ScriptEnded("", None, None, None)
        self._script: PythonScript | None = None
        host = self._host = command_host.host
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
        for name in variables.keys() & self._pinned.keys():
            self._warn(
                f"A command tried to change {name}. isolate sets it for each trial, so that was ignored."
            )
        self._environment = _changed({**os.environ, **variables}, self._pinned)
        self._caps: dict[str, str | None] = {}  # a script's children read them too
        for backend in chosen:
            self._caps |= backend.program_environment(settings, self._environment)

    def value(self) -> dict[str, Any]:
        """Run it to its end."""
        with contextlib.ExitStack() as owner:
            process = Process(owner)
            self._start(process, owner)
            if self._host:
                owner.enter_context(process.standing_in(self._host.stacks_fd))
            code = process.follow(self._on_output, self._on_message)
        if code:
            raise self._failure(code)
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
        script = self._script = self._known_script() or program.locate(self._head, environment)
        if script is None:
            if host:
                self._send(messages.Watch())
            if rendezvous:
                rendezvous.close()  # so that the program can listen on MASTER_PORT itself
            # Held in a buffer, its lines would reach neither the live view nor stall_timeout.
            return process.start_program(self._words, {"PYTHONUNBUFFERED": "1", **environment})
        server = (
            host.server if host and host.suits(script) and not host.has_changed(self._environment) else None
        )
        if server and owner.enter_context(server.reserved()):
            process.start_fork(server)
        else:
            process.start_interpreter(script, environment)
        assert process.channel
        settings = self._settings
        if host and script.sets_threads and not host.setup.job.threads:  # our defaults would overrule it
            given = {**host.setup.job.environment, **host.setup.job.env}
            ours = [name for name in environment if name.endswith("_NUM_THREADS") and name not in given]
            environment, settings = _changed(environment, dict.fromkeys(ours)), settings | {"threads": None}
        order = RunScript(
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
        )
        process.channel.send(order)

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
        for tail in {0, stream} & self._tails.keys():
            self._tails[tail] = (self._tails[tail] + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        for metrics in self._matchers[stream].feed(data):
            self._on_message(messages.Report(metrics))

    def _on_message(self, message: object) -> None:
        host, script = self._host, self._script
        match message:
            case messages.Report(metrics):
                self._value |= metrics
                _context.report(**metrics)
            case messages.Warn(text):
                self._warn(text)
            case messages.Imported(modules):
                # Only parts of what is preloaded anyway: no other run of the script can be harmed by those.
                if host and script and host.suits(script) and not script.sets_variables:
                    early = {origins.top(name.partition(":")[0]) for name in script.early}
                    self._send(messages.Imported(tuple(m for m in modules if origins.top(m[0]) in early)))
            case ScriptEnded(_, _, peak, overhead):
                self._ended = message
                if host and peak is not None:
                    host.peak, host.overhead = max(peak, host.peak or 0), overhead

    def _failure(self, code: int) -> TrialError:
        output, errors = (printable(tail.decode(errors="replace")).rstrip() for tail in self._tails.values())
        fault = (
            self._ended.fault if self._ended.error else self._ended.fault or self._fault_in(output[-2000:])
        )
        for name, text in self._caps.items():
            if not fault and any(word in output for word in re.findall(r"\w{16,}", text or "")):
                self._warn(
                    f"A command may have refused {name}={text}, which isolate sets for its cap. Older frameworks "
                    f"do. Fix: begin the command with `env -u {name}`; it is then only watched."
                )
        if code < 0:
            names = {member.value: member.name for member in signal.Signals}
            summary = f"died of {names.get(-code, f'signal {-code}')}"
        else:
            why = self._ended.error or errors.rpartition("\n")[2].strip()
            summary = f"exited with code {code}" + (f": {why}" if why else "")
        is_memory = fault and fault.kind == "gpu_memory"
        kind = TrialOutOfMemory if is_memory else TrialCrashed if code < 0 else TrialFailed
        lines = [f"{shorten(shlex.join(self._words), 300)} {summary}"]
        lines += ["Last output:", indent("\n".join(output.splitlines()[-20:]))] if output else []
        error = kind("\n".join(lines), _context.current().index or 0, None, summary)
        error.signal, error.exit_code = (-code, None) if code < 0 else (None, code)
        if self._host:
            self._host.failure = error, fault
        return error

    def _fault_in(self, output: str) -> Fault | None:
        found = (backend.diagnose_output(output) for backend in self._backends)
        return next(filter(None, found), None) or faults.of_text(output)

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
    here, host = _context.current(), command_host.host
    if name == "directory":
        return str(here.directory)
    if name == "index":
        return str(here.index or 0)
    if here.seed is not None:
        return str(here.seed)
    # The trial's own stream, as every rank and attempt of it sees it.
    sweep = host.setup.job.state.random if host else {"random": random.getrandbits(31)}
    return str(derived_seed(sweep, "random", here.index or 0, 0, 0))


def _changed(environment: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    return {name: text for name, text in {**environment, **changes}.items() if text is not None}
