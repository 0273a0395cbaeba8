"""Waits that Ctrl-C can end. Here they all can."""

from concurrent.futures import Future
from threading import Event

__all__ = ["Event", "Future"]
