import os
import signal
import sys
import textwrap

import pytest

pytest.register_assert_rewrite("loops")

from gpusim import Machine  # noqa: E402
from loops import Program  # noqa: E402
from support import PRELUDE, Script  # noqa: E402

collect_ignore = ["windows"]  # .ci/wine runs them


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--only-slow", action="store_true", help="run only those")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        marks, parameters = item.iter_markers("slow"), item.name.partition("[")[2]
        is_slow = any(all(word in parameters for word in mark.args) for mark in marks)
        return config.getoption("--slow") or is_slow == config.getoption("--only-slow")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True, scope="session")
def _private_bookings(tmp_path_factory):
    """Keep the tests' GPU bookings apart from those of real sweeps."""
    os.environ["ISOLATE_STATE_DIR"] = str(tmp_path_factory.mktemp("bookings"))


@pytest.fixture(autouse=True, scope="session")
def _interruptible():
    """A background job starts with SIGINT ignored, and every script that a test starts would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["forked", "portable"])
def both_ways(request, monkeypatch):
    """Run a test with forked workers, and again with workers that start as on Windows and macOS."""
    if request.param == "portable":
        if mark := request.node.get_closest_marker("forked_only"):
            pytest.skip(mark.args[0])
        monkeypatch.setenv("ISOLATE_PORTABLE", "1")
    return request.param


@pytest.fixture
def machine(tmp_path):
    """Make a simulated machine: `machine([16384, 8192])`. Pass it to `script` as `on=`."""
    return lambda cards, **settings: Machine(tmp_path / "gpusim", cards, **settings)


@pytest.fixture
def script(tmp_path):
    """Start a user's script, with no main guard, in `tmp_path`. See `support.Script`."""
    started = []

    def start(code, *, on=None, env=None, name=None):
        path = tmp_path / (name or f"script_{len(started)}.py")
        path.write_text(PRELUDE + textwrap.dedent(code))
        base = {k: v for k, v in os.environ.items() if not (on and k.startswith("CUDA_"))}
        base["ISOLATE_STATE_DIR"] = str(tmp_path / "bookings")
        variables = (on.env(base) if on else base) | (env or {})
        started.append(Script([sys.executable, str(path)], tmp_path, variables, path.stem))
        return started[-1]

    yield start
    for running in started:
        running.kill()


@pytest.fixture
def program(tmp_path):
    """Copy a user's program to `tmp_path`: `program("own_state/closures")`. See `loops.Program`."""
    copied = []

    def copy(name):
        copied.append(Program(name, tmp_path))
        return copied[-1]

    yield copy
    for each in copied:
        each.kill()
