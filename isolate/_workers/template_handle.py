"""The caller's side of template processes. One serves one sweep at a time, and stays warm in between."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from isolate._errors import PACKAGE_FOLDER
from isolate._gpu.variables import PINNING, VISIBLE
from isolate._system import origins, processes, tree
from isolate._workers.wire.channel import Channel

from .learned_imports import LearnedImports
from .wire import orders

_MAX_IDLE = 3
# These change all the time and mean nothing to an import; a worker still gets their current values.
VOLATILE = ("PYTEST_CURRENT_TEST", "_", "PWD", "OLDPWD", *PINNING)


class TemplateKey(NamedTuple):
    """Everything that an import may depend on. Templates are never shared between keys."""

    env: Mapping[str, str]
    path: tuple[str, ...]
    installed: tuple[int, ...]  # changes with what is in each folder of packages
    gpus: int

    @classmethod
    def of(cls, env: Mapping[str, str], path: Iterable[str], gpus: int) -> TemplateKey:
        path = tuple(path)
        folders = [folder for folder in path if origins.is_installed_path(folder) and os.path.isdir(folder)]
        steady = {name: value for name, value in env.items() if name not in VOLATILE}
        return cls(steady, path, tuple(map(_contents, folders)), gpus)


def _contents(folder: str) -> int:
    # Not the folders' own times: an import changes those when it first writes bytecode.
    def stamp(entry: os.DirEntry[str]) -> int:
        is_code = entry.is_dir() and not entry.name.endswith("-info")
        return 0 if is_code else entry.stat(follow_symlinks=False).st_mtime_ns

    with contextlib.suppress(OSError), os.scandir(folder) as entries:  # pip may be at work
        return hash(frozenset((entry.name, stamp(entry)) for entry in entries if entry.name != "__pycache__"))
    return 0


def interpreter(role: str, numbers: Iterable[int], key: TemplateKey) -> list[str]:
    """Return the command line of a keeper, which has the caller's flags and finds the caller's packages."""
    flags = [flag for flag in subprocess._args_from_interpreter_flags() if flag != "-i"]  # type: ignore[attr-defined]
    return orders.command(flags, role, numbers, [*key.path, os.path.dirname(os.path.dirname(PACKAGE_FOLDER))])


class TemplateHandle:
    def __init__(self, template_key: TemplateKey) -> None:
        self.template_key = template_key
        self.asked: set[str] = set()
        self.packages: set[str] = set()  # what users' code asked for, as against libraries
        self.importing: str | None = None
        self.own_variables: dict[str, str] = {}  # set by its imports
        self.usable = True
        self.has_served = False  # if so, its exit says nothing about the next: it may only have been idle
        self.workers: dict[int, Any] = {}  # by pid
        self.pending: dict[int, Any] = {}  # by ticket, until forked
        self.heard_at: float | None = None  # in watched time; None until the next tick
        ours, theirs = socket.socketpair()
        with theirs:
            self.keeper = subprocess.Popen(
                interpreter("keeper", [theirs.fileno(), os.getpid()], template_key),
                env={**template_key.env, VISIBLE: ""},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C at the terminal is for the caller to handle
            )
        self.channel = Channel(ours, blocking=False)
        _everyone.add(self)

    def suits(self, template_key: TemplateKey, learned: LearnedImports, modules: set[str]) -> bool:
        if (
            not self.usable
            or self.template_key[1:] != template_key[1:]
            or not self._same_variables(template_key.env)
        ):
            return False
        wanted = learned.packages & {orders.package_of(name) for name in modules}
        if learned.strict:
            return all(orders.package_of(name) in learned.certain for name in self.asked)
        # What the caller has imported too would be there in a plain script; anything else is not forced on it.
        extra = self.packages - wanted
        return not extra or (bool(self.packages & wanted) and extra <= sys.modules.keys())

    def _same_variables(self, env: Mapping[str, str]) -> bool:
        # The caller gains the variables that a library sets by importing it too, to read a result for instance.
        changed = {name for name, _ in env.items() ^ self.template_key.env.items()}
        return all(name in env and env[name] == self.own_variables.get(name) for name in changed)

    def preload(self, learned: LearnedImports, order: orders.Preload) -> None:
        if new := [name for name in order.modules if name not in self.asked]:
            self.asked.update(new)
            self.packages |= learned.packages & {orders.package_of(name) for name in new}
            self.order(order._replace(modules=new))

    def order(self, message: object) -> None:
        if not self.pending and not self.importing:
            self.heard_at = None
        self.channel.send(message)

    def last_words(self) -> str:
        """Return what it printed if it could not even start."""
        assert self.keeper.stdout
        os.set_blocking(self.keeper.stdout.fileno(), False)
        return (self.keeper.stdout.read(8192) or b"").decode(errors="replace").strip()

    def close(self) -> None:
        """End it and all below it."""
        _everyone.discard(self)
        self.usable = False
        self.channel.close()
        if self.keeper.poll() is None:
            below = tree.family([self.keeper.pid])[1:]
            processes.kill(below)
            self.keeper.send_signal(signal.SIGHUP)
            try:
                self.keeper.wait(0.5)
            except subprocess.TimeoutExpired:
                self.keeper.kill()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.keeper.wait(0.2)
        if self.keeper.stdout:
            self.keeper.stdout.close()


_lock = threading.Lock()
_idle: list[TemplateHandle] = []
_everyone: set[TemplateHandle] = set()


def borrow(template_key: TemplateKey, learned: LearnedImports, modules: set[str]) -> TemplateHandle:
    with _lock:
        suitable = [template for template in _idle if template.suits(template_key, learned, modules)]
        if best := max(suitable, key=lambda template: len(template.asked & modules), default=None):
            _idle.remove(best)
            best.heard_at = None
            return best
    return TemplateHandle(template_key)


def give_back(template: TemplateHandle) -> None:
    with _lock:
        _idle.append(template)
        surplus = [old for old in _idle if old.keeper.poll() is not None] or _idle[:-_MAX_IDLE]
        _idle[:] = [old for old in _idle if old not in surplus]
    for old in surplus:
        old.close()


@atexit.register
def close_all() -> None:
    _idle.clear()
    for template in list(_everyone):
        template.close()


def _forget_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    for template in _everyone:
        template.channel.socket.close()
    _idle.clear()
    _everyone.clear()


processes.at_fork(after_in_child=_forget_in_child)
