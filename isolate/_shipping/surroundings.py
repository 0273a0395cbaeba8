"""Interpreter settings that a script's first lines usually make, carried to its trials."""

from __future__ import annotations

import fcntl
import logging
import os
import pickle
import sys
import warnings
from collections.abc import Iterable
from typing import Any


def capture(loggers: Iterable[logging.Logger]) -> bytes:
    """Describe the recursion limit, the warning filters, the root logger and the given ones."""
    chain: dict[str, logging.Logger] = {logging.root.name: logging.root}
    for logger in loggers:
        link: logging.Logger | None = logger
        while link:
            chain[link.name], link = link, link.parent
    described = [
        (name, logger.level, logger.propagate, [found for h in logger.handlers if (found := _describe(h))])
        for name, logger in chain.items()
    ]
    # Other categories would have to be imported, and their libraries set their own filters again.
    filters = [
        (action, _pattern(message), category, _pattern(module), line)
        for action, message, category, module, line in warnings.filters
        if category.__module__ == "builtins" and action == "ignore"
    ]
    return pickle.dumps((sys.getrecursionlimit(), filters[:20], described))


def restore(state: bytes) -> None:
    limit, filters, loggers = pickle.loads(state)
    sys.setrecursionlimit(limit)
    for action, message, category, module, line in filters:
        if not message and not module:
            warnings.simplefilter(action, category, line, append=True)
        elif category is not DeprecationWarning:  # hidden by default anyway
            warnings.filterwarnings(action, message, category, module, line, append=True)
    for name, level, propagate, handlers in loggers:
        logger = logging.getLogger(name)
        if logger.level != level:  # setting it writes to every logger, and a framework has hundreds
            logger.setLevel(level)
        logger.propagate = propagate
        for target, handler_level, layout in [] if logger.handlers else handlers:
            stream = {"<stdout>": sys.stdout, "<stderr>": sys.stderr}.get(target)
            if not stream and not os.path.isdir(os.path.dirname(target)):  # on another machine
                stream = sys.stderr
            handler = logging.StreamHandler(stream) if stream else logging.FileHandler(target, delay=True)
            handler.setLevel(handler_level)
            handler.setFormatter(layout)
            logger.addHandler(handler)


def _pattern(pattern: Any) -> str:
    return str(getattr(pattern, "pattern", pattern or ""))


def _describe(handler: logging.Handler) -> tuple[str, int, logging.Formatter | None] | None:
    layout = handler.formatter if type(handler.formatter) is logging.Formatter else None
    if layout and "converter" in vars(layout):
        layout = None
    if type(handler) is logging.FileHandler:
        if handler.stream:  # opened with mode "w", its next line would overwrite those of the trials
            fcntl.fcntl(
                handler.stream, fcntl.F_SETFL, fcntl.fcntl(handler.stream, fcntl.F_GETFL) | os.O_APPEND
            )
        return handler.baseFilename, handler.level, layout
    if type(handler) is logging.StreamHandler:
        return "<stdout>" if handler.stream is sys.stdout else "<stderr>", handler.level, layout
    return None
