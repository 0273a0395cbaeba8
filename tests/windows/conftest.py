"""Tests for real Windows Python. `.ci/wine` runs them; they need no framework."""

import os
import sys
import textwrap

import pytest

from support import PRELUDE, Script


@pytest.fixture
def script(tmp_path):
    """Start a user's script, with no main guard, in `tmp_path`."""
    started = []

    def start(code):
        path = tmp_path / f"script_{len(started)}.py"
        path.write_text(PRELUDE + textwrap.dedent(code), encoding="utf-8")
        env = os.environ | {"ISOLATE_STATE_DIR": str(tmp_path / "bookings")}
        started.append(Script([sys.executable, str(path)], tmp_path, env, path.stem))
        return started[-1]

    yield start
    for running in started:
        running.kill()
