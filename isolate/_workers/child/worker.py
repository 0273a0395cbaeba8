"""A worker: it takes on the caller's surroundings and its device, and only then loads users' code."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from os import putenv  # as it is before a worker guards it
from typing import Any, NoReturn

from isolate import _context
from isolate._errors import PACKAGE_FOLDER, IsolateError
from isolate._goal import GoalReport
from isolate._gpu import mps_clients
from isolate._state.pickles import bindings, functions, pickling
from isolate._state.pickles.parcel import unpack
from isolate._state.remarks import Remark
from isolate._state.snapshot.reference import Doubt
from isolate._state.writes.watching import Watch
from isolate._system import files, origins, stacks, tree
from isolate._workers.wire import messages
from isolate._workers.wire.changes import Change
from isolate._workers.wire.channel import Channel
from isolate._workers.wire.frames import End
from isolate._workers.wire.orders import package_of
from isolate._workers.wire.sightings import ObservedTrial

from . import environment, keyboard, patches, script
from .carried import Carried
from .early_context import EarlyContext
from .frameworks import Seeds, seeds_of_trial
from .imports import ImportHook
from .off_the_clock import OffTheClock
from .pruning import Referee
from .repeated_import import sparing_files
from .spawn_children import Inheritance
from .title import set_title
from .trial_process import TrialProcess


def main(
    channel_fd: int,
    stacks_fd: int,
    preloaded: dict[str, set[str]] | None = None,
    unseeded: Iterable[random.Random] = (),
) -> NoReturn:
    """Run a worker that a template has forked."""
    tree.adopt_orphans()
    for fd in (channel_fd, stacks_fd):
        os.set_inheritable(fd, False)
    serve(Channel(socket.socket(fileno=channel_fd), blocking=True), stacks_fd, preloaded or {}, unseeded)


def serve(
    channel: End,
    stacks_fd: int,
    preloaded: dict[str, set[str]],
    unseeded: Iterable[random.Random] = (),
    exit_code: int | None = None,
) -> NoReturn:
    stacks.serve(stacks_fd)
    early = EarlyContext()
    if type(setup := channel.receive()) is messages.OpenContext:
        set_title("isolate next worker")
        early.open(setup.pinned)
        setup = channel.receive()
    run = channel.receive()
    if run is None:
        os._exit(0)
    host = None
    if guests := setup.imports.commands:  # outside the `try`: a script's process leaves through here
        host, setup = guests.move_in(messages.WorkerStart(setup, channel, stacks_fd, preloaded, unseeded))
    inherited = files.open_for_writing()
    try:
        worker = Worker(channel, setup, stacks_fd, host, early)
        worker.serve(run, preloaded)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    script.leave(inherited, worker.let_go, exit_code)


class Worker(TrialProcess):
    def __init__(
        self,
        channel: End,
        setup: messages.Setup,
        stacks_fd: int,
        host: messages.Host | None,
        early: EarlyContext,
    ) -> None:
        super().__init__(channel, setup.settings)
        self.setup, self.channel, self.stacks_fd, self.host = setup, channel, stacks_fd, host
        self._early = early
        self._receiving = threading.Lock()
        self._running = True
        self._measure = setup.measure
        self._function: Callable[..., Any] | None = None
        self._fixed: dict[str, Any] = {}
        self._initialized: set[bindings.Key] = set()  # variables that no later call may set back
        self._cells: dict[tuple[int, str], Any] = {}  # the job's
        self._referee: Referee | None = None
        self._is_repeating = False
        self._seeds_itself = False  # the initializer does
        self.context = _context.Context()

    def serve(self, run: Any, preloaded: dict[str, set[str]]) -> None:
        self._enter(run)
        _context.worker = self
        try:
            imports = self._prepare(run, preloaded)
        except BaseException as error:
            self.send(messages.Returned(None, self._describe(error, "starting"), None, None))
            return
        self.send(messages.Ready())
        first = True
        while type(run) is messages.Run:
            if not first:
                self._enter(run)
            done, first = self._attempt(run, first), False
            script.flush_output()
            if self._observer:
                self._observer.end(releasing=self.setup.job.reuse)
            if imported := imports.take_imported():
                self.send(messages.Imported(imported))
            with self._receiving:  # a thread that the trial left behind must not take the next message
                self._running = False
            self.send(self.host.complete(done) if self.host else done)
            lingers = self.setup.linger and not (done.error or self._is_stopping)
            run = self._channel.receive() if lingers else None

    def let_go(self) -> None:
        self._function, self._fixed, self._cells = None, {}, {}
        for registry in (functions.namespaces, functions.cells, functions.replaced):
            registry.clear()

    def _enter(self, run: messages.Run) -> None:
        s = self._settings
        self.context = _context.Context(
            run.number, run.attempt, s.gpus, s.memory_limit, run.seed, s.rank, s.world_size
        ).within(run.directory)
        putenv(
            _context.DIRECTORY_VARIABLE, run.directory or ""
        )  # for its children; `os.environ` stays the caller's
        self._running = True
        set_title(f"isolate trial {run.number}" + f" rank {s.rank}" * (s.world_size > 1))
        if run.directory and run.parameters:
            with contextlib.suppress(OSError):  # the log says so
                _context.write_parameters(run.directory, run.parameters, replace=False)
        if self._observer:
            self._observer.begin(self._observed(run))

    def _observed(self, run: messages.Run) -> ObservedTrial:
        job, scratch = self.setup.job, self.setup.scratch
        return ObservedTrial(
            start=job.script.folder or os.sep,
            own_folder=run.directory or os.devnull,
            began=time.time_ns(),
            scratch=scratch,
            number=run.number,
            holder=f"{os.path.basename(scratch).partition('.')[0]} {run.number} {run.attempt}",
            is_recorded=job.is_recorded,
            may_differ=job.may_differ,
        )

    def _prepare(self, run: messages.Run, preloaded: dict[str, set[str]]) -> ImportHook:
        setup, job = self.setup, self.setup.job
        environment.assign({**setup.variables, **setup.pinned})
        script.enter(job.script)
        certain = {package_of(name) for name in setup.imports.modules}
        guessed = {name for root, brought in preloaded.items() if root not in certain for name in brought}
        speculative = set(filter(origins.is_third_party, guessed - certain))
        imports = ImportHook(job.sources, speculative, self._restart)
        patches.serve_spawned_children(imports.when_imported)
        keyboard.install(
            imports.when_imported, job.state.surroundings, self.send, self._channel.wait_until_read
        )

        backends, chosen = unpack(job.backends)
        self._take_device(
            imports,
            backends,
            chosen,
            pinned=setup.pinned,
            frameworks=job.frameworks,
            rendezvous=setup.rendezvous,
            seeds=self._seeds(run),
            on_variable_change=functools.partial(self._variable_changes, imports),
        )
        if self._settings.gpus:
            restart = functools.partial(self._restart, None)
            self._early.watch(
                self._frameworks.usage, lambda text: self._warn(f"Trial {run.number} {text}"), restart
            )
        observer = self._observe(self._observed(run), imports, backends, is_loading=True)
        imports.around_repeated = functools.partial(self._repeating, imports, run.seed)

        self._carried = Carried(
            job.state, imports, backends, job.environment, self._ask_reference, self._differs
        )
        inheritance = Inheritance(self._carried, job.sources, job.backends, job.environment, self._warn)
        patches.send_with_processes(imports.when_imported, inheritance)
        self._carried.begin()
        self._function, self._fixed, initializer, initargs = unpack(job.code, self._carried.find)
        if run.state:
            self._carried.advance(run.state)
        self._carried.loaded()
        observer.listen()
        if run.seed is None:
            self._frameworks.seed(self._seeds(run))
        if initializer is not None:
            self._initialize(initializer, initargs, more_code=job.reuse or type(run.call) is not bytes)
        self._cells = dict(functions.cells)
        return imports

    def _variable_changes(self, imports: ImportHook, name: str) -> None:
        imports.environment_changed()
        self._early.variable_changes(name)

    @contextlib.contextmanager
    def _repeating(self, imports: ImportHook, seed: int | None) -> Iterator[None]:
        """Keep a module's second import from seeding again, or from writing over the caller's files."""
        if self._is_repeating:  # the outermost import covers those within it
            yield
            return
        self._is_repeating = True
        try:
            # With `seed=`, `_attempt` seeds after loading.
            with imports.around() if seed is None else contextlib.nullcontext(), sparing_files():
                yield
        finally:
            self._is_repeating = False

    def _initialize(self, initializer: Callable[..., Any], arguments: Any, more_code: bool) -> None:
        states = self._frameworks.random_states()
        if more_code:
            self._initialized = bindings.changed_by(initializer, arguments, self._frameworks.backends)
        else:
            initializer(*arguments)
        self._seeds_itself = not states.items() <= self._frameworks.random_states().items()

    def _seeds(self, run: messages.Run) -> Seeds:
        sweep = (run.state or self.setup.job.state).random
        return seeds_of_trial(run.seed, sweep, run.number, self._settings.rank, run.failures)

    def _load(self, run: messages.Run, first: bool) -> tuple[Any, ...]:
        """Return the call's arguments, keywords and function."""
        if not first:
            functions.cells = dict(self._cells)  # those of earlier calls would pile up
            if run.state:
                self._carried.advance(run.state)
        # The caller's filters are in force, and it made these imports before it set them.
        with bindings.keeping(self._initialized), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with OffTheClock(self.send):
                *own, args, kwargs = unpack(run.call, self._carried.find)
        return args, kwargs, own[0] if own else self._function

    def _attempt(self, run: messages.Run, first: bool) -> messages.Returned:
        frameworks, stage, data, raised, pruned = self._frameworks, "loading", None, None, False
        changes: tuple[Change, ...] = ()
        try:
            args, kwargs, function = self._load(run, first)
            if run.seed is not None or not (first or self._seeds_itself):
                frameworks.seed(self._seeds(run))
            if not first:
                frameworks.begin()
            given = {"function": function, "args": args, "kwargs": {**self._fixed, **kwargs}}
            watch = Watch(run.watched, given, frameworks.active, self._carried.own_generators)
            stage = "running"
            value, pruned = self._call(function, args, {**self._fixed, **kwargs})
            frameworks.finish()
            changes = watch.changes()
            if self.setup.is_mps_client:
                mps_clients.confirm()
            stage = "returning"
            data = pickling.dumps(value, frameworks.backends)
        except BaseException as error:
            raised = self._describe(error, stage)
            if self.host:
                raised = self.host.explain(error, raised)
        usage, overhead = frameworks.usage(), None
        if usage and usage.held is not None and self._measure:
            self._measure, overhead = False, self._overhead(usage)
        peak, refused = (usage.peak, usage.refused) if usage else (None, False)
        suits = self._early.ended(failed=raised is not None) and not refused
        return messages.Returned(data, raised, peak, overhead, pruned, suits, refused, changes)

    def _call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
        """Return its value, and whether it was pruned."""
        referee = None
        if (pruning := self.setup.job.pruning) and self._settings.rank == 0:
            referee = self._referee = Referee(pruning, self._ask_verdict, self._leave_pruned)
        try:
            value = function(*args, **kwargs)
        except messages.Pruned as pruned:
            return next(iter(pruned.args), None), True
        finally:
            if os.getpid() != self._pid:
                _end_forked_child()
            if referee:
                self._referee = None
                referee.close()
        return (None, True) if referee and referee.is_pruned else (value, False)

    def _ask_verdict(self, report: GoalReport) -> bool:
        # A signal handler may have cut in, and would wait for the call that it has interrupted.
        is_busy = self._receiving.locked() or self._sending._is_owned()  # type: ignore[attr-defined]
        return not (is_busy or self._is_stopping) and bool(self.ask(report, "goal"))

    def _leave_pruned(self) -> None:
        script.flush_output()
        self._leave_now(messages.Returned(pickling.dumps(None), None, None, None, pruned=True, is_last=True))

    def _leave_now(self, last: messages.Returned | messages.Stale) -> NoReturn:
        """Exit from within the user's code, which may have work on the GPU."""
        script.abandon_threads()
        self.send(last)
        os._exit(0)

    def _describe(self, error: BaseException, stage: str) -> messages.Raised:
        at, frames = time.monotonic(), error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            frames = frames.tb_next
        error.__traceback__ = frames
        try:
            summary = f"{type(error).__name__}: {error}".removesuffix(": ")
        except Exception:
            summary = type(error).__name__
        try:
            pickled = pickling.dumps(error, self._frameworks.backends)
        except Exception:
            pickled = None
        text = "".join(traceback.format_exception(error))
        importing = (
            frame.f_globals.get("__name__")
            for frame, _ in traceback.walk_tb(frames)
            if frame.f_code.co_name == "<module>"
        )
        if again := [name for name in importing if name in self.setup.job.sources.modules]:
            text += f"Each trial imports {again[-1]} again. Fix: move what must run only once out of its top level.\n"
        return messages.Raised(
            stage, summary[:2000], text[-20_000:], pickled, self._frameworks.diagnose(error), at
        )

    def _differs(self, remark: Remark) -> None:
        """End the trial, where an exception could be caught by the import that led here."""
        if not remark.is_allowed(self.setup.job.may_differ) and os.getpid() == self._pid:
            script.flush_output()
            self._leave_now(messages.Returned(None, self._describe(remark.error(), "loading"), None, None))

    def _ask_reference(self, doubt: Doubt) -> Any:
        with contextlib.suppress(IsolateError):  # in a child, which has no channel
            return self.ask(doubt, "reference")
        return None

    def _restart(self, package: str | None) -> None:
        if os.getpid() == self._pid:
            self._leave_now(messages.Stale(package))

    def report(self, metrics: dict[str, Any]) -> None:
        if self._running:
            super().report(metrics)
            if (referee := self._referee) and os.getpid() == self._pid:
                referee.hear(metrics)

    def ask(self, question: Any, topic: messages.Topic = "study") -> Any:
        if os.getpid() != self._pid:
            raise IsolateError("only the trial's own process can use its Optuna trial, not a child of it")
        with self._receiving:
            if not self._running:
                raise IsolateError("this trial has ended")
            self.send(messages.Question(pickling.dumps(question, self._frameworks.backends), topic))
            answer = self._channel.receive()
        if type(answer) is not messages.Answer:
            script.abandon_threads()
            os._exit(1)  # the caller is gone
        return unpack(answer.data)[0]


def _end_forked_child() -> NoReturn:
    """End a child that the trial forked and that ran off the end of the function, as a script would."""
    error = sys.exc_info()[1]
    code = error.code if isinstance(error, SystemExit) else int(error is not None)
    if error is not None and not isinstance(error, SystemExit):
        traceback.print_exc()
    script.flush_output()
    os._exit(code if isinstance(code, int) else int(code is not None))
