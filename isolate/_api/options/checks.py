"""Checking one option's value. Each check takes its name and the value, and returns the value to use."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from typing import Any

from isolate._backend import Backend, installed_plugins, known_backends
from isolate._errors import missing
from isolate._gpu.variables import PINNING
from isolate._text import MIB, brief

_UNITS = {"k": 10, "m": 20, "g": 30, "t": 40}


def _is_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def whole(name: str, value: Any, least: int = 1, also: str = "") -> int:
    if _is_int(value) and value >= least:
        return int(value)
    kind = ValueError if _is_int(value) or (also and isinstance(value, str)) else TypeError
    raise kind(f"{name} must be a whole number, {least} or more{also}; got {value!r}")


def seconds(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number of seconds; got {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be more than 0 seconds; got {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return value


def one_of(*choices: Any) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
        return value

    return check


def path(name: str, value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise TypeError(f"{name} must be a path; got {value!r}")
    return os.path.abspath(os.path.expanduser(os.fsdecode(value)))


def size(name: str, value: Any) -> int:
    pattern = r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt])(?:i?b?)\s*"
    match = re.fullmatch(pattern, value, re.IGNORECASE) if isinstance(value, str) else None
    if not match:
        raise ValueError(f"{name} must be a size with a unit, such as '6GB' or '512 MiB'; got {value!r}")
    return int(float(match[1]) * 2 ** _UNITS[match[2].lower()])


def memory(name: str, value: Any) -> int | float:
    if _is_int(value):
        fix = f"'{value}GB'" if value < 200 else f"'{value if value < MIB else value // MIB}MB'"
        raise TypeError(f"memory={value} has no unit: write {fix}, or a share of the card such as 0.5")
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if not 0 < float(value) <= 1:
            raise ValueError(f"a float memory is a share of the card, in (0, 1]; got {value}. Or write '6GB'")
        return float(value)
    limit = size(name, value)
    if limit < MIB:
        raise ValueError(f"memory must be at least '1MB'; got {value!r}")
    return limit


def cluster(name: str, value: Any) -> Any:
    return one_of(*(engine.name for engine in installed_plugins("isolate.clusters")))(name, value)


def devices(name: str, value: Any) -> str | tuple[int | str, ...]:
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


def backend(name: str, value: Any) -> str | Backend | None:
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


def keywords(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} must be a mapping with string keys; got {type(value).__name__}")
    return dict(value)


def env(name: str, value: Any) -> dict[str, str | None]:
    variables: dict[str, str | None] = {}
    for key, setting in keywords(name, value).items():
        if key in PINNING:
            raise ValueError(f"env cannot set {key}, which pins each trial: choose GPUs with devices=")
        if not (setting is None or isinstance(setting, (str, int, float, os.PathLike))):
            raise TypeError(f"env[{key!r}] must be a string, or None to unset it; got {setting!r}")
        if not key or "=" in key or "\0" in f"{key}{setting}":
            raise ValueError(f"env[{key!r}] = {setting!r} is not a legal environment variable")
        variables[key] = None if setting is None else str(setting)
    return variables


def names(name: str, value: Any) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value
    items = list(items) if isinstance(items, Iterable) and not isinstance(items, (bytes, Mapping)) else [None]
    if not all(isinstance(item, (str, os.PathLike)) for item in items):
        raise TypeError(f'{name} takes names, in quotes, such as ["scores", "last.png"]; got {brief(value)}')
    return tuple(os.fspath(item).strip() for item in items)


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be callable; got {value!r}")
    return value


def metric(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise TypeError(
            f'{name} takes one name, such as "val_loss", or "value" for a number; got {brief(value)}'
        )
    return value


def pruner(name: str, value: Any) -> Any:
    if value is False:
        return None
    if value is not True and (isinstance(value, type) or not callable(getattr(value, "prune", None))):
        example = "optuna.pruners.MedianPruner()"
        raise TypeError(f"{name} must be True, or an Optuna pruner such as {example}; got {brief(value)}")
    if not find_spec("optuna"):
        raise missing("optuna", "pruning")
    return value


def arguments(name: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name} must be a tuple, such as (value,); got {type(value).__name__}")
    return tuple(value)


def optional_seconds(name: str, value: Any) -> float | None:
    limit = seconds(name, value)
    return None if math.isinf(limit) else limit


def count(name: str, value: Any) -> int:
    return whole(name, value, least=0)


def per_device(name: str, value: Any) -> int | str:
    return "auto" if value == "auto" else whole(name, value, also=", or 'auto'")


def n_jobs(name: str, value: Any) -> int | None:
    return None if value == -1 else whole(name, value, also=", or -1 for all")
