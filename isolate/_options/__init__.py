"""The options that entry points share: their table, their checks, and the checked result."""

from .checked import Options, Request, parse
from .checks import whole
from .signatures import takes
from .table import OPTIONS, LaunchOptions, MapOptions, PoolOptions, SizeOptions

__all__ = [
    "OPTIONS",
    "LaunchOptions",
    "MapOptions",
    "Options",
    "PoolOptions",
    "Request",
    "SizeOptions",
    "parse",
    "takes",
    "whole",
]
