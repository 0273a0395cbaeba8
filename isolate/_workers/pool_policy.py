"""What holds for getting workers, whether a launcher forks them or spawns them.

- A worker finds its function's imports loaded, except those that have proved unfit for that.
- A process that stays silent for `SILENCE_LIMIT` while it starts or imports has hung.
- A worker whose process dies before it has its trial is started again. After `MAX_FAILURES` such deaths
  in a row nothing is preloaded any more, and after as many again the waiting workers fail.
- Workers whose parent is lost are ended, since nobody could report their exits. They are not to blame.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol

from isolate._system import tree
from isolate._system.origins import is_ours
from isolate._text import duration

from .learned_imports import learned_for
from .protocol import Notice
from .template_handle import TemplateKey
from .unfit_modules import UnfitModules, unfit_for
from .wire import orders
from .wire.messages import Job
from .worker_handle import WorkerHandle

SILENCE_LIMIT = 180.0  # seconds for one import, on a slow network disk
MAX_FAILURES = 3


class Launcher(Protocol):
    """Gets processes for workers. It tells each `WorkerHandle` what has become of its own."""

    def start(self, worker: WorkerHandle) -> None: ...

    def prepare(self, workers: Sequence[WorkerHandle]) -> None:
        """Another trial is coming, which will probably need workers like these."""

    def tick(self, now: float) -> None: ...

    def close(self) -> None: ...


class Importer(Protocol):
    """A process that imports for workers to come."""

    importing: str | None
    heard_at: float | None  # in watched time; None until the next tick


class PoolPolicy:
    def __init__(self, job: Job, emit: Callable[[Notice], None]) -> None:
        self.preloads = job.preload
        self._job = job
        self._emit = emit
        self._failures = 0  # in a row

    # What to preload

    def order_for(self, worker: WorkerHandle) -> orders.Preload:
        frameworks = self._job.frameworks
        modules = list(learned_for(worker.setup.imports).modules) if self.preloads else []
        if worker.setup.settings["world_size"] > 1:  # libraries such as Lightning read RANK at import
            modules = [name for name in modules if orders.package_of(name) in frameworks or is_ours(name)]
        modules = self.unfit(worker.template_key).without(modules)
        return orders.Preload(modules, frozenset(), frameworks, worker.visibility)

    def unfit(self, key: TemplateKey) -> UnfitModules:
        return unfit_for(key, self._job.import_variables)

    def found_unfit(self, key: TemplateKey, report: orders.Unfit, waiting: Iterable[WorkerHandle]) -> None:
        """Tell the user, and keep any framework that came with the module: that may still be fit."""
        if text := self.unfit(key).notice(report):
            self._emit(Notice(text))
        frameworks = [name for name in self._job.frameworks if name in report.loaded]
        for worker in waiting:
            learned_for(worker.setup.imports).learn((name, True) for name in frameworks)

    # When a process fails

    @property
    def is_failing(self) -> bool:
        return self._failures > 0

    def succeeded(self) -> None:
        self._failures = 0

    def failed(self, symptom: str) -> None:
        """Count a process that died while a worker waited for it. `symptom` says so if that keeps happening."""
        self._failures += 1
        if self._failures >= MAX_FAILURES and self.preloads:
            self.preloads, self._failures = False, 0
            self._emit(Notice(f"{symptom}, so trials start as clean interpreters."))

    def start_again(self, launcher: Launcher, waiting: Iterable[WorkerHandle], last_words: str) -> None:
        for worker in waiting:
            if self._failures >= MAX_FAILURES:
                worker.gone(None, note=f"Python could not be started for the trial.\n{last_words}")
            elif not worker.finished:
                launcher.start(worker)

    def has_hung(self, importer: Importer, now: float) -> bool:
        """To be asked at every tick while a word from it is awaited."""
        importer.heard_at = importer.heard_at or now
        return now - importer.heard_at > SILENCE_LIMIT

    def report_hang(self, who: str, importer: Importer) -> None:
        module = importer.importing
        doing = f" while importing {module}, which is now left to each trial" if module else ""
        self._emit(Notice(f"{who} hung for {duration(SILENCE_LIMIT)}{doing}."))


def end_orphans(roots: Callable[[], Collection[int]], workers: Iterable[WorkerHandle] = ()) -> None:
    """End the trees of processes that have lost their parent, and tell the workers among them."""
    tree.end(lambda: tree.family(roots()), grace=0, limit=0.5)
    for worker in workers:
        worker.gone(None, blameless=True)
