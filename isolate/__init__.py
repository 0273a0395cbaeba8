"""Train many models on the GPUs you have: one pinned, capped process per trial."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._backend import Backend, Fault, Settings, Usage, register_backend
from ._context import Context, current, report
from ._errors import (
    DeviceError,
    IsolateError,
    IsolateWarning,
    SerializationError,
    StateError,
    TrialCancelled,
    TrialCrashed,
    TrialError,
    TrialFailed,
    TrialOutOfMemory,
    TrialTimeout,
)
from ._gpu import device

if _TYPE_CHECKING:
    from . import callbacks
    from ._api.debug import debug
    from ._api.launch import launch
    from ._api.map import imap, last_results, map
    from ._api.pool import Pool
    from ._api.sampling import sample
    from ._commands.command import Command, command
    from ._gpu.visibility import Device, devices
    from ._integrations.joblib import register_joblib
    from ._integrations.optuna import optimize
    from ._results.results import AttemptRecord, Results, SweepError, Trial
    from ._store.loading import load

__version__ = "0.2.0"

# Stored pickles name modules that have moved.
__path__.append(f"{__path__[0]}/_store/migrations/old_modules")

__all__ = [
    "AttemptRecord",
    "Backend",
    "Command",
    "Context",
    "Device",
    "DeviceError",
    "Fault",
    "IsolateError",
    "IsolateWarning",
    "Pool",
    "Results",
    "SerializationError",
    "Settings",
    "StateError",
    "SweepError",
    "Trial",
    "TrialCancelled",
    "TrialCrashed",
    "TrialError",
    "TrialFailed",
    "TrialOutOfMemory",
    "TrialTimeout",
    "Usage",
    "callbacks",
    "command",
    "current",
    "debug",
    "device",
    "devices",
    "imap",
    "last_results",
    "launch",
    "load",
    "map",
    "optimize",
    "register_backend",
    "register_joblib",
    "report",
    "sample",
]

# Loaded on first use: every worker imports this package and needs none of these.
_HOMES = {
    "AttemptRecord": "._results.results",
    "Command": "._commands.command",
    "Device": "._gpu.visibility",
    "Pool": "._api.pool",
    "Results": "._results.results",
    "SweepError": "._results.results",
    "Trial": "._results.results",
    "command": "._commands.command",
    "debug": "._api.debug",
    "devices": "._gpu.visibility",
    "imap": "._api.map",
    "last_results": "._api.map",
    "launch": "._api.launch",
    "load": "._store.loading",
    "map": "._api.map",
    "optimize": "._integrations.optuna",
    "register_joblib": "._integrations.joblib",
    "sample": "._api.sampling",
    # Not for users: stored values name them.
    "_cached": "._state.pickles.pickling",
    "_dispatching": "._state.pickles.pickling",
    "_find_sent": "._state.pickles.pickling",
    "_restore": "._state.pickles.classes",
    "_traceback": "._state.pickles.tracebacks",
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "callbacks":
            return _import_module(".callbacks", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module 'isolate' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(_HOMES[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
