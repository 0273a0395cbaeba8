"""The options that entry points share: their table, their checks, and the checked result."""

from .checked import Options, Request, as_typed, parse, spelt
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
    "as_typed",
    "parse",
    "spelt",
    "takes",
    "whole",
]
