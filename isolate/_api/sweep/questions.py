"""Answering the trials that wait for the caller."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from isolate import _context
from isolate._backend import Backend
from isolate._engine.events import Asked
from isolate._engine.loop import Supervisor
from isolate._state.pickles.parcel import pack
from isolate._state.snapshot import reference

from .goals import Goalkeeper


class Questions:
    def __init__(
        self,
        supervisor: Supervisor,
        backends: Sequence[Backend],
        goal: Goalkeeper | None,
        notice: Callable[[str], None],
    ) -> None:
        self._supervisor, self._backends, self._goal, self._notice = supervisor, backends, goal, notice

    def answer(self, asked: Asked, value: Any) -> None:
        self._supervisor.answer(asked, pack({"answer": value}, self._backends))

    def serve(self, asked: Asked, is_too_late: bool) -> None:
        """Deal with any question but one for the sweep's own study."""
        if asked.topic == "study":
            self._pass_on(asked)
        elif is_too_late:
            self.answer(asked, None)
        elif asked.topic == "reference":
            self.answer(asked, reference.answer(pickle.loads(asked.data)))
        elif self._goal:
            self.answer(asked, self._goal.is_behind(asked.trial, pickle.loads(asked.data)))

    def _pass_on(self, asked: Asked) -> None:
        """Serve a trial that uses the Optuna trial within which this sweep runs."""
        if _context.worker:
            self.answer(asked, _context.worker.ask(pickle.loads(asked.data)))
        else:
            self._notice(f"Trial {asked.trial} used an Optuna trial that has ended, and is cancelled.")
            self._supervisor.cancel(asked.trial)
