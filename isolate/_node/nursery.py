"""Getting workers forked: choosing a template for each, and carrying on when a template fails."""

from __future__ import annotations

import contextlib
import itertools
import os
import selectors
import signal
import sys
import time
from collections.abc import Callable

from .._parts.messages import Job
from .._parts.origins import is_ours
from .._parts.text import duration
from . import templates, tree
from .child import orders
from .interface import Notice
from .lessons import lessons_for, package
from .process import Worker
from .templates import Recipe, Template

_SILENCE_LIMIT = 180.0  # seconds for one import, on a slow network disk
_MAX_FAILURES = 3
_MAX_LEASED = 4


class Nursery:
    def __init__(self, job: Job, selector: selectors.BaseSelector, emit: Callable[[Notice], None]) -> None:
        self._job = job
        self._selector = selector
        self._emit = emit
        self._leased: list[Template] = []
        self._tickets = itertools.count()
        self._failures = 0  # templates that died in a row without forking anything
        self._clean = not job.preload or sys.platform != "linux"
        self._latest: dict[Template, Worker] = {}

    def fork(self, worker: Worker) -> None:
        try:
            modules = self._modules(worker)
            template = self._choose(worker, modules)
            template.preload(lessons_for(worker.setup.needs), modules, worker.visibility)
            ticket = next(self._tickets)
            template.order(orders.Fork(ticket, worker.open(), self._clean))
        except OSError as error:
            worker.gone(None, note=f"A process could not be started: {error}")
            return
        template.pending[ticket] = self._latest[template] = worker
        self._listen(template)

    def _modules(self, worker: Worker) -> list[str]:
        if self._clean:
            return []
        modules = list(lessons_for(worker.setup.needs).modules)
        if worker.setup.settings["world_size"] > 1:  # libraries such as Lightning read RANK at import
            modules = [name for name in modules if package(name) in self._job.frameworks or is_ours(name)]
        return [name for name in modules if templates.unfit_key(name, worker.recipe) not in templates.unfit]

    def _choose(self, worker: Worker, modules: list[str]) -> Template:
        recipe: Recipe = worker.recipe
        lessons, wanted = lessons_for(worker.setup.needs), set(modules)
        suitable = [template for template in self._leased if template.suits(recipe, lessons, wanted)]
        if suitable:
            return max(suitable, key=lambda template: len(template.asked & wanted))
        for old in self._leased[:-_MAX_LEASED]:
            if not old.workers and not old.pending:
                self._drop(old)
        template = templates.borrow(recipe, lessons, wanted)
        self._leased.append(template)
        self._selector.register(template.channel.socket, selectors.EVENT_READ, lambda: self._serve(template))
        return template

    def _listen(self, template: Template) -> None:
        key = self._selector.get_key(template.channel.socket)
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if template.channel.unsent else 0)
        self._selector.modify(key.fileobj, events, key.data)

    def _serve(self, template: Template) -> None:
        if template not in self._leased:
            return
        template.channel.flush()
        self._listen(template)
        while template.channel.read():
            template.heard_at = time.monotonic()
        while template.channel.inbox:
            self._handle(template, template.channel.inbox.popleft())
        if template not in self._leased:  # dropped to make room for its successor
            return
        if template.channel.ended:
            self._bury(template)
        elif not template.usable and not template.workers and not template.pending:
            self._drop(template)

    def _handle(self, template: Template, message: object) -> None:
        match message:
            case orders.Forked(ticket, pid, error):
                worker = template.pending.pop(ticket)
                if error:
                    worker.gone(None, note=f"A process could not be started: {error}")
                else:
                    self._failures = 0
                    template.workers[pid] = worker
                    worker.forked(pid)
            case orders.Reaped(pid, code, stuck):
                if worker := template.workers.pop(pid, None):
                    worker.gone(code, stuck=stuck)
            case orders.Importing(module, variables):
                template.importing = module
                template.own_variables.update(variables)
            case orders.Spoilt(module, loaded):
                templates.unfit.add(templates.unfit_key(module, template.recipe))
                template.importing = None
                for worker in template.pending.values():  # its framework may still be fit
                    frameworks = [name for name in self._job.frameworks if name in loaded]
                    lessons_for(worker.setup.needs).learn((name, True) for name in frameworks)
                self._failures -= 1
            case orders.TemplateDied(code, adopted):
                if template.importing and (code not in (-signal.SIGKILL, -signal.SIGTERM) or self._failures):
                    templates.unfit.add(templates.unfit_key(template.importing, template.recipe))
                for pid in template.workers.keys() - set(adopted):
                    template.workers.pop(pid).gone(
                        None, blameless=True
                    )  # how it ended died with the template
                # The keeper cannot tell workers from what a dead worker left behind.
                if strays := set(adopted) - template.workers.keys():
                    tree.end(lambda: tree.family(strays), grace=0, limit=0.5)
                self._replace(template)

    def _bury(self, template: Template) -> None:
        """Go on without a template and its keeper. Nobody is left to watch their workers, so those end too."""
        orphans, template.workers = template.workers, {}
        tree.end(lambda: tree.family(orphans), grace=0, limit=0.5)
        for worker in orphans.values():
            worker.gone(None, blameless=True)
        self._replace(template)
        self._drop(template)

    def _replace(self, template: Template) -> None:
        template.usable, template.importing = False, None
        waiting, template.pending = list(template.pending.values()), {}
        self._failures += bool(waiting)
        if self._failures >= _MAX_FAILURES and not self._clean:
            self._clean, self._failures = True, 0
            self._emit(Notice("The template process keeps dying, so trials start as clean interpreters."))
        words = template.last_words()
        for worker in waiting:
            if self._failures >= _MAX_FAILURES:
                worker.gone(None, note=f"Python could not be started for the trial.\n{words}")
            elif not worker.finished:
                self.fork(worker)

    def tick(self, now: float) -> None:
        for template in list(self._leased):
            if template in self._leased and template.keeper.poll() is not None:
                self._lose_keeper(template)
            awaited = template in self._leased and (template.pending or template.importing)
            if awaited and now - template.heard_at > _SILENCE_LIMIT:
                doing = ""
                if template.importing:
                    templates.unfit.add(templates.unfit_key(template.importing, template.recipe))
                    doing = f" while importing {template.importing}, which is now left to each trial"
                self._emit(Notice(f"The template process hung for {duration(_SILENCE_LIMIT)}{doing}."))
                self._bury(template)

    def _lose_keeper(self, template: Template) -> None:
        """Give the template no more trials, and let it see out those that are running."""
        template.usable = False
        if template.importing:  # it would not notice the caller's death, and nobody else is there to
            with contextlib.suppress(OSError):
                os.killpg(template.keeper.pid, signal.SIGKILL)
            self._bury(template)
        elif not template.workers and not template.pending:
            self._drop(template)

    def _drop(self, template: Template, keep_warm: bool = False) -> None:
        if template not in self._leased:
            return
        self._leased.remove(template)
        self._latest.pop(template, None)
        self._selector.unregister(template.channel.socket)
        if keep_warm:
            templates.give_back(template)
        else:
            template.close()

    def close(self) -> None:
        for template in list(self._leased):
            keep_warm = template.usable and not template.workers and not template.pending
            if keep_warm and (worker := self._latest.get(template)):
                # What the last trials taught is loaded now, while nobody waits for it.
                template.preload(lessons_for(worker.setup.needs), self._modules(worker), worker.visibility)
            self._drop(template, keep_warm)
