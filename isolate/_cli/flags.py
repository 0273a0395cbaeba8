"""The options as flags of the command line."""

from __future__ import annotations

import argparse
import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from isolate._api.options import OPTIONS, checks

_T = TypeVar("_T")
# These hold Python objects, or say how a function is called.
AS_TEXT = [name for name in OPTIONS if name not in ("initializer", "initargs", "unpack")]
_SWITCHES = ("mps", "reuse", "preload", "progress", "prune")
_MAPPINGS = ("env", "fixed")
_HELP = {name: option.help for name, option in OPTIONS.items()} | {  # where that speaks of Python's values
    "devices": 'Where trials run: "auto", "free" (GPUs that nobody else uses), "cpu", or GPUs such as 0,1.',
    "backend": 'What caps: "auto", the name of a framework, or "none" to pin only.',
    "preload": "Whether a script's packages are imported once for all trials.",
    "reuse": "Keep a slot's process for the next trial. Each run of the command is a new process all the same.",
    "env": "A variable for every trial; may be repeated.",
    "fixed": "A placeholder's value for every trial; may be repeated.",
    "may_differ": "Files that trials may overwrite at the same time, separated by commas. * stands for any text.",
    "minimize": "The goal of the sweep: a --metric, or one that the script reports. Lower is better.",
    "maximize": "As --minimize, where higher is better.",
    "prune": "Stop trials that are behind, by the goal's value in each epoch. Needs Optuna.",
    "on_error": '"stop" ends the sweep at the first failure.',
}


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("options of the sweep", argument_default=argparse.SUPPRESS)
    for name in AS_TEXT:
        how: dict[str, Any] = {"type": explained(functools.partial(_value, name)), "metavar": "VALUE"}
        if name in _SWITCHES:
            how = {"action": argparse.BooleanOptionalAction}
        elif name in _MAPPINGS:
            how = {"type": explained(pair), "action": "append", "metavar": "NAME=VALUE"}
        elif OPTIONS[name].check is checks.path:
            how = {"metavar": "PATH"}
        elif OPTIONS[name].check is checks.metric:
            how = {"metavar": "NAME"}
        group.add_argument(f"--{name.replace('_', '-')}", help=_HELP[name].replace("%", "%%"), **how)


def options_of(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(args).items() if name in AS_TEXT}
    return {name: dict(value) if name in _MAPPINGS else value for name, value in given.items()}


def explained(read: Callable[[str], _T]) -> Callable[[str], _T]:
    """Have argparse show our own message, in place of "invalid value"."""

    def call(text: str) -> _T:
        try:
            return read(text)
        except (TypeError, ValueError, ImportError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return call


def whole_number(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"it must be a whole number, 1 or more; got {text!r}")
    return int(text)


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise ValueError(f"write it as name=value; got {text!r}")
    return name, value


def _value(name: str, text: str) -> Any:
    value: Any = None if name == "backend" and text.lower() == "none" else text
    if name not in ("devices", "may_differ"):  # `--devices 1` is that GPU
        for number in (float, int):
            with contextlib.suppress(ValueError):
                value = number(text)
    OPTIONS[name].check(name, value)
    return value
