"""Showing a sweep while it runs."""

from .display import Display

__all__ = ["Display"]
