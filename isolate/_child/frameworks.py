"""Driving the backends in a worker, whether their frameworks were preloaded or come later."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

from .._backend import Backend, Fault, Settings, Usage
from .._gpu import faults
from .imports import ImportHook


def _others_may_draw() -> bool:
    # Any tqdm bar leaves a monitor thread behind, which only watches the clock.
    return sum(type(thread).__module__ != "tqdm._monitor" for thread in threading.enumerate()) > 1


class Frameworks:
    """Only the `chosen` backends pin and cap. All of them seed, diagnose and bring values home."""

    def __init__(self, backends: list[Backend], chosen: list[Backend], settings: Settings) -> None:
        self.backends = backends
        self._chosen = chosen
        self._settings = settings
        self._active: list[Backend] = []
        self._seed: int | None = None
        self._numpy: Any = None  # `numpy.random` once it is whole; `sys.modules` lists it sooner

    def environment(self) -> dict[str, str | None]:
        return {k: v for backend in self._chosen for k, v in backend.environment(self._settings).items()}

    def install(self, imports: ImportHook, captured: dict[int, Any], seed: int | None) -> None:
        # Forks share the template's random state, so each needs a seed even when the user gave none.
        self._seed = int.from_bytes(os.urandom(4), "little") >> 1 if seed is None else seed
        random.seed(self._seed if seed is not None else None)
        imports.when_imported("numpy.random", self._seed_numpy)
        for position, backend in enumerate(self.backends):
            imports.when_imported(
                backend.module, functools.partial(self._activate, backend, captured.get(position))
            )
        imports.around = self._sparing_random

    def _seed_numpy(self) -> None:
        self._numpy = sys.modules["numpy.random"]
        self._numpy.seed(self._seed)

    @contextlib.contextmanager
    def _sparing_random(self) -> Iterator[None]:
        """Undo what an import draws or seeds, so that it does not matter whether it was preloaded."""
        assert self._seed is not None
        if _others_may_draw():  # it would undo their draws too
            yield
            return
        state = random.getstate()
        numpy_state = self._numpy.get_state(legacy=False) if self._numpy else None
        restorers = [backend.save_random() for backend in self._active]
        try:
            yield
        finally:
            for restore in restorers:
                restore()
            for backend in self._active[len(restorers) :]:
                backend.seed(self._seed)
            random.setstate(state)
            if numpy_state is not None:
                self._numpy.set_state(numpy_state)
            elif self._numpy:
                self._numpy.seed(self._seed)

    def _activate(self, backend: Backend, state: Any) -> None:
        assert self._seed is not None
        if any(backend is chosen for chosen in self._chosen):
            backend.configure(self._settings)
        if state is not None:
            backend.restore(state)
        backend.seed(self._seed)
        self._active.append(backend)

    def begin(self, seed: int | None, first: bool) -> None:
        if seed is not None:
            self._seed = seed
            random.seed(seed)
            if self._numpy:
                self._numpy.seed(seed)
        for backend in self._active:
            if seed is not None:
                backend.seed(seed)
            if not first:
                backend.begin()

    def finish(self) -> None:
        for backend in self._active:
            backend.finish()

    def usage(self) -> Usage | None:
        if not self._settings.gpus:
            return None
        try:
            used = [usage for backend in self._active if (usage := backend.usage())]
        except Exception:  # after a sticky CUDA error every call fails; the trial's own error matters more
            return None
        if len(used) > 1:
            return Usage(sum(usage.peak for usage in used))
        return used[0] if used else None

    def diagnose(self, error: BaseException | None) -> Fault | None:
        for _ in range(10):  # libraries wrap the original
            if error is None:
                break
            found = (backend.diagnose(error) for backend in self.backends)
            if fault := next(filter(None, found), None) or faults.of_exception(error):
                return fault
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        return None
