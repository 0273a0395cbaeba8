"""The interface between isolate and a framework."""

from __future__ import annotations

import functools
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from ._errors import warn
from ._public import public

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


@public
@dataclass(frozen=True, kw_only=True)
class Settings:
    """What one worker process was given."""

    gpus: tuple[str, ...] = ()
    """UUIDs of the visible GPUs, in the order of `cuda:N`. Empty on a CPU slot."""
    memory_limit: int | None = None
    """Bytes that the framework may allocate on each GPU."""
    memory_total: int = 0
    """Bytes on the largest of those GPUs."""
    measuring: bool = False
    """Whether `per_device="auto"` is still finding out what trials need. Take memory only as it is used."""
    threads: int | None = None
    """CPU threads; None when the user's own thread variables decide."""
    rank: int = 0
    world_size: int = 1
    rendezvous_fd: int | None = None
    """In rank 0: a listening loopback socket on MASTER_PORT."""
    warn: Callable[[str], None] = warn
    """Shows a warning in the caller, once per sweep."""


@public
@dataclass(frozen=True)
class Usage:
    """GPU memory of one framework in this process, in bytes on its fullest GPU."""

    peak: int
    held: int | None = None
    """Taken from the driver right now, if known. The rest of the process's memory is overhead."""
    refused: bool = False
    """Whether an allocation has failed in this process, even if the trial caught the error."""


@public
@dataclass(frozen=True)
class Fault:
    """What an exception says about the machine."""

    kind: Literal["gpu_memory", "host_memory", "hardware"]
    requested: int = 0
    """Size of the allocation that failed, if known."""
    certain: bool = True
    """False if the error has other causes too. Such a trial gets one larger retry, if it was capped."""
    by_driver: bool = False
    """True if the allocation was outside the framework's allocator, so that no cap can have refused it."""
    keeps_reserve: bool = False
    """Uncapped, the framework leaves a part of the GPU unused, which a cap would let it have."""


@public
class Backend:
    """Teaches isolate one framework. Set `name`, and override only the methods you need.

    Instances are pickled and sent to workers, so import the framework inside the methods.
    Those for variables, `preload` and those that diagnose or read may be called before `module` is imported.
    """

    name: str = ""
    module: str = ""
    """The module whose import activates this backend. Empty: it is active from the start."""
    carries: Sequence[str] = ()
    """Set-up calls whose effect `capture` carries, as patterns such as "torch.set_default_*"."""
    per_process: Sequence[str] = ()
    """Set-up calls that are rightly not carried, such as for thread counts, as the same patterns."""
    variables: Mapping[str, str | None] = MappingProxyType({})
    """Variables that `module` reads at import, each with a default or None. They follow trials to a cluster."""
    hosts_rendezvous: bool = False
    """Whether `configure` listens on `Settings.rendezvous_fd`. If none does, the trial may use the port."""

    def environment(self, settings: Settings) -> Mapping[str, str | None]:
        """Return variables to set (None: unset) in a new worker. The trial cannot change them."""
        return {}

    def program_environment(
        self, settings: Settings, inherited: Mapping[str, str]
    ) -> Mapping[str, str | None]:
        """Return the variables from which the framework reads its cap in another program.

        `inherited` is what that program would get otherwise. `environment` is set there too.
        """
        return {}

    def configure(self, settings: Settings) -> None:
        """Pin, cap and set threads, once per process. Avoid starting CUDA here."""

    def seed(self, seed: int) -> None:
        """Seed the framework's global generators."""

    def save_random(self) -> Callable[[], object]:
        """Return a function that puts the global generators back as they are now."""
        return lambda: None

    def random_state(self) -> Any:
        """In the caller: return the global generator's state as plain data, without advancing it."""
        return None

    def advance_random(self) -> None:
        """In the caller: draw once from the global generator, as a loop would have, so that the next sweep differs."""
        self.seed(zlib.crc32(repr(self.random_state()).encode()) >> 1)

    def chosen_gpus(self) -> Sequence[int]:
        """In the caller: return the GPUs that the program has picked in the framework's own way. Start nothing."""
        return ()

    def capture(self) -> Any:
        """In the caller: return global settings that trials should inherit."""
        return None

    def restore(self, state: Any) -> None:
        """In a worker: apply what `capture` returned."""

    def inputs(self, names: Collection[str]) -> Mapping[str, Any]:
        """In the caller: return the settings that can change a result of code which uses these identifiers.

        A recorded trial runs again if one of them has changed.
        """
        return {}

    def reveal_files(self) -> None:
        """In a trial: have `module` call `sys.audit("open", path, None, flags)` for files that it opens in C."""

    def preload(self, names: Collection[str]) -> Sequence[str]:
        """Return submodules that code using these identifiers will import lazily."""
        return ()

    def begin(self) -> None:
        """Prepare for a trial in a reused process, for instance by resetting the peak."""

    def finish(self) -> None:
        """Wait for the device after a trial, raising any error that was still pending."""

    def usage(self) -> Usage | None:
        """Return GPU memory use, or None if no GPU was touched."""
        return None

    def diagnose(self, error: BaseException) -> Fault | None:
        """Recognise the framework's ways of saying that memory ran out."""
        return None

    def diagnose_output(self, text: str) -> Fault | None:
        """Do as `diagnose`, from the last output of a program that failed."""
        return None

    def reduce(self, obj: Any, returning: bool) -> Any:
        """Pickle `obj` as `__reduce__` would, or return NotImplemented.

        `returning` is true on the way to the caller, where unpickling must not touch a GPU.
        """
        return NotImplemented

    def read_tensor(self, obj: Any) -> tuple[Any, tuple[Any, ...]] | None:
        """In the caller, for keys and seeds: read a tensor that `numpy.asarray` cannot be trusted with.

        Return its elements in a form that NumPy can read, and what else a trial could tell about it.
        """
        return None

    def read_model(self, obj: Any) -> Mapping[str, Any] | None:
        """In the caller, for keys and seeds: read a model, a layer or the like, in place of its pickle.

        Return "config", what it was made from; "parts", the objects in it; "weights", an iterable of
        arrays; and "pickle_varies", whether an equal object could have another pickle.
        """
        return None

    def allocate(self, nbytes: int, on_gpu: bool) -> None:
        """For `isolate doctor`: put that many bytes on the device, or raise why the framework cannot."""

    def is_generator(self, obj: Any) -> bool:
        """Tell whether `obj` is a random generator with a state of its own."""
        return False


