"""What an entry point wants of its sweep."""

from __future__ import annotations

from typing import NamedTuple


class Role(NamedTuple):
    on_demand: bool = False  # it makes a trial only when a `Vacancy` tells of a free slot
    every_rank: bool = False  # a trial's value is the list of its ranks'
    resumes: bool = False  # a recorded result spares a trial its run
    shows_failures: bool = False  # as they happen; otherwise the entry point raises or logs them
    lists_all: bool = False  # a point that was never started is a cancelled trial
    is_typed: bool = False  # its parameters come from a command line, as text
    is_live: bool = True  # progress="auto" shows progress


GRID = Role(resumes=True, shows_failures=True, lists_all=True)
HYDRA = GRID._replace(is_typed=True)
SEARCH = Role(resumes=True, shows_failures=True)
LAUNCH = Role(every_rank=True)
POOL = Role(on_demand=True, is_live=False)
STUDY = Role(on_demand=True)
