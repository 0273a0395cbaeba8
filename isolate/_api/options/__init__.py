"""The options that entry points share: their table, their checks, and the checked result."""

from .checked import Options, Request, as_typed, parse, spelt
from .checks import whole
from .signatures import takes
from .table import ONLY_FOR_GRIDS, OPTIONS, LaunchOptions, MapOptions, PoolOptions, SizeOptions, StudyOptions

__all__ = [
    "ONLY_FOR_GRIDS",
    "OPTIONS",
    "LaunchOptions",
    "MapOptions",
    "Options",
    "PoolOptions",
    "Request",
    "SizeOptions",
    "StudyOptions",
    "as_typed",
    "parse",
    "spelt",
    "takes",
    "whole",
]
