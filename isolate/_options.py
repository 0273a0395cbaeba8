"""The options that every entry point shares, and their validation."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from importlib.util import find_spec
from typing import Any, Literal

from ._backend import Backend, known_backends
from ._errors import missing
from ._text import MIB, suggestion

_UNITS = {"k": 10, "m": 20, "g": 30, "t": 40}


@dataclass(frozen=True)
class Options:
    """Checked options. docs/options.md gives their meanings."""

    devices: str | tuple[int | str, ...] = "auto"
    per_device: int | Literal["auto"] | None = None
    memory: int | float | None = None  # bytes, or a share of the card
    context_overhead: int | None = None
    n_jobs: int | None = None
    gpus_per_trial: int = 1
    ranks: int = 0  # not given: one process, in no process group
    backend: str | Backend | None = "auto"
    reuse: bool = False
    preload: bool = True
    fixed: Mapping[str, Any] = field(default_factory=dict)
    initializer: Callable[..., object] | None = None
    initargs: tuple[Any, ...] = ()
    env: Mapping[str, str | None] = field(default_factory=dict)
    threads: int | None = None
    seed: int | None = None
    unpack: bool | None = None
    trial_timeout: float | None = None
    stall_timeout: float | None = None
    exit_timeout: float = 10.0
    retries: int = 0
    on_error: str = "raise"
    resume: str | None = None
    progress: bool | str = "auto"
    output: str = "stream"
    log_dir: str | None = None
    cluster: str | None = None

    @property
    def width(self) -> int:
        """GPUs that one trial takes."""
        return max(1, self.ranks) * self.gpus_per_trial


def parse(caller: str, given: Mapping[str, Any], without: Collection[str] = ()) -> Options:
    """Check the options passed to `caller`, which has no use for those in `without`."""
    defaults, values = Options(), {}
    names = [f.name for f in fields(Options) if f.name not in without]
    for name, value in given.items():
        if name in without:
            raise TypeError(f"{caller}() has no option {name!r}: it does not apply here")
        if name not in names:
            hint = " Did you mean 'trial_timeout'?" if name == "timeout" else suggestion(name, names)
            raise TypeError(f"{caller}() has no option {name!r}.{hint}")
        if value is not None or getattr(defaults, name) not in (None, {}):
            values[name] = _CHECKS[name](name, value)
    options = Options(**values)
    _check_together(options)
    return options


def _check_together(o: Options) -> None:
    if o.memory is not None and o.backend is None:
        raise ValueError("memory= needs a backend to enforce the cap; leave out backend=None")
    if o.memory is not None and o.per_device == "auto":
        raise ValueError("per_device='auto' chooses the caps itself; memory= alone packs as many as fit")
    if o.ranks > 1 and o.gpus_per_trial > 1:
        raise ValueError("each rank has one GPU: give ranks= or gpus_per_trial=, not both")
    if o.ranks > 1 and o.reuse:
        raise ValueError("ranks= needs new processes for each trial's process group; leave out reuse=True")
    if o.initargs and o.initializer is None:
        raise ValueError("initargs= was given without initializer=")
    if o.cluster and isinstance(o.devices, tuple):
        raise ValueError("on a cluster Ray hands out the GPUs: devices must be 'auto', 'free' or 'cpu'")


def _is_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def whole(name: str, value: Any, least: int = 1, also: str = "") -> int:
    if _is_int(value) and value >= least:
        return int(value)
    kind = ValueError if _is_int(value) or (also and isinstance(value, str)) else TypeError
    raise kind(f"{name} must be a whole number, {least} or more{also}; got {value!r}")


def _seconds(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number of seconds; got {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be more than 0 seconds; got {value!r}")
    return float(value)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return value


def _one_of(*choices: Any) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
        return value

    return check


def _path(name: str, value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise TypeError(f"{name} must be a path; got {value!r}")
    return os.path.abspath(os.path.expanduser(os.fsdecode(value)))


def _bytes(name: str, value: Any) -> int:
    pattern = r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt])(?:i?b?)\s*"
    match = re.fullmatch(pattern, value, re.IGNORECASE) if isinstance(value, str) else None
    if not match:
        raise ValueError(f"{name} must be a size with a unit, such as '6GB' or '512 MiB'; got {value!r}")
    return int(float(match[1]) * 2 ** _UNITS[match[2].lower()])


def _memory(name: str, value: Any) -> int | float:
    if _is_int(value):
        fix = f"'{value}GB'" if value < 200 else f"'{value if value < MIB else value // MIB}MB'"
        raise TypeError(f"memory={value} has no unit: write {fix}, or a share of the card such as 0.5")
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if not 0 < float(value) <= 1:
            raise ValueError(f"a float memory is a share of the card, in (0, 1]; got {value}. Or write '6GB'")
        return float(value)
    limit = _bytes(name, value)
    if limit < MIB:
        raise ValueError(f"memory must be at least '1MB'; got {value!r}")
    return limit


def _devices(name: str, value: Any) -> str | tuple[int | str, ...]:
    usage = "use 'auto', 'free', 'cpu', or GPUs such as [0, 1], '0,1', 'cuda:1' or UUIDs"
    if _is_int(value) and value <= 0:
        fix = "devices=[0] for the first GPU" if value == 0 else "devices='auto' for every GPU"
        raise TypeError(f"devices={value} could mean two things: write {fix}, or devices='cpu' for none")
    if _is_int(value):
        raise TypeError(
            f"devices={value} could be a count or an index: write devices=[{value}] for that GPU, "
            f"or devices=range({value}) for that many"
        )
    if type(value).__name__ in ("device", "Device"):  # torch's or ours
        value = getattr(value, "uuid", None) or str(value)
    if isinstance(value, str):
        if value in ("auto", "free", "cpu"):
            return value
        value = value.split(",")
    if not isinstance(value, Iterable) or isinstance(value, (bytes, Mapping)):
        raise TypeError(f"devices={value!r} is not understood: {usage}")
    chosen: list[int | str] = []
    for entry in value:
        text = str(getattr(entry, "uuid", entry)).strip()
        if match := re.fullmatch(r"(?:cuda:)?(\d+)", text):
            chosen.append(int(match[1]))
        elif text.startswith(("GPU-", "MIG-")):
            chosen.append(text)
        else:
            raise ValueError(f"devices: {entry!r} does not name a GPU: {usage}")
    if not chosen:
        raise ValueError(f"devices is empty: {usage}")
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"devices={chosen} names a GPU twice; per_device= puts several trials on one")
    return tuple(chosen)


def _backend(name: str, value: Any) -> str | Backend | None:
    if isinstance(value, type) and issubclass(value, Backend):
        value = value()
    if value is None or isinstance(value, Backend):
        return value
    known = known_backends()
    if not isinstance(value, str) or value not in (*known, "auto"):
        choices = ", ".join(map(repr, ["auto", *known]))
        raise ValueError(f"backend must be {choices}, an isolate.Backend or None; got {value!r}")
    if value != "auto" and (package := known[value].module.partition(".")[0]) and not find_spec(package):
        raise missing(package, f"backend={value!r}")
    return value


def _keywords(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} must be a mapping with string keys; got {type(value).__name__}")
    return dict(value)


def _env(name: str, value: Any) -> dict[str, str | None]:
    variables: dict[str, str | None] = {}
    for key, setting in _keywords(name, value).items():
        if key in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
            raise ValueError(f"env cannot set {key}, which pins each trial: choose GPUs with devices=")
        if not (setting is None or isinstance(setting, (str, int, float, os.PathLike))):
            raise TypeError(f"env[{key!r}] must be a string, or None to unset it; got {setting!r}")
        if not key or "=" in key or "\0" in f"{key}{setting}":
            raise ValueError(f"env[{key!r}] = {setting!r} is not a legal environment variable")
        variables[key] = None if setting is None else str(setting)
    return variables


def _function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be callable; got {value!r}")
    return value


def _arguments(name: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name} must be a tuple, such as (value,); got {type(value).__name__}")
    return tuple(value)


def _optional_seconds(name: str, value: Any) -> float | None:
    seconds = _seconds(name, value)
    return None if math.isinf(seconds) else seconds


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "devices": _devices,
    "per_device": lambda name, value: value if value == "auto" else whole(name, value, also=", or 'auto'"),
    "memory": _memory,
    "context_overhead": _bytes,
    "n_jobs": lambda name, value: None if value == -1 else whole(name, value, also=", or -1 for all"),
    "gpus_per_trial": whole,
    "ranks": whole,
    "backend": _backend,
    "reuse": _flag,
    "preload": _flag,
    "fixed": _keywords,
    "initializer": _function,
    "initargs": _arguments,
    "env": _env,
    "threads": whole,
    "seed": lambda name, value: whole(name, value, least=0),
    "unpack": _flag,
    "trial_timeout": _optional_seconds,
    "stall_timeout": _optional_seconds,
    "exit_timeout": _seconds,
    "retries": lambda name, value: whole(name, value, least=0),
    "on_error": _one_of("raise", "stop", "keep"),
    "resume": _path,
    "progress": _one_of("auto", True, False),
    "output": _one_of("stream", "quiet"),
    "log_dir": _path,
    "cluster": _one_of("ray"),
}
