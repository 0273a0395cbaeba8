"""Train many models on the GPUs you have: one pinned, capped process per trial."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._parts.backend import Backend, Fault, Settings, Usage, register_backend
from ._parts.context import Context, current, device, report
from ._parts.errors import (
    DeviceError,
    IsolateError,
    IsolateWarning,
    SerializationError,
    SweepError,
    TrialCancelled,
    TrialCrashed,
    TrialError,
    TrialFailed,
    TrialOutOfMemory,
    TrialTimeout,
)

if _TYPE_CHECKING:
    from ._front.joblib import register_joblib
    from ._front.launch import launch
    from ._front.map import imap, last_results, map
    from ._front.optuna import optimize
    from ._front.pool import Pool
    from ._parts.devices import Device, devices
    from ._parts.results import Results, Trial

__version__ = "0.1.0"

__all__ = [
    "Backend",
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
    "SweepError",
    "Trial",
    "TrialCancelled",
    "TrialCrashed",
    "TrialError",
    "TrialFailed",
    "TrialOutOfMemory",
    "TrialTimeout",
    "Usage",
    "current",
    "device",
    "devices",
    "imap",
    "last_results",
    "launch",
    "map",
    "optimize",
    "register_backend",
    "register_joblib",
    "report",
]

# Loaded on first use: every worker imports this package and needs none of these.
_HOMES = {
    "Device": "._parts.devices",
    "Pool": "._front.pool",
    "Results": "._parts.results",
    "Trial": "._parts.results",
    "devices": "._parts.devices",
    "imap": "._front.map",
    "last_results": "._front.map",
    "launch": "._front.launch",
    "map": "._front.map",
    "optimize": "._front.optuna",
    "register_joblib": "._front.joblib",
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'isolate' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(_HOMES[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
