"""What is known of the Python scripts that commands run, and what a worker and such a script say to each other."""

from __future__ import annotations

from typing import Any, NamedTuple

from isolate._backend import Fault
from isolate._context import Context
from isolate._workers.wire.blob import Descriptor
from isolate._workers.wire.orders import package_of
from isolate._workers.wire.pieces import Parcel
from isolate._workers.wire.sightings import ObservedTrial


class Head(NamedTuple):
    """The start of a command, which says what is run: the program, and up to its script if it has one."""

    variables: tuple[tuple[str, str], ...]  # assigned in front of it
    words: tuple[str, ...]


class PythonScript(NamedTuple):
    """`python script.py` or `python -m module`, with our own interpreter."""

    head: Head
    folder: str  # the working folder, from which it was found
    executable: str
    flags: tuple[str, ...]
    target: str  # the script as it was written, or the module's name
    is_module: bool
    path: tuple[str, ...]  # sys.path, as from a shell
    at_startup: frozenset[str]  # the modules that a new interpreter has
    # The rest is known only if the caller has read the script.
    sources: tuple[tuple[str, bytes], ...] = ()
    can_fork: bool = False
    early: tuple[str, ...] = ()  # installed modules that it imports before it could affect their import
    imports_late: bool = True  # it may import other packages after that
    sets_variables: bool = True
    sets_threads: bool = False  # through OMP_NUM_THREADS or its like

    @property
    def packages(self) -> set[str]:
        """Those of the `early` modules."""
        return {package_of(name) for name in self.early}


class RunScript(NamedTuple):
    script: PythonScript
    arguments: list[str]
    folder: str
    environment: dict[str, str]
    pinned: dict[str, str | None]
    context: Context
    settings: dict[str, Any]  # the fields of Settings
    backends: Parcel  # as in a Job
    backend_path: list[str]  # where their classes are found
    measure: bool
    rendezvous: Descriptor | None
    stacks: Descriptor | None
    observed: ObservedTrial | None


class ScriptEnded(NamedTuple):
    """Its last line has run. Its exit hooks have not."""

    error: str  # the exception that ended it, in one line
    fault: Fault | None
    peak: int | None
    overhead: int | None
