"""What a trial does with calls that expect someone at a keyboard: `breakpoint`, `display` and widgets' bars."""

from __future__ import annotations

import binascii
import functools
import json
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from isolate._state.snapshot import surroundings
from isolate._system import pipes
from isolate._workers.wire import messages

from . import patches

_WIDGET = "application/vnd.jupyter.widget-view+json"  # it would name an object that the kernel does not have
_WIDGET_METHODS = ("status_printer", "display", "colour", "__iter__", "update", "close", "clear", "reset")


class BreakpointInTrial(BaseException):
    """Not an Exception, which the function might catch and turn into a score."""


def install(
    when_imported: Callable[[str, Callable[[], None]], None],
    settings: bytes,
    send: Callable[[object], None],
    wait_until_read: Callable[[], None],
) -> None:
    """`settings` are the caller's surroundings."""
    when_imported("pdb", lambda: patches.refuse_debugger(_no_debugger))
    when_imported("tqdm.notebook", _draw_bars_as_text)
    if front_end := surroundings.front_end(settings):
        patches.add_display(display)
        if front_end == "notebook":
            when_imported("IPython.core.display_functions", _Cell(send, wait_until_read).take_over)


def _no_debugger(*args: Any, **kwargs: Any) -> NoReturn:
    raise BreakpointInTrial(
        "a trial has no keyboard, so it cannot stop at a breakpoint. isolate.debug(fn, trial) runs it "
        "again in your own process, where it can."
    )


def _draw_bars_as_text() -> None:
    """Change the class itself, since other modules may hold it already."""
    bar = sys.modules["tqdm.notebook"].tqdm_notebook

    def initialize(self: Any, *args: Any, display: bool = True, **kwargs: Any) -> None:
        if isinstance(kwargs.get("ncols"), str) or (kwargs.get("ncols") or 0) > 200:  # in pixels
            del kwargs["ncols"]
        kwargs["disable"] = bool(kwargs.get("disable"))  # None would mean "unless on a terminal"
        super(bar, self).__init__(*args, **{"file": sys.stdout, **kwargs})

    for name in vars(bar).keys() & _WIDGET_METHODS:
        delattr(bar, name)
    bar.__init__ = initialize


def display(*objects: Any, **options: Any) -> Any:
    from IPython import display  # only now, since it takes half a second

    return display.display(*objects, **options)


class _Cell:
    """The way to the notebook's cell. A real shell would take over `__main__`, and mislead libraries."""

    def __init__(self, send: Callable[[object], None], wait_until_read: Callable[[], None]) -> None:
        self._send, self._wait_until_read, self._pid = send, wait_until_read, os.getpid()

    def take_over(self) -> None:
        home = sys.modules["IPython.core.display_functions"]
        for name, ours in (("display", self._display), ("publish_display_data", self._publish)):
            original = vars(home)[name]
            replacement = functools.wraps(original)(functools.partial(ours))
            for module in list(sys.modules.values()):  # those that were preloaded hold the original
                if type(module) is type(home) and vars(module).get(name) is original:
                    vars(module)[name] = replacement

    @functools.cached_property
    def _formatter(self) -> Any:
        from IPython.core.formatters import DisplayFormatter
        from IPython.core.pylabtools import print_figure

        formatter = DisplayFormatter()
        formatter.formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", print_figure)
        return formatter

    def _display(
        self,
        *objects: Any,
        include: Any = None,
        exclude: Any = None,
        metadata: dict[str, Any] | None = None,
        transient: dict[str, Any] | None = None,
        display_id: Any = None,
        raw: bool = False,
        update: bool = False,
        **ignored: Any,
    ) -> Any:
        from IPython.display import DisplayHandle

        handle = DisplayHandle(None if display_id is True else display_id) if display_id else None
        if handle:
            transient = {"display_id": handle.display_id}
            objects, raw = (objects, raw) if objects else (({},), True)  # a place for later updates
        for each in objects:
            data, own = (each, {}) if raw else self._formatter.format(each, include, exclude)
            if data or raw:  # or else it has displayed itself
                self._publish(data, own | (metadata or {}), transient=transient, update=update)
        return handle

    def _publish(
        self,
        data: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        *,
        transient: dict[str, Any] | None = None,
        update: bool = False,
    ) -> None:
        data = {kind: value for kind, value in data.items() if kind != _WIDGET}
        name = (transient or {}).get("display_id")
        if (data.keys() <= {"text/plain"} and not name) or os.getpid() != self._pid:
            print(data.get("text/plain", ""))
            return
        text = json.dumps({"data": data, "metadata": metadata or {}, "id": name}, default=_as_json)
        # It does not travel with the output, and must keep its place among the lines.
        for stream, fd in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            pipes.wait_until_read(fd)
        self._send(messages.Shown({**json.loads(text), "update": update, "size": len(text)}))
        self._wait_until_read()


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return binascii.b2a_base64(value, newline=False).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)
