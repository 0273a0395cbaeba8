"""The start of each program that test_library_table.py writes from its table."""

import sys  # noqa: F401

from runner import run, tell  # noqa: F401
