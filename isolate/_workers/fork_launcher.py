"""Getting workers forked: choosing a template for each, and carrying on when a template fails.

`pool_policy` has the rules that hold for any launcher. Templates add these:

- A template that an import has spoilt exits, and its keeper takes over the workers that are running.
- From then on every import that is not known to be fit is first tried in a fork.
- A template that is sound and idle at the end stays warm for the next sweep.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import selectors
import signal
import socket
from collections.abc import Sequence

from isolate._workers.wire.blob import Descriptor
from isolate._workers.wire.channel import Channel

from . import template_handle
from .learned_imports import learned_for
from .pool_policy import PoolPolicy, end_orphans
from .template_handle import TemplateHandle, TemplateKey
from .wire import orders
from .worker_handle import WorkerHandle

_MAX_LEASED = 4


class ForkLauncher:
    """See `Launcher`."""

    def __init__(self, policy: PoolPolicy, selector: selectors.BaseSelector) -> None:
        self._policy = policy
        self._selector = selector
        self._leased: list[TemplateHandle] = []
        self._tickets = itertools.count()
        self._careful = False
        self._latest: dict[TemplateHandle, WorkerHandle] = {}

    def start(self, worker: WorkerHandle) -> None:
        try:
            order = self._policy.order_for(worker)
            template = self._choose(worker, order.modules)
            self._preload(template, worker, order)
            ticket = next(self._tickets)
            ours, theirs = socket.socketpair()
            channel = Descriptor(theirs.detach())
            streams = worker.open(Channel(ours, blocking=False))
            template.order(orders.Fork(ticket, [channel, *streams], clean=not self._policy.preloads))
        except OSError as error:
            worker.not_started(error)
            return
        template.pending[ticket] = self._latest[template] = worker
        self._listen(template)

    def prepare(self, workers: Sequence[WorkerHandle]) -> None:
        """A fork needs no head start."""

    def _preload(self, template: TemplateHandle, worker: WorkerHandle, order: orders.Preload) -> None:
        if self._careful:  # what spoilt one template is likely to come again through other modules
            fit = self._policy.unfit(template.template_key).fit
            order = order._replace(doubtful=frozenset(order.modules) - fit)
        template.preload(learned_for(worker.setup.imports), order)

    def _leave_to_workers(self, template: TemplateHandle) -> None:
        if template.importing:
            self._policy.unfit(template.template_key).add(template.importing)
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
            case orders.ForkReply(ticket, pid, error):
                worker = template.pending.pop(ticket)
                if error:
                    worker.not_started(error)
                else:
                    self._policy.succeeded()
                    template.has_served = True
                    template.workers[pid] = worker
                    worker.forked(pid)
            case orders.Reaped(pid, code, stuck):
                if worker := template.workers.pop(pid, None):
                    worker.gone(code, stuck=stuck)
            case orders.Outlived(pid, by) if worker := template.workers.get(pid):
                worker.outlived(by)
            case orders.Importing(module, variables):
                self._policy.unfit(template.template_key).fit.update(filter(None, [template.importing]))
                template.importing = module
                template.own_variables.update(variables)
            case orders.Unfit(is_rehearsal=is_rehearsal):
                self._leave_to_workers(template)
                self._policy.found_unfit(template.template_key, message, template.pending.values())
                if not is_rehearsal:
                    template.has_served, template.usable = True, False
            case orders.TemplateDied(code, adopted):
                if code not in (-signal.SIGKILL, -signal.SIGTERM) or self._policy.is_failing:
                    self._leave_to_workers(template)
                for pid in template.workers.keys() - set(adopted):
                    template.workers.pop(pid).gone(None, blameless=True)  # only the template knew how
                # The keeper cannot tell workers from what a dead worker left behind.
                if strays := set(adopted) - template.workers.keys():
                    end_orphans(lambda: strays)
                self._replace(template)

    def _bury(self, template: TemplateHandle) -> None:
        """Go on without a template and its keeper."""
        orphans, template.workers = template.workers, {}
        end_orphans(orphans.keys, orphans.values())
        self._replace(template)
        self._drop(template)

    def _replace(self, template: TemplateHandle) -> None:
        template.usable, template.importing = False, None
        waiting, template.pending = list(template.pending.values()), {}
        if waiting and not template.has_served:
            self._policy.failed("The template process keeps dying")
        self._policy.start_again(self, waiting, template.last_words())

    def tick(self, now: float) -> None:
        for template in list(self._leased):
            if template in self._leased and template.keeper.poll() is not None:
                self._lose_keeper(template)
            awaited = template in self._leased and (template.pending or template.importing)
            if awaited and self._policy.has_hung(template, now):
                self._policy.report_hang("The template process", template)
                self._leave_to_workers(template)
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
                self._preload(template, worker, self._policy.order_for(worker))
            self._drop(template, keep_warm)
