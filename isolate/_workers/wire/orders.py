"""What the caller and a template or a spawner say to each other, and how their processes are started."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import NamedTuple

from isolate._system.origins import top

from .blob import Descriptor

# A worker's way to say that it left no child, which spares a scan of the process table.
EXIT_CHILDLESS = 113


def command(flags: Iterable[str], role: str, numbers: Iterable[int], path: Iterable[str]) -> list[str]:
    """Return the command line of a new interpreter. It never imports the caller's script.

    `role` is the module whose `main` it runs: one in `child`, or a full name.
    """
    module = role if "." in role else f"isolate._workers.child.{role}"
    arguments = ", ".join(map(str, numbers))
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main({arguments})"
    return [sys.executable, *flags, "-c", code, *path]


def package_of(module: str) -> str:
    """A module to preload is written "package.module", or "package:member"."""
    return top(module.partition(":")[0])


def is_within(module: str, package: str) -> bool:
    return module == package or module.startswith((f"{package}.", f"{package}:"))


class Preload(NamedTuple):
    modules: list[str]
    doubtful: frozenset[str]  # those to try in a fork first
    frameworks: tuple[str, ...]
    visibility: dict[str, str | None]  # so that an import sees as many GPUs as it would in a worker


class Fork(NamedTuple):
    ticket: int
    descriptors: list[Descriptor]  # channel, stdout, stderr, stacks
    clean: bool


class Spawn(NamedTuple):
    """Answered like `Fork`."""

    ticket: int
    connections: list[Descriptor]


class Streams(NamedTuple):
    """To a spawned worker, once it has a trial."""

    stdout: Descriptor
    stderr: Descriptor
    stacks: Descriptor


class ForkReply(NamedTuple):
    ticket: int
    pid: int
    error: OSError | None = None


class Reaped(NamedTuple):
    pid: int
    code: int
    stuck: bool  # something that it started cannot be killed


class Outlived(NamedTuple):
    """A worker has died of SIGTERM, and these may still be saving. The caller knows when their time is up."""

    pid: int
    by: frozenset[int]


class Importing(NamedTuple):
    module: str | None  # None: done
    variables: dict[str, str]  # set by the imports so far


class Unfit(NamedTuple):
    """A module cannot be preloaded. Unless that showed in a rehearsal, the template now exits."""

    module: str
    loaded: list[str]  # the packages that came with it
    reason: str  # completes "importing it ..."; empty if the import raised
    seconds: float
    is_rehearsal: bool


class TemplateDied(NamedTuple):
    code: int
    adopted: list[int]
