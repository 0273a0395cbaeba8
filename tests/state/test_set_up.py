"""What the caller has set up reaches its trials, or is named with its file, line and fix."""

import pytest

from loops import EVERY_WAY, PROGRAMS

NO_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "1"}
BLANKET_FILTER = 'warnings.simplefilter("ignore")'  # a line of no_trace.py

# program: what it tells, both as a loop and as a sweep
AS_IN_A_LOOP = {
    "spellings/alias": ["fast"] * 2,
    "spellings/other_verb": ["left"] * 2,
    "spellings/decorator": ["Net"] * 2,
    "spellings/kept_result": ["open"] * 2,
    "spellings/in_a_function": [1] * 2,
    "spellings/in_a_module": [2] * 2,
    "filled_registry": [7],
    "block": [None, 2],
    "unsendable_value/not_missed": [1],
    "environment_put_back": [True],
}


def test_a_packages_set_up_is_carried_by_every_entry_point(program):
    program("set_up/plain_call").same(["fast"] * 2, EVERY_WAY)


@pytest.mark.parametrize("name", AS_IN_A_LOOP)
def test_a_sweep_gives_the_loops_answer(program, name):
    program(f"set_up/{name}").same(AS_IN_A_LOOP[name])


@pytest.mark.parametrize("line", ["lib.LOCK = threading.Lock()", "lib.set_mode(threading.Lock())"])
def test_set_up_that_cannot_be_sent_is_refused_unless_it_may_differ(program, line):
    train = program("set_up/unsendable_set_up").edit("lib.LOCK = threading.Lock()", line)
    train.refused(line, "initializer=", "may_differ=['lib']")
    assert train.edit("[0])", "[0], may_differ=['lib'])").run() == ([], [])


@pytest.mark.parametrize("quiet", ["", "warnings.filterwarnings('ignore')", BLANKET_FILTER])
def test_set_up_that_leaves_no_trace_gets_a_warning_that_survives_a_blanket_filter(program, quiet):
    program("set_up/no_trace").edit(BLANKET_FILTER, quiet).said("lib.set_mask", "lib.set_mask()")


def test_a_filter_that_names_isolates_warnings_hides_them(program):
    quiet = "import isolate\nwarnings.filterwarnings('ignore', category=isolate.IsolateWarning)"
    _, said = program("set_up/no_trace").edit(BLANKET_FILTER, quiet).run()
    assert said == []


@pytest.mark.parametrize("name", sorted(path.stem for path in PROGRAMS.glob("set_up/harmless/*.py")))
def test_set_up_that_cannot_matter_is_not_mentioned(program, name):
    _, said = program(f"set_up/harmless/{name}").run()
    assert said == []


def test_a_callbacks_change_to_what_the_objective_reads_is_refused(program):
    program("set_up/callback").refused("def objective", "reads `limit`")


def test_a_modules_value_that_cannot_be_sent_is_refused_if_trials_miss_it(program):
    program("set_up/unsendable_value/missed").refused(None, "store.db cannot be sent")


def test_a_modules_list_never_arrives_empty(program):
    train = program("set_up/unsendable_item")
    train.refused(None, "store.ITEMS cannot be sent", ways=["map", "pool", "optimize"])


def test_an_import_that_works_only_once_is_explained(program):
    (error,), _ = program("set_up/import_works_once").run()
    assert "Each trial imports once again. Fix:" in error


def test_an_edit_without_a_reload_changes_nothing_as_in_a_loop(program):
    program("set_up/edit_without_reload").same([1, 1], env=NO_BYTECODE)


def test_an_edit_whose_old_text_is_gone_is_refused(program):
    program("set_up/edit_loses_old_text").refused(None, "model.py was edited", "reload", env=NO_BYTECODE)


@pytest.mark.frameworks
def test_a_notebooks_cells_are_read_like_a_script_and_any_global_may_be_read_later(program):
    [[[first], [second], error]], said = program("set_up/notebook_cells").run()
    assert first == second and first[:3] == [5, 5, 1] and not said
    assert error.startswith("Cell In[4], line 3: g() changes `table`")


@pytest.mark.frameworks
@pytest.mark.parametrize(("mode", "expected"), [(2, "[22]"), (0, "config.py was edited")])
def test_an_edit_counts_under_autoreload_and_is_refused_without(program, mode, expected):
    [value], said = program("set_up/notebook_autoreload").edit("%autoreload 2", f"%autoreload {mode}").run()
    assert expected in value and not said
