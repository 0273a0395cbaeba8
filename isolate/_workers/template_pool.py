"""Getting workers forked: choosing a template for each, and carrying on when a template fails."""

from __future__ import annotations

import contextlib
import itertools
import os
import selectors
import signal
import socket
from collections.abc import Callable, Sequence

from isolate._system import tree
from isolate._text import duration
from isolate._workers.wire.blob import Descriptor
from isolate._workers.wire.channel import Channel
from isolate._workers.wire.messages import Job

from . import template_handle
from .learned_imports import learned_for
from .protocol import Notice
from .template_handle import TemplateHandle, TemplateKey
from .unfit_modules import UnfitModules, to_preload, unfit_for
from .wire import orders
from .worker_handle import WorkerHandle

SILENCE_LIMIT = 180.0  # seconds for one import, on a slow network disk
MAX_FAILURES = 3
_MAX_LEASED = 4


class TemplatePool:
    def __init__(self, job: Job, selector: selectors.BaseSelector, emit: Callable[[Notice], None]) -> None:
        self._job = job
        self._selector = selector
        self._emit = emit
        self._leased: list[TemplateHandle] = []
        self._requests = itertools.count()
        self._failures = 0  # templates that died in a row without forking anything
        self._careful = False
        self._clean = not job.preload
        self._latest: dict[TemplateHandle, WorkerHandle] = {}

    def start(self, worker: WorkerHandle) -> None:
        try:
            modules = self._modules(worker)
            template = self._choose(worker, modules)
            self._preload(template, worker, modules)
            request = next(self._requests)
            ours, theirs = socket.socketpair()
            channel = Descriptor(theirs.detach())
            streams = worker.open(Channel(ours, blocking=False))
            template.order(orders.Fork(request, [channel, *streams], self._clean))
        except OSError as error:
            worker.not_started(error)
            return
        template.pending[request] = self._latest[template] = worker
        self._listen(template)

    def prepare(self, workers: Sequence[WorkerHandle]) -> None:
        """A fork needs no head start."""

    def _modules(self, worker: WorkerHandle) -> list[str]:
        return [] if self._clean else to_preload(worker.setup, worker.template_key)

    def _unfit(self, key: TemplateKey) -> UnfitModules:
        return unfit_for(key, self._job.import_variables)

    def _preload(self, template: TemplateHandle, worker: WorkerHandle, modules: list[str]) -> None:
        # What spoilt one template is likely to come again through other modules.
        doubtful = set(modules) - self._unfit(template.template_key).fit if self._careful else ()
        order = orders.Preload(modules, frozenset(doubtful), self._job.frameworks, worker.visibility)
        template.preload(learned_for(worker.setup.imports), order)

    def _leave_to_workers(self, template: TemplateHandle) -> None:
        if template.importing:
            self._unfit(template.template_key).add(template.importing)
            template.packages.discard(template.importing)
            self._careful, template.importing = True, None

    def _choose(self, worker: WorkerHandle, modules: list[str]) -> TemplateHandle:
        template_key: TemplateKey = worker.template_key
        learned, wanted = learned_for(worker.setup.imports), set(modules)
        suitable = [template for template in self._leased if template.suits(template_key, learned, wanted)]
        if suitable:
            return max(suitable, key=lambda template: len(template.asked & wanted))
        for old in self._leased[:-_MAX_LEASED]:
            if not old.workers and not old.pending:
                self._drop(old)
        template = template_handle.borrow(template_key, learned, wanted)
        self._leased.append(template)
        self._selector.register(template.channel.socket, selectors.EVENT_READ, lambda: self._serve(template))
        return template

    def _listen(self, template: TemplateHandle) -> None:
        key = self._selector.get_key(template.channel.socket)
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if template.channel.unsent else 0)
        self._selector.modify(key.fileobj, events, key.data)

    def _serve(self, template: TemplateHandle) -> None:
        if template not in self._leased:
            return
        template.channel.flush()
        self._listen(template)
        while template.channel.read():
            template.heard_at = None
        while template.channel.inbox:
            self._handle(template, template.channel.inbox.popleft())
        if template not in self._leased:  # dropped to make room for its successor
            return
        if template.channel.ended:
            self._bury(template)
        elif not template.usable and not template.workers and not template.pending:
            self._drop(template)

    def _handle(self, template: TemplateHandle, message: object) -> None:
        match message:
            case orders.ForkReply(request, pid, error):
                worker = template.pending.pop(request)
                if error:
                    worker.not_started(error)
                else:
                    self._failures, template.has_served = 0, True
                    template.workers[pid] = worker
                    worker.forked(pid)
            case orders.Reaped(pid, code, stuck):
                if worker := template.workers.pop(pid, None):
                    worker.gone(code, stuck=stuck)
            case orders.Importing(module, variables):
                self._unfit(template.template_key).fit.update(filter(None, [template.importing]))
                template.importing = module
                template.own_variables.update(variables)
            case orders.Unfit(_, loaded, _, _, is_rehearsal):
                self._leave_to_workers(template)
                if text := self._unfit(template.template_key).notice(message):
                    self._emit(Notice(text))
                for worker in template.pending.values():  # its framework may still be fit
                    frameworks = [name for name in self._job.frameworks if name in loaded]
                    learned_for(worker.setup.imports).learn((name, True) for name in frameworks)
                if not is_rehearsal:
                    template.has_served, template.usable = True, False
            case orders.TemplateDied(code, adopted):
                if code not in (-signal.SIGKILL, -signal.SIGTERM) or self._failures:
                    self._leave_to_workers(template)
                for pid in template.workers.keys() - set(adopted):
                    template.workers.pop(pid).gone(None, blameless=True)  # only the template knew how
                # The keeper cannot tell workers from what a dead worker left behind.
                if strays := set(adopted) - template.workers.keys():
                    tree.end(lambda: tree.family(strays), grace=0, limit=0.5)
                self._replace(template)

    def _bury(self, template: TemplateHandle) -> None:
        """Go on without a template and its keeper. Nobody is left to watch their workers, so those end too."""
        orphans, template.workers = template.workers, {}
        tree.end(lambda: tree.family(orphans), grace=0, limit=0.5)
        for worker in orphans.values():
            worker.gone(None, blameless=True)
        self._replace(template)
        self._drop(template)

    def _replace(self, template: TemplateHandle) -> None:
        template.usable, template.importing = False, None
        waiting, template.pending = list(template.pending.values()), {}
        self._failures += bool(waiting) and not template.has_served
        if self._failures >= MAX_FAILURES and not self._clean:
            self._clean, self._failures = True, 0
            self._emit(Notice("The template process keeps dying, so trials start as clean interpreters."))
        words = template.last_words()
        for worker in waiting:
            if self._failures >= MAX_FAILURES:
                worker.gone(None, note=f"Python could not be started for the trial.\n{words}")
            elif not worker.finished:
                self.start(worker)

    def tick(self, now: float) -> None:
        for template in list(self._leased):
            if template in self._leased and template.keeper.poll() is not None:
                self._lose_keeper(template)
            awaited = template in self._leased and (template.pending or template.importing)
            template.heard_at = template.heard_at or now
            if awaited and now - template.heard_at > SILENCE_LIMIT:
                module = template.importing
                doing = f" while importing {module}, which is now left to each trial" if module else ""
                self._leave_to_workers(template)
                self._emit(Notice(f"The template process hung for {duration(SILENCE_LIMIT)}{doing}."))
                self._bury(template)

    def _lose_keeper(self, template: TemplateHandle) -> None:
        """Give the template no more trials, and let it see out those that are running."""
        template.usable = False
        if template.importing:  # it would not notice the caller's death, and nobody else is there to
            with contextlib.suppress(OSError):
                os.killpg(template.keeper.pid, signal.SIGKILL)
            self._bury(template)
        elif not template.workers and not template.pending:
            self._drop(template)

    def _drop(self, template: TemplateHandle, keep_warm: bool = False) -> None:
        if template not in self._leased:
            return
        self._leased.remove(template)
        self._latest.pop(template, None)
        self._selector.unregister(template.channel.socket)
        if keep_warm:
            template_handle.give_back(template)
        else:
            template.close()

    def close(self) -> None:
        for template in list(self._leased):
            keep_warm = template.usable and not template.workers and not template.pending
            if keep_warm and (worker := self._latest.get(template)):
                # What the last trials taught is loaded now, while nobody waits for it.
                self._preload(template, worker, self._modules(worker))
            self._drop(template, keep_warm)
