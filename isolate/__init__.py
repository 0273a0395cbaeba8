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
    from ._command.command import Command, command
    from ._entry.debug import debug
    from ._entry.joblib import register_joblib
    from ._entry.launch import launch
    from ._entry.map import imap, last_results, map
    from ._entry.pool import Pool
    from ._gpu.visibility import Device, devices
    from ._optuna import optimize
    from ._record.loading import load
    from ._results.results import AttemptRecord, Results, SweepError, Trial

__version__ = "0.2.0"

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
]

# Loaded on first use: every worker imports this package and needs none of these.
_HOMES = {
    "AttemptRecord": "._results.results",
    "Command": "._command.command",
    "Device": "._gpu.visibility",
    "Pool": "._entry.pool",
    "Results": "._results.results",
    "SweepError": "._results.results",
    "Trial": "._results.results",
    "command": "._command.command",
    "debug": "._entry.debug",
    "devices": "._gpu.visibility",
    "imap": "._entry.map",
    "last_results": "._entry.map",
    "launch": "._entry.launch",
    "load": "._record.loading",
    "map": "._entry.map",
    "optimize": "._optuna",
    "register_joblib": "._entry.joblib",
    # Not for users: stored values name them.
    "_cached": "._shipping.pickling",
    "_dispatching": "._shipping.pickling",
    "_find_sent": "._shipping.pickling",
    "_restore": "._shipping.classes",
    "_traceback": "._shipping.tracebacks",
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
