"""What a worker lends to the commands that its trials run, and what it learns from them."""

from __future__ import annotations

import os
import random
import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from isolate import _context
from isolate._backend import Fault, Settings
from isolate._state.pickles.parcel import pack, unpack
from isolate._system import origins
from isolate._workers.child.worker import Worker
from isolate._workers.wire import messages
from isolate._workers.wire.blob import Descriptor
from isolate._workers.wire.frames import End

from .scripts import PythonScript

if TYPE_CHECKING:
    from .script_server import ScriptServer

_making_host = threading.Lock()


class Commands(NamedTuple):
    """The commands that a function is, or holds. They are a worker's `Guests`."""

    scripts: tuple[PythonScript, ...] = ()
    is_alone: bool = False  # the function is a command, and nothing else runs in its worker
    modules: tuple[str, ...] = ()  # to preload for them

    def move_in(self, start: messages.WorkerStart) -> tuple[CommandHost, messages.Setup]:
        host = CommandHost(self, start.setup, start.channel, start.stacks_fd, start.preloaded)
        return host, host.open(start.unseeded)


def current() -> CommandHost | None:
    """Return this worker's host; None outside one. A command that the trial has made itself finds none ready."""
    if not isinstance(worker := _context.worker, Worker):
        return None
    with _making_host:
        if not isinstance(host := worker.host, CommandHost):
            host = worker.host = CommandHost(Commands(), worker.setup, worker.channel, worker.stacks_fd, {})
    return host


class CommandHost:
    def __init__(
        self,
        commands: Commands,
        setup: messages.Setup,
        channel: End,
        stacks_fd: int,
        preloaded: dict[str, set[str]],
    ) -> None:
        self.setup = setup
        self.commands = commands
        self.channel = channel
        self.stacks_fd = stacks_fd
        self.server: ScriptServer | None = None
        self.rendezvous: Descriptor | None = None
        self.peak: int | None = None  # of this trial's scripts, like the overhead
        self.overhead: int | None = None
        self.failure: tuple[BaseException, Fault | None] | None = None
        self._ours = {*setup.variables, *setup.pinned}  # variables that any trial gets after its imports
        self._environment = dict(os.environ)  # as the preloaded packages saw it
        self._preloaded = set(filter(origins.is_third_party, preloaded))

    def open(self, unseeded: Iterable[random.Random]) -> messages.Setup:
        """Call this before anything is loaded. Returns the set-up that is left for the worker itself."""
        setup = self.setup
        if any(map(self.suits, self.commands.scripts)):
            from .script_server import ScriptServer

            self.server = ScriptServer(self.channel, setup.rendezvous, unseeded)
            settings, chosen = Settings(**setup.settings), unpack(setup.job.backends)[1]
            self._ours.update(name for backend in chosen for name in backend.environment(settings))
        self.rendezvous, job = setup.rendezvous, setup.job
        if self.commands.is_alone and not job.reuse:  # a rank's backend would open a second context
            job = job._replace(backends=pack({"backends": [], "backend": []}, ()))
        return setup._replace(job=job, rendezvous=None)

    def suits(self, script: PythonScript) -> bool:
        """Tell whether nothing was preloaded that the script must import itself."""
        return script.can_fork and (not script.imports_late or self._preloaded <= script.packages)

    def has_changed(self, environment: Mapping[str, str]) -> bool:
        """Tell whether the trial has set a variable, which no preloaded package has seen."""
        return not {name for name, _ in environment.items() ^ self._environment.items()} <= self._ours

    def complete(self, returned: messages.Returned) -> messages.Returned:
        """Add the memory that the trial's scripts used."""
        peak, overhead, self.peak, self.overhead = self.peak, self.overhead, None, None
        if peak is None:
            return returned
        return returned._replace(peak=peak + (returned.peak or 0), overhead=returned.overhead or overhead)

    def explain(self, error: BaseException, raised: messages.Raised) -> messages.Raised:
        """Put a command's own failure in the place of the exception that carried it."""
        if self.failure is None:
            return raised
        failure, fault = self.failure
        if error is not failure:
            is_wrapped = failure in (error.__cause__, error.__context__)
            return raised._replace(fault=raised.fault or fault) if is_wrapped else raised
        signal = getattr(error, "signal", None)
        return raised._replace(
            summary=getattr(error, "summary", ""),
            traceback="",
            fault=fault,
            code=-signal if signal else getattr(error, "exit_code", None),
        )
