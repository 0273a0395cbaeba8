"""Showing an entry point's options to `help` and to Tab, which do not read types."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

from .table import OPTIONS, SizeOptions

_Function = TypeVar("_Function", bound=Callable[..., Any])


def takes(options: type, by_point: bool = True) -> Callable[[_Function], _Function]:
    """Spell out the function's `**options` in its signature, and explain each in its docstring."""

    def spell_out(function: _Function) -> _Function:
        own = list(inspect.signature(function).parameters.values())[:-1]
        parameters = [parameter.replace(annotation=parameter.empty) for parameter in own]
        lines = [inspect.getdoc(function) or "", "", "Options:"]
        for name in options.__annotations__:
            default, _, text = OPTIONS[name]
            # Where 0 stands for "not given", it is no value that a user may pass.
            shown = None if name == "ranks" or options is SizeOptions else default
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=shown))
            text += (
                " It may be a function of the point."
                if by_point and name in SizeOptions.__annotations__
                else ""
            )
            lines.append(
                textwrap.fill(f"{name}: {text}", 76, initial_indent="  ", subsequent_indent="      ")
            )
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        function.__doc__ = "\n".join(lines)
        return function

    return spell_out
