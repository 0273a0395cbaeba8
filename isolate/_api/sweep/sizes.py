"""What each point asks for, found out in the caller and checked against the machine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from isolate._api.options import Options, Request
from isolate._errors import DeviceError
from isolate._text import keywords

Sizes = tuple[Request, float | None]  # with its `trial_timeout`


class NoSizes(ValueError):
    """A function of the point raised, or returned what its option does not take."""


class Sizer:
    def __init__(self, options: Options, expect: Callable[[Request], None]) -> None:
        """`expect` hears each new request, and raises DeviceError if it can never fit."""
        self._expect = expect
        self._fitting = {options.request}

    def sizes_of(self, name: str, point: Any, options: Options) -> Sizes:
        try:
            request, timeout = options.sizes_of(point)
        except Exception as error:
            given = " or ".join(f"{option}=" for option in options.by_point)
            text = f"has no size. The function in {given}, which gets the whole point, led to"
            raise NoSizes(f"{name} ({keywords(point, 200)}) {text} {error!r}") from error
        if request not in self._fitting:
            try:
                self._expect(request)
            except DeviceError as error:
                raise DeviceError(f"{name} ({keywords(point, 200)}): {error}") from None
            self._fitting.add(request)
        return request, timeout
