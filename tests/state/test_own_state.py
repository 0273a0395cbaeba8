"""The user's own code and state reach a trial as they are in the caller. Each program says what it shows."""

import pytest

from loops import EVERY_WAY

MAP = ("map",)

# program: (what it tells, both as a loop and as a sweep; the ways to sweep)
AS_IN_A_LOOP = {
    "with_config/changes": ([[2, 2, 3, 4, lr, 5, "new", [8, 4], 6, True] for lr in (7, 8)], EVERY_WAY),
    "with_config/later_import": (["abc"], MAP),
    "with_config/initializer": ([[10] * 6] * 2, EVERY_WAY),
    "derived_at_import": ([[30, None, 1, 3, 64, 30, "warn", 7]], EVERY_WAY),
    "identity_of_parts": ([[5, 5, 5, [[[5]]], True]], ("map", "reusing pool")),
    "hidden_state": ([[50, True, 16, "int", [1, 2], True, ["Mine"], 7]] * 2, ("map", "reusing pool")),
    "second_import": ([[*"0123", "log", "table"], [*"0123"], ["head", *"0123"]], MAP),
    "function_as_point": ([3], MAP),
    "registries": ([[True, True, ["A", "B", "C"]]], MAP),
    "patches": ([[4, 9, 5, 2, 11, 21, [3], 4]] * 2, EVERY_WAY),
    "import_for_effect": ([["installed", "mine"]], EVERY_WAY),
    "new_memory_map": ([1, 2, 3], MAP),
    "drawn_at_import": ([True, True], MAP),
    "generators/unseeded": (3, MAP),
    "closures": ([4], ("map", "pool")),
    "globals_by_name": ([[7, 5, 5], 6, 5, 5, 5], ("map", "pool")),
    "subclass_attributes": ([[8, "file", 1], 8], MAP),
    "lossy_pickling": ([[5, True, "train"]], MAP),
    "shared_writes": ([[[7] * 4, [0, 7, 0, 7], [7, 7, 0, 7]], 7, 3], MAP),
    "pythons_settings": (["rejected", [40, "0.333", "spawn"]], EVERY_WAY),
    "initializers_seed": ([0.8444218515250481], EVERY_WAY),
}

# program: each value that it tells
ONLY_AS_A_SWEEP = {
    "from_its_process": [
        [[True, role, *[rank] * 4, 5, 2, "mine"] for rank, role in enumerate(["leader", "follower"])]
    ],
    "snapshot_calls_nothing": [[["load"], True, {}]],
    "installed_by_a_tool": [[[True, False]]],
    "with_config/each_submit": [[[2, 2, 2, "2", "raise"], [3, 3, 3, "3", "ignore"]]] * 2,
    "array_in_a_module": [[[[True, True, 200, True]], "x"]],
    "seeding_again": [[True, True, 2], 2],
}


@pytest.mark.parametrize("name", AS_IN_A_LOOP)
def test_a_sweep_gives_the_loops_answer(program, name):
    expected, ways = AS_IN_A_LOOP[name]
    program(f"own_state/{name}").same(expected, ways)


@pytest.mark.parametrize("name", ONLY_AS_A_SWEEP)
def test_a_sweep_gives_its_answer_without_a_warning(program, name):
    assert program(f"own_state/{name}").run() == (ONLY_AS_A_SWEEP[name], [])


@pytest.mark.parametrize("name", ["STRATEGY", "DEVICE_COUNT", "current", "plain"])
def test_a_variables_name_decides_nothing(program, name):
    renamed = program("own_state/variables_name").edit("STRATEGY", name)
    renamed.edit("STRATEGY", name, file="config.py")
    assert renamed.run() == ([[["kfold", "0"], ["kfold", "1"]]], [])


def test_a_functions_name_does_not_change_the_numbers(program):
    train = program("own_state/functions_name")
    (first,), _ = train.run()
    (second,), _ = train.edit("go()", "run_one_seed()").run()
    assert first == second and len(set(first)) == 3


def test_a_modules_seeded_generator_is_refused(program):
    program("own_state/generators/seeded").refused(None, "`fixed`", "same numbers")


def test_queued_calls_hold_one_copy_of_the_same_data(program):
    (grown,), _ = program("own_state/queued_arrays").run()
    assert 20 <= grown < 60


def test_queued_calls_share_a_global_of_python_objects_and_an_idle_pool_keeps_nothing(program):
    (grown, values), said = program("own_state/queued_objects").run()
    assert grown < 25 and values == ["row 0", "row 1"] and not said  # 30 copies are 50 MiB


@pytest.mark.parametrize("way", ["map", "pool", "reusing pool", "joblib", "optimize"])
def test_a_script_that_seeds_itself_gets_the_same_sweep_on_every_run(program, way):
    train = program("own_state/seeds_itself")
    (first,), (second,) = (train.run([way])[0] for _ in range(2))
    (python, numpy, hashes), again = (
        list(zip(*calls[0], *calls[1], strict=True)) for calls in (first, second)
    )
    assert numpy == again[1] and len(set(numpy)) == 4
    assert len({*python, *again[0]}) == 8  # that generator was not seeded
    assert len(set(hashes)) == 1


def test_calls_share_one_reference_import_while_only_the_scripts_own_variables_change(script, tmp_path):
    (tmp_path / "noisy.py").write_text("import time\nBEGAN = time.time()\n")
    run = script("""
        import multiprocessing, noisy
        started = []
        sys.addaudithook(lambda event, args: event == "subprocess.Popen" and started.append(str(args[1])))
        def f(_):
            import multiprocessing
            return noisy.BEGAN
        for turn in range(3):
            assert isolate.map(f, [0]) == [noisy.BEGAN]
        tell(sum("child.reference" in words for words in started))
    """)
    assert run.finish() == [1]


def test_a_value_made_from_a_setting_and_the_rank_is_each_ranks_own(script, tmp_path):
    (tmp_path / "config.py").write_text("SEED = 42")
    (tmp_path / "seeds.py").write_text(
        "import os, config\nSEED = config.SEED + int(os.environ.get('RANK', 0))"
    )
    run = script("""
        import config
        config.SEED = 7
        import seeds
        tell(isolate.launch(lambda: seeds.SEED, ranks=2, devices="cpu"))
    """)
    assert run.finish() == [[7, 8]]


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ("", "row 9"),
        ("data.ROWS[9].update(text='mine')", "mine"),
        ("data.ROWS[0]['all'] = data.ROWS", "row 9"),
        ("data.ROWS[0]['kind'] = ''.join(['sam', 'ple'])", "row 9"),  # equal, but no longer shared
    ],
)
def test_a_part_of_a_modules_dataset_is_the_right_one(script, tmp_path, change, text):
    (tmp_path / "data.py").write_text("ROWS = [dict(text=f'row {i}', kind='sample') for i in range(80_000)]")
    run = script(f"""
        import data
        {change}
        row = data.ROWS[9]
        tell(isolate.map(lambda _: [row["text"], data.ROWS[9]["text"], row is data.ROWS[9]], [0])[0])
    """)
    assert run.finish() == [[text, text, True]]
