"""A change that a trial makes to its own copy is an error if someone would have read it, and otherwise nothing."""

import pytest

from loops import EVERY_WAY, PROGRAMS

# program: a part of the line that the error names
NEEDED_BY_LATER_TRIALS = {
    "best_so_far": "best = n",
    "best_updated": "best.update",
    "best_through_get": 'best["n"] = n',
    "best_after_return": "best.clear",
    "counted_by_update": "seen.update",
    "counter": "count += 1",
    "counted_by_a_class": "Experiment.count += 1",
    "iterator": "next(ids)",
}
READ_BY_THE_CALLER = {
    "objectives_model": "self.net = [n]",
    "objectives_attribute": "self.last = n",
    "only_its_length": "table[n]",
    "despite_a_rerun": "oof[n]",
    "appended": "scores.append",
    "through_a_helper": 'log["a"].append',
    "shown_by_a_function": "table[n]",
    "filled_array": "oof[n]",
    "under_another_name": "part = oof",
    "by_a_library": "heappush",
    "handed_to_a_helper": "note(log, n)",
    "by_a_method": "self.rows.append",
    "closure": "seen.add",
}
LOST = NEEDED_BY_LATER_TRIALS | READ_BY_THE_CALLER


@pytest.mark.parametrize("name", LOST)
def test_a_write_that_others_would_read_is_refused(program, name):
    program(f"lost_writes/lost/{name}").refused(LOST[name], "own copy")


@pytest.mark.parametrize("name", READ_BY_THE_CALLER)
def test_a_write_that_nobody_reads_is_no_error(program, name):
    assert program(f"lost_writes/lost/{name}").drop_last_print().run() == ([], [])


@pytest.mark.parametrize("name", sorted(path.stem for path in PROGRAMS.glob("lost_writes/renewed/*.py")))
def test_what_the_caller_makes_anew_before_it_reads_is_no_error(program, name):
    program(f"lost_writes/renewed/{name}").same([1])


@pytest.mark.parametrize("write", ["rows.append(n)", "n and rows.append(n)"])
def test_a_pool_whose_futures_nobody_asks_raises_at_its_end(script, write):
    run = script(f"""
        rows = []
        def f(n):
            {write}
        with isolate.Pool() as pool:
            pool.submit(f, 1)
        print(rows)
    """)
    run.finish(code=1)
    assert "StateError" in run.stderr


def test_every_entry_point_refuses_it(program):
    program("lost_writes/folds").refused("oof[2", "`oof`", "may_differ=['oof']", ways=EVERY_WAY)


def test_a_plain_one_is_refused_before_anything_starts(script, tmp_path):
    run = script("""
        scores = []
        def f(n):
            Path("ran").touch()
            scores.append(n)
        isolate.map(f, range(9))
        print(scores)
    """)
    run.finish(code=1)
    assert "StateError" in run.stderr and not (tmp_path / "ran").exists()


def test_the_error_has_what_had_finished_and_a_record_does_not_hide_it(script):
    code = """
    import numpy
    oof = numpy.zeros(4)
    def fold(k):
        Path(f"ran{k}").touch()
        if k >= 0:
            oof[2 * k : 2 * k + 2] = 1
        return k
    for _ in range(2):
        try:
            isolate.map(fold, [-2, -1, 0, 1], n_jobs=1, directory="runs")
        except isolate.StateError as error:
            tell([isinstance(error, isolate.IsolateError), [t.value for t in error.results.trials if t.ok][:2]])
    tell(isolate.map(fold, [0, 1], may_differ=["oof"]))
    print(oof)
    """
    assert script(code).finish() == [[True, [-2, -1]], [True, [-2, -1]], [0, 1]]


def test_a_write_to_an_argument_is_refused(program):
    program("lost_writes/argument").refused("out.append", "`out`")


def test_a_write_to_memory_that_only_a_fork_could_share_is_refused(program):
    program("lost_writes/anonymous_memory").refused("out.fill", "`out`")


def test_a_model_that_trials_fit_and_the_caller_uses_gets_a_warning(program):
    train = program("lost_writes/fitted_model")
    train.said(None, "trains its own copy of `model`")
    assert train.drop_last_print().run() == ([], [])


def test_a_captured_generator_is_refused_unless_the_trial_seeds_it_or_leaves_it_alone(program):
    program("lost_writes/captured_generator").refused(
        "return rng.random()  # unseeded", "`rng`", "same numbers"
    )


def test_writes_that_a_trial_makes_for_itself_are_no_error(program):
    program("lost_writes/for_itself").same([[lr] * 5 + [[1], [1]] for lr in (1, 2)])


def test_a_list_that_every_trial_leaves_alike_is_no_error(program):
    program("lost_writes/list_of_features").same(["baz", "aaz"])


def test_a_list_that_gains_each_trials_own_item_is_refused(program):
    train = program("lost_writes/list_of_features").edit('"z"', "left_out")
    train.refused("EXTENDED.append", "`EXTENDED`")
