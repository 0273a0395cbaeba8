"""What a trial can ask about itself."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

from ._public import public

DIRECTORY_VARIABLE = "ISOLATE_TRIAL_DIRECTORY"  # for the processes that a trial starts
PARAMETERS = "params.json"


@public
@dataclass(frozen=True)
class Context:
    """Where the calling code runs. Outside a trial `index` is None and the rest is neutral."""

    index: int | None = None
    attempt: int = 1
    gpus: tuple[str, ...] = ()
    memory_limit: int | None = None
    seed: int | None = None
    rank: int = 0
    world_size: int = 1
    # Not a field, so that it counts neither in comparisons nor in the seed of a point that holds a Context.
    _directory: ClassVar[str | None] = None

    @property
    def directory(self) -> Path:
        """The trial's own folder, the same on every attempt. Outside a trial, the working folder."""
        if self._directory is None:
            return Path.cwd()
        folder = Path(self._directory)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def within(self, directory: str | None) -> Context:
        """Return a copy whose `directory` is this absolute path. The folder is made at its first use."""
        context = replace(self)
        if directory:
            vars(context)["_directory"] = directory
        return context


def write_parameters(folder: str | Path, shown: str, replace: bool) -> None:
    """The caller and the trial's worker may both do this at once: neither waits for the other's disk."""
    path = Path(folder, PARAMETERS)
    if replace or not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Beside the folder, so that the trial never sees it there.
        draft = path.parent.with_name(f".{os.urandom(8).hex()}.new")
        try:
            draft.write_text(shown + "\n", encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


class RunningWorker(Protocol):
    """A worker's way to its caller."""

    context: Context

    def report(self, metrics: dict[str, Any]) -> None: ...

    def send(self, message: object) -> None: ...

    def ask(self, question: Any) -> Any: ...


worker: RunningWorker | None = None  # set in workers only


@public
def current() -> Context:
    """Return the running trial's number, attempt, GPUs, memory cap, seed, rank and folder."""
    return worker.context if worker else Context().within(os.environ.get(DIRECTORY_VARIABLE))


@public
def report(**metrics: Any) -> None:
    """Show progress: the values appear live and are kept in `Trial.reports`. No effect outside a trial."""
    if worker:
        worker.report({name: _plain(value) for name, value in metrics.items()})


def _plain(value: Any) -> Any:
    """Reduce a metric to built-in types, so that reading it imports nothing and opens no GPU."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if hasattr(value, "numpy"):
        return _plain(value.numpy())
    return float(value) if hasattr(value, "__float__") else str(value)
