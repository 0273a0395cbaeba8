"""The module paths that version 0.1.0 wrote into pickles, keys and seeds. They must keep resolving."""

import sys
from types import ModuleType

import isolate

_HELD = {
    "backend": ("Backend", "Fault", "Settings", "Usage", "register_backend"),
    "context": ("Context", "current", "device", "report"),
    "devices": ("Device", "devices"),
    "pickling": ("_cached", "_dispatching", "_find_sent"),
    "results": ("Results", "Span", "Trial"),
}
_RENAMED = {"Span": "AttemptRecord"}

OLD_SPELLING: dict[object, tuple[str, str]] = {}

for _file, _names in _HELD.items():
    _module = sys.modules[f"{__name__}.{_file}"] = ModuleType(f"{__name__}.{_file}")
    for _name in _names:
        _definition = vars(_module)[_name] = getattr(isolate, _RENAMED.get(_name, _name))
        OLD_SPELLING[_definition] = _module.__name__, _name
