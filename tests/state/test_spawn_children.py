"""Processes that a trial starts with spawn have what they would have in a loop."""

import pytest


@pytest.mark.usefixtures("both_ways")
def test_they_have_what_the_scripts_top_level_set_up(program):
    run = program("spawn_children/top_level").start()
    assert run.finish() == [[[1 << 21, "raise", 5, 10**7, 20, 224]] * 3] and not run.stderr


def test_they_follow_a_pools_calls_need_no_files_and_are_not_lokys(program):
    assert program("spawn_children/pool_and_loky").start().finish() == [[32, 32], 1, 2]


@pytest.mark.parametrize(
    ("in_main", "in_guard", "named"),
    [
        ("config.SIZE = 1", "pass", "config.SIZE"),
        ("pass", "TABLE['a'] = 1", "TABLE['a']"),
        ("global TABLE; TABLE = 1", "pass", "TABLE"),
        ("numpy.seterr(all='raise')", "pass", "a setting with numpy.seterr()"),
        ("TABLE = {}; TABLE['a'] = 1", "results = 1", None),
    ],
)
def test_a_change_under_the_main_guard_is_named(program, in_main, in_guard, named):
    train = program("spawn_children/main_guard")
    run = train.edit("pass  # in main", in_main).edit("pass  # in the guard", in_guard).start()
    run.finish()
    assert run.stderr.count(f"changes {named} under the main guard" if named else "main guard") == bool(named)


@pytest.mark.frameworks
def test_a_data_loaders_workers_in_a_script_without_a_guard(program):
    assert program("spawn_children/data_loader").start().finish() == [[[[1, 224], "torch.float64"]]]
