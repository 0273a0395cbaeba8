"""The process of a command's Python script: pinned and capped like a worker, and otherwise as from a shell.

It is forked before the worker has taken anything over from the caller, or it is a new interpreter.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib.util
import io
import os
import runpy
import shlex
import socket
import sys
import traceback
from importlib.machinery import SourceFileLoader
from typing import Any, NoReturn

from isolate import _context
from isolate._errors import PACKAGE_FOLDER, IsolateError
from isolate._state.pickles.parcel import remember_source, unpack
from isolate._system import files, origins, processes, stacks
from isolate._workers.child import environment, script
from isolate._workers.child.frameworks import unpredictable_seed
from isolate._workers.child.imports import ImportHook
from isolate._workers.child.title import set_title
from isolate._workers.child.trial_process import TrialProcess
from isolate._workers.wire import messages
from isolate._workers.wire.channel import Channel
from isolate._workers.wire.frames import End
from isolate._workers.wire.pieces import Pieces

from .kept_open import keep_open
from .scripts import PythonScript, RunScript, ScriptEnded


def main(*handles: int) -> NoReturn:
    """They are those of a socket, or of two pipes."""
    channel: End
    if handles[1:]:
        from isolate._workers.wire.pipes import ChildEnd

        channel = ChildEnd.inherited(*handles)
    else:
        os.set_inheritable(handles[0], False)
        channel = Channel(socket.socket(fileno=handles[0]), blocking=True)
    if (order := channel.receive()) is None:
        os._exit(1)
    inherited = files.open_for_writing()
    if sys.platform != "win32":  # where they are handles, and no descriptors
        keep_open([*handles, *([order.stacks.fd] if order.stacks else [])])
    process = ScriptProcess(channel, order)
    code = process.run()
    script.leave(inherited, lambda: None, code)


class ScriptProcess(TrialProcess):
    def __init__(self, channel: End, order: RunScript) -> None:
        super().__init__(channel, order.settings)
        self.context, self._order = order.context, order
        _context.worker = self
        if order.stacks:
            stacks.serve(order.stacks.detach())
        set_title(shlex.join([*order.script.head.words, *order.arguments]))
        environment.assign({**dict.fromkeys(os.environ.keys() - order.environment), **order.environment})
        os.chdir(order.folder)

        sys.path[:] = order.backend_path
        backends, chosen = unpack(order.backends)
        sys.path[:] = order.script.path
        paths, texts = zip(*order.script.sources, strict=True) if order.script.sources else ((), ())
        snapshot = Pieces.of([memoryview(text) for text in texts], sys.maxsize)
        self._imports = ImportHook(messages.Sources(paths, snapshot, {}, ()))
        self._take_device(
            self._imports,
            backends,
            chosen,
            pinned=order.pinned,
            frameworks=[backend.module for backend in backends],
            rendezvous=order.rendezvous,
            seeds=self._seed,
            on_variable_change=lambda name: self._imports.environment_changed(),
        )
        self._imports.around = contextlib.nullcontext  # what an import draws, it draws from a shell too
        if order.observed:
            self._observe(order.observed, self._imports, backends)

    def run(self) -> int:
        """Run the script, and return its exit status."""
        error, code = None, 0
        _enter(self._order.script, self._order.arguments)
        try:
            _execute(self._order.script)
            script.join_threads()
            if os.getpid() == self._pid:
                self._frameworks.finish()
        except BaseException as caught:
            error, code = caught, _exit_status(caught)
            script.join_threads()
        if os.getpid() == self._pid:  # or it is a fork that ran off the end of the script
            self._conclude(error if code else None)
        return code

    def _conclude(self, error: BaseException | None) -> None:
        usage = self._frameworks.usage()
        overhead = self._overhead(usage) if self._order.measure else None
        summary = ""
        if error and not isinstance(error, SystemExit):
            with contextlib.suppress(Exception):  # its own __str__ may raise
                summary = f"{type(error).__name__}: {error}".removesuffix(": ")[:2000]
        if self._observer:
            self._observer.pass_on()
        self.send(messages.Imported(self._imports.take_imported()))
        self.send(
            ScriptEnded(summary, self._frameworks.diagnose(error), usage.peak if usage else None, overhead)
        )

    def _seed(self, backend: str) -> int:
        return unpredictable_seed(backend) if self.context.seed is None else self.context.seed

    def ask(self, question: Any) -> Any:
        raise IsolateError("a command's script cannot use an Optuna trial of the sweep that runs it")


def _enter(found: PythonScript, arguments: list[str]) -> None:
    """Leave only what a new interpreter would have, and the installed packages."""
    sys.argv[:] = ["-m" if found.is_module else found.target, *arguments]
    sys.orig_argv = [*found.head.words, *arguments]
    sys.dont_write_bytecode = "-B" in found.flags or bool(
        os.environ.get("PYTHONDONTWRITEBYTECODE") and not {"-E", "-I"} & set(found.flags)
    )
    if "-u" in found.flags:
        for name, fd in (("stdout", 1), ("stderr", 2)):
            raw = io.FileIO(fd, "w", closefd=False)
            setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True))
    else:
        script.show_output_by_line()
    _forget_modules(found)
    # The same module, since multiprocessing has taken note of it.
    main = vars(sys.modules["__main__"])
    main.clear()
    main.update(dict.fromkeys(("__doc__", "__package__", "__loader__", "__spec__")), __name__="__main__")
    main.update(__annotations__={}, __builtins__=builtins)


def _forget_modules(found: PythonScript) -> None:
    """The script's own `signal.py` or `psutil.py` comes before the one that we have imported."""
    packages = {origins.top(name) for name in sys.modules} - found.at_startup - set(sys.builtin_module_names)
    packages = {name for name in packages if not origins.is_ours(name)}
    hidden = set(filter(origins.is_users, packages))  # what a backend of the caller's has brought
    for folder in found.path:
        with contextlib.suppress(OSError):
            listed = set() if origins.is_installed_path(folder) else set(os.listdir(folder))
            hidden.update(name for name in packages if f"{name}.py" in listed)
            hidden.update(
                name for name in packages & listed if os.path.isfile(f"{folder}/{name}/__init__.py")
            )
    for name in [name for name in sys.modules if origins.top(name) in hidden] if hidden else ():
        del sys.modules[name]


def _execute(found: PythonScript) -> None:
    if found.is_module:
        return runpy._run_module_as_main(found.target)  # type: ignore[attr-defined, no-any-return]
    file = os.path.join(os.getcwd(), found.target)
    if found.sources:  # the first is the script
        text = found.sources[0][1]
    else:
        with open(file, "rb") as opened:
            text = opened.read()
    code = compile(text, file, "exec", dont_inherit=True)
    remember_source(file, importlib.util.decode_source(text))
    main = vars(sys.modules["__main__"])
    main.update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
    exec(code, main)


def _exit_status(error: BaseException) -> int:
    """Show the error as Python does on its way out."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return processes.exit_status(error.code or 0)
        print(error.code, file=sys.stderr)
        return 1
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frames = frames.tb_next
    try:
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    except SystemExit as leaving:
        return _exit_status(leaving)
    except Exception:
        traceback.print_exc()
    return 130 if isinstance(error, KeyboardInterrupt) else 1
