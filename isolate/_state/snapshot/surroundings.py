"""The interpreter's own settings, carried to trials: warning filters, logging and the recursion limit."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, cast

from isolate._system import files, ipython, origins

_Filter = tuple[str, Any, tuple[str, str], Any, int]


def capture(loggers: Iterable[logging.Logger], open_files: list[Any]) -> bytes:
    """`loggers` are those that the function holds. Of the others, handlers that a library adds are its own.

    `open_files` gains the logs to which trials will add lines.
    """
    held: set[logging.Logger] = {logging.root}
    for logger in loggers:
        link: logging.Logger | None = logger
        while link:
            held.add(link)
            link = link.parent
    named = [
        logger
        for logger in list(logging.root.manager.loggerDict.values())
        if isinstance(logger, logging.Logger)
    ]
    described = [
        (
            _package(logger),
            logger.name,
            logger.level,
            logger.propagate,
            logger.disabled,
            _handlers(logger, held, open_files),
        )
        for logger in (logging.root, *named)
        if logger is logging.root
        or logger.level
        or logger.handlers
        or logger.disabled
        or not logger.propagate
    ]
    filters = [_describe(entry) for entry in warnings.filters]
    shell = "notebook" if ipython.is_notebook() else "terminal" if ipython.shell() else None
    return pickle.dumps((sys.getrecursionlimit(), logging.root.manager.disable, filters, described, shell))


def front_end(state: bytes) -> Literal["notebook", "terminal"] | None:
    """Return the kind of IPython that the caller runs in."""
    return cast("Literal['notebook', 'terminal'] | None", pickle.loads(state)[4])


def restore_interpreter(state: bytes, loaded: bool) -> None:
    """Until the function is `loaded`, imports that the caller made long ago must not meet an "error" filter."""
    limit, disabled, filters, described, _ = pickle.loads(state)
    sys.setrecursionlimit(limit)
    if logging.root.manager.disable != disabled:
        logging.disable(disabled)
    filters = [entry for entry in filters if loaded or entry[0] == "ignore"]
    # The rest are from packages that the caller has not imported. In a loop they would come first too.
    own = [entry for entry in warnings.filters if _describe(entry) not in filters]
    carried = [(action, text, _category(*kind), module, line) for action, text, kind, module, line in filters]
    kept = [entry for entry in own if entry[2].__module__ != "builtins" or entry[1]] if loaded else []
    warnings.resetwarnings()
    warnings.filters.extend([*kept, *carried] if loaded else [*carried, *own])  # type: ignore[attr-defined]
    _restore_logger(*described[0][1:])


def loggers(state: bytes) -> list[tuple[str, Callable[[], None]]]:
    """Return how to restore each logger, after the package whose import would set it up in its own way."""
    return [
        (package, functools.partial(_restore_logger, *rest)) for package, *rest in pickle.loads(state)[3][1:]
    ]


class _SharedLog(logging.FileHandler):
    """Other trials write to the file too."""

    def _open(self) -> Any:
        files.append_only((file := super()._open()).fileno())
        return file


def _restore_logger(name: str, level: int, propagate: bool, disabled: bool, handlers: list[Any]) -> None:
    logger = logging.getLogger(name)
    logger.propagate, logger.disabled = propagate, disabled
    if logger.level != level:  # setting it writes to every logger, and a framework has hundreds
        logger.setLevel(level)
    for target, handler_level, layout in [] if logger.handlers else handlers:
        stream = {"<stdout>": sys.stdout, "<stderr>": sys.stderr}.get(target)
        if not stream and not os.path.isdir(os.path.dirname(target)):  # on another machine
            stream = sys.stderr
        handler = logging.StreamHandler(stream) if stream else _SharedLog(target, delay=True)
        handler.setLevel(handler_level)
        handler.setFormatter(layout)
        logger.addHandler(handler)


def _describe(entry: Any) -> _Filter:
    action, text, category, module, line = entry
    return action, text, (category.__module__, category.__qualname__), module, line


class _ByName(type):
    """Matches a category of warning without importing it."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any(
            (c.__module__, c.__qualname__) == (cls.__module__, cls.__qualname__) for c in other.__mro__
        )


def _category(module: str, name: str) -> Any:
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return found or _ByName(name, (Warning,), {"__module__": module, "__qualname__": name})


def _package(logger: logging.Logger) -> str:
    name = origins.top(logger.name)
    return name if origins.is_installed(name) else ""


def _handlers(logger: logging.Logger, held: set[logging.Logger], open_files: list[Any]) -> list[Any]:
    handlers = logger.handlers if logger in held or not _package(logger) else []
    open_files += [each.stream for each in handlers if isinstance(each, logging.FileHandler) and each.stream]
    return [found for handler in handlers if (found := _describe_handler(handler))]


@contextlib.contextmanager
def written_at_the_end(file: Any) -> Iterator[None]:
    """While trials add lines to a file that the caller opened with mode "w", its own would overwrite them."""
    file.flush()
    undo = files.append_only(file.fileno())
    try:
        yield
    finally:
        with contextlib.suppress(OSError, ValueError):  # it has been closed
            file.flush()
            undo()
            file.seek(0, os.SEEK_END)


def _describe_handler(handler: logging.Handler) -> tuple[str, int, logging.Formatter | None] | None:
    layout = handler.formatter if type(handler.formatter) is logging.Formatter else None
    if layout and "converter" in vars(layout):
        layout = None
    if isinstance(handler, logging.FileHandler):  # only the caller may rotate it
        return handler.baseFilename, handler.level, layout
    if type(handler) is logging.StreamHandler:
        return "<stdout>" if handler.stream is sys.stdout else "<stderr>", handler.level, layout
    return None
