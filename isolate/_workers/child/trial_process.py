"""What every process that runs a trial's code does alike, be it a worker or a script that a command runs."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from isolate import _gpu
from isolate._backend import Backend, Settings, Usage
from isolate._state.files.observer import Observer
from isolate._text import Once
from isolate._workers.wire import messages
from isolate._workers.wire.blob import Descriptor
from isolate._workers.wire.frames import End
from isolate._workers.wire.sightings import ObservedTrial

from . import environment, patches
from .frameworks import Frameworks, Seeds
from .imports import ImportHook


class TrialProcess:
    def __init__(self, channel: End, settings: dict[str, Any]) -> None:
        self._channel = channel
        self._pid = os.getpid()
        self._sending = threading.RLock()
        self._warnings = Once()
        self._given_settings = settings
        self._settings = Settings(**settings)
        self._frameworks = Frameworks([], [], self._settings, len)
        self._observer: Observer | None = None
        self._is_stopping = False
        patches.watch_sigterm(lambda: self.send(messages.Stopping()))

    def _take_device(
        self,
        imports: ImportHook,
        backends: list[Backend],
        chosen: list[Backend],
        *,
        pinned: Mapping[str, str | None],
        frameworks: Collection[str],
        rendezvous: Descriptor | None,
        seeds: Seeds,
        on_variable_change: Callable[[str], None],
    ) -> None:
        """Pin this process for good, and have each framework capped and seeded as soon as it is imported."""
        is_hosted = any(backend.hosts_rendezvous for backend in chosen)
        if rendezvous and not is_hosted:
            rendezvous.close()  # so that the trial can listen on MASTER_PORT itself
        rendezvous_fd = rendezvous.detach() if rendezvous and is_hosted else None
        self._settings = Settings(**self._given_settings, rendezvous_fd=rendezvous_fd, warn=self._warn)
        self._frameworks = Frameworks(backends, chosen, self._settings, seeds)
        pinned = {**self._frameworks.environment(), **pinned}
        environment.guard(pinned, frameworks, self._warn, on_variable_change)
        self._frameworks.install(imports)

    def _observe(
        self,
        observed: ObservedTrial,
        imports: ImportHook,
        backends: Sequence[Backend],
        is_loading: bool = False,
    ) -> Observer:
        self._observer = Observer(observed, self.send, is_loading)
        self._observer.extend(imports.when_imported, backends)
        return self._observer

    def _overhead(self, usage: Usage | None) -> int | None:
        """Return what this process holds on its GPUs beyond what its framework knows of."""
        if usage is None or usage.held is None:
            return None
        return max(0, _gpu.own_memory(self._settings.gpus) - usage.held) or None

    def send(self, message: object) -> None:
        if os.getpid() == self._pid:  # a forked child shares the socket, and would garble it
            self._is_stopping |= type(message) is messages.Stopping
            with self._sending:
                self._channel.send(message)

    def report(self, metrics: dict[str, Any]) -> None:
        if self._observer:
            self._observer.reporting()
        self.send(messages.Report(metrics))

    def _warn(self, text: str) -> None:
        if self._warnings.is_new(text):
            self.send(messages.Warn(text))
