"""Driving the backends in a worker, whether their frameworks were preloaded or come later."""

from __future__ import annotations

import contextlib
import functools
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

from isolate._backend import Backend, Fault, Settings, Usage
from isolate._gpu import faults

from .imports import ImportHook

Seeds = Callable[[str], int]  # by backend name


def derived_seed(sweep: Mapping[str, int], name: str, number: int, rank: int, failures: int) -> int:
    """Return a generator's seed where there is no `seed=`. Python's stands in for those that the caller lacks."""
    start = random.Random(f"{sweep.get(name, sweep.get('random'))} {name} {rank} {failures}").getrandbits(31)
    return (start + number * 0x9E3779B1) % (1 << 31)  # an odd step, so no two trials of a sweep share one


def seeds_of_trial(
    seed: int | None, sweep: Mapping[str, int], number: int, rank: int, failures: int
) -> Seeds:
    if seed is not None:
        return lambda name: seed
    return lambda name: derived_seed(sweep, name, number, rank, failures)


def unpredictable_seed(name: str) -> int:
    return random.SystemRandom().getrandbits(31)


@contextlib.contextmanager
def keeping_random(in_use: Callable[[], Sequence[Backend]], seeds: Seeds) -> Iterator[None]:
    """Put the global generators back afterwards. One that came into use meanwhile is seeded instead."""
    restorers = {id(backend): backend.save_random() for backend in in_use()}
    try:
        yield
    finally:
        for backend in in_use():
            if id(backend) not in restorers:
                backend.seed(seeds(backend.name))
        for restore in restorers.values():
            restore()


def _others_may_draw() -> bool:
    # Any tqdm bar leaves a monitor thread behind, which only watches the clock.
    return sum(type(thread).__module__ != "tqdm._monitor" for thread in threading.enumerate()) > 1


class Frameworks:
    """Only the `chosen` backends pin and cap. All of them seed, diagnose and bring values home."""

    def __init__(
        self, backends: list[Backend], chosen: list[Backend], settings: Settings, seeds: Seeds
    ) -> None:
        self.backends = backends
        self._chosen = chosen
        self._settings = settings
        self.active: list[Backend] = []
        self._seeds = seeds

    def environment(self) -> dict[str, str | None]:
        return {k: v for backend in self._chosen for k, v in backend.environment(self._settings).items()}

    def install(self, imports: ImportHook) -> None:
        for backend in self.backends:
            imports.when_imported(backend.module, functools.partial(self._activate, backend))
        imports.around = self._sparing_random

    def _sparing_random(self) -> contextlib.AbstractContextManager[None]:
        """Undo what an import draws or seeds, so that it does not matter whether it was preloaded."""
        if _others_may_draw():  # it would undo their draws too
            return contextlib.nullcontext()
        return keeping_random(lambda: self.active, self._seeds)

    def _activate(self, backend: Backend) -> None:
        if any(backend is chosen for chosen in self._chosen):
            backend.configure(self._settings)
        backend.seed(self._seeds(backend.name))
        self.active.append(backend)

    def seed(self, seeds: Seeds) -> None:
        self._seeds = seeds
        for backend in self.active:
            backend.seed(seeds(backend.name))

    def random_states(self) -> dict[str, str]:
        return {backend.name: repr(backend.random_state()) for backend in self.active}

    def begin(self) -> None:
        for backend in self.active:
            backend.begin()

    def finish(self) -> None:
        for backend in self.active:
            backend.finish()

    def usage(self) -> Usage | None:
        if not self._settings.gpus:
            return None
        try:
            used = [usage for backend in self.active if (usage := backend.usage())]
        except Exception:  # after a sticky CUDA error every call fails; the trial's own error matters more
            return None
        if len(used) > 1:
            return Usage(sum(usage.peak for usage in used), refused=any(usage.refused for usage in used))
        return used[0] if used else None

    def diagnose(self, error: BaseException | None) -> Fault | None:
        found = list(self._faults(error))
        certain = next((fault for fault in found if fault.certain), None)
        return certain or (found[0] if found and self._settings.gpus else None)

    def _faults(self, error: BaseException | None) -> Iterator[Fault]:
        for _ in range(10):  # libraries wrap the original
            if error is None:
                break
            for diagnose in (*(backend.diagnose for backend in self.backends), faults.of_exception):
                with contextlib.suppress(Exception):  # an error's own __str__ may raise
                    if fault := diagnose(error):
                        yield fault
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
