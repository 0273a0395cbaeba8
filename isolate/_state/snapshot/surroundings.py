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
from typing import Any, Literal, NamedTuple, TypeGuard

from isolate._system import files, ipython, origins

_FrontEnd = Literal["notebook", "terminal"]


class _Filter(NamedTuple):
    """One of `warnings.filters`, with its category by name, so that a worker need not import that."""

    action: str
    message: Any
    category_module: str
    category_name: str
    module: Any
    line: int


class _Handler(NamedTuple):
    target: str  # a file's path, "<stdout>" or "<stderr>"
    level: int
    formatter: logging.Formatter | None


class _Logger(NamedTuple):
    name: str
    package: str  # the installed one whose logger it is, if any
    level: int
    propagate: bool
    disabled: bool
    handlers: list[_Handler]


class _Settings(NamedTuple):
    recursion_limit: int
    disabled_level: int  # as given to `logging.disable`
    filters: list[_Filter]
    root: _Logger
    loggers: list[_Logger]  # the others, if they are not as new
    front_end: _FrontEnd | None


def capture(loggers: Iterable[logging.Logger], open_files: list[Any]) -> bytes:
    """`loggers` are those that the function holds. Of the others, handlers that a library adds are its own.

    `open_files` gains the logs to which trials will add lines.
    """
    held = _with_ancestors(loggers)
    changed = filter(_is_changed, list(logging.root.manager.loggerDict.values()))
    settings = _Settings(
        recursion_limit=sys.getrecursionlimit(),
        disabled_level=logging.root.manager.disable,
        filters=[_describe_filter(entry) for entry in warnings.filters],
        root=_describe_logger(logging.root, held, open_files),
        loggers=[_describe_logger(logger, held, open_files) for logger in changed],
        front_end=_front_end_here(),
    )
    return pickle.dumps(settings)


def front_end(state: bytes) -> _FrontEnd | None:
    """Return the kind of IPython that the caller runs in."""
    settings: _Settings = pickle.loads(state)
    return settings.front_end


def restore_interpreter(state: bytes, loaded: bool) -> None:
    """Until the function is `loaded`, imports that the caller made long ago must not meet an "error" filter."""
    settings: _Settings = pickle.loads(state)
    sys.setrecursionlimit(settings.recursion_limit)
    if logging.root.manager.disable != settings.disabled_level:
        logging.disable(settings.disabled_level)
    _restore_filters(settings.filters, loaded)
    _restore_logger(settings.root)


def loggers(state: bytes) -> list[tuple[str, Callable[[], None]]]:
    """Return how to restore each logger, after the package whose import would set it up in its own way."""
    settings: _Settings = pickle.loads(state)
    return [(logger.package, functools.partial(_restore_logger, logger)) for logger in settings.loggers]


def _front_end_here() -> _FrontEnd | None:
    if ipython.is_notebook():
        return "notebook"
    return "terminal" if ipython.shell() else None


def _with_ancestors(loggers: Iterable[logging.Logger]) -> set[logging.Logger]:
    found: set[logging.Logger] = {logging.root}
    for logger in loggers:
        link: logging.Logger | None = logger
        while link:
            found.add(link)
            link = link.parent
    return found


def _is_changed(logger: object) -> TypeGuard[logging.Logger]:
    if not isinstance(logger, logging.Logger):  # a placeholder
        return False
    return bool(logger.level or logger.handlers or logger.disabled or not logger.propagate)


class _SharedLog(logging.FileHandler):
    """Other trials write to the file too."""

    def _open(self) -> Any:
        files.append_only((file := super()._open()).fileno())
        return file


def _restore_logger(theirs: _Logger) -> None:
    logger = logging.getLogger(theirs.name)
    logger.propagate, logger.disabled = theirs.propagate, theirs.disabled
    if logger.level != theirs.level:  # setting it writes to every logger, and a framework has hundreds
        logger.setLevel(theirs.level)
    if not logger.handlers:
        for handler in theirs.handlers:
            logger.addHandler(_make_handler(handler))


def _make_handler(theirs: _Handler) -> logging.Handler:
    stream = {"<stdout>": sys.stdout, "<stderr>": sys.stderr}.get(theirs.target)
    if not stream and not os.path.isdir(os.path.dirname(theirs.target)):  # on another machine
        stream = sys.stderr
    handler = logging.StreamHandler(stream) if stream else _SharedLog(theirs.target, delay=True)
    handler.setLevel(theirs.level)
    handler.setFormatter(theirs.formatter)
    return handler


def _restore_filters(theirs: list[_Filter], loaded: bool) -> None:
    if not loaded:
        theirs = [each for each in theirs if each.action == "ignore"]
    own = [entry for entry in warnings.filters if _describe_filter(entry) not in theirs]
    carried = [
        (
            each.action,
            each.message,
            _category(each.category_module, each.category_name),
            each.module,
            each.line,
        )
        for each in theirs
    ]
    # The filters of packages that the caller has not imported would come first in a loop too.
    filters = [*filter(_is_a_packages, own), *carried] if loaded else [*carried, *own]
    warnings.resetwarnings()
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


def _is_a_packages(entry: Any) -> bool:
    """Python's own filters name only a built-in category."""
    described = _describe_filter(entry)
    return described.category_module != "builtins" or bool(described.message)


def _describe_filter(entry: Any) -> _Filter:
    action, message, category, module, line = entry
    return _Filter(action, message, category.__module__, category.__qualname__, module, line)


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


def _describe_logger(logger: logging.Logger, held: set[logging.Logger], open_files: list[Any]) -> _Logger:
    package = _package(logger)
    handlers = logger.handlers if logger in held or not package else []
    open_files += [each.stream for each in handlers if isinstance(each, logging.FileHandler) and each.stream]
    described = [found for handler in handlers if (found := _describe_handler(handler))]
    return _Logger(logger.name, package, logger.level, logger.propagate, logger.disabled, described)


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


def _describe_handler(handler: logging.Handler) -> _Handler | None:
    layout = handler.formatter if type(handler.formatter) is logging.Formatter else None
    if layout and "converter" in vars(layout):
        layout = None
    if isinstance(handler, logging.FileHandler):  # only the caller may rotate it
        return _Handler(handler.baseFilename, handler.level, layout)
    if type(handler) is logging.StreamHandler:
        return _Handler("<stdout>" if handler.stream is sys.stdout else "<stderr>", handler.level, layout)
    return None