_registered: dict[str, Backend] = {}


@public
def register_backend(backend: Backend | type[Backend]) -> None:
    """Make a backend part of `backend="auto"` and selectable by name. It replaces any of the same name."""
    if isinstance(backend, type) and issubclass(backend, Backend):
        backend = backend()
    if not isinstance(backend, Backend):
        raise TypeError(f"register_backend takes an isolate.Backend, not {backend!r}")
    if not backend.name or backend.name == "auto":
        raise ValueError(f"{type(backend).__name__}.name must be set, to something other than 'auto'")
    _registered[backend.name] = backend


def known_backends() -> dict[str, Backend]:
    _discover()
    return dict(_registered)


def imported(backends: Iterable[Backend]) -> list[Backend]:
    """Return those whose frameworks this process has. Asking any other would import it."""
    return [backend for backend in backends if not backend.module or backend.module in sys.modules]


@functools.cache
def known_libraries() -> Sequence[Backend]:
    """Return the rows of the table of libraries. They carry state, and neither pin nor cap."""
    return [row for entry in installed_plugins("isolate.libraries") for row in entry.load()]


# As pyproject.toml declares them. A bare checkout has no metadata, and its trials must not run without a cap.
_OWN_PLUGINS = {
    "isolate.backends": {"built-in": "isolate_backends:BUILT_IN"},
    "isolate.libraries": {"built-in": "isolate_backends:LIBRARIES"},
    "isolate.clusters": {"ray": "isolate._integrations.ray.cluster:RayCluster"},
    "isolate.pruners": {"optuna": "isolate._integrations.optuna.pruning:Pruner"},
    "isolate.replays": {"objective": "isolate._integrations.optuna:replayed_trial"},
}


def installed_plugins(group: str) -> list[EntryPoint]:
    """Return the entry points of a group, isolate's own first."""
    from importlib.metadata import EntryPoint  # no worker needs it

    own = _OWN_PLUGINS[group]
    others = [entry for entry in _entry_points().select(group=group) if entry.value not in own.values()]
    return [*(EntryPoint(name, value, group) for name, value in own.items()), *others]


@functools.cache
def _entry_points() -> Any:
    from importlib.metadata import entry_points

    return entry_points()


@functools.cache
def _discover() -> None:
    by_hand = dict(_registered)
    for entry in installed_plugins("isolate.backends"):
        try:
            loaded = entry.load()
            for backend in loaded if isinstance(loaded, tuple) else [loaded]:
                register_backend(backend)
        except Exception as error:
            warn(f"The backend {entry.name!r} ({entry.value}) could not be loaded: {error!r}")
    _registered.update(by_hand)
