"""Processes that a trial starts with spawn have what they would have in a loop."""

import pytest

CONFIG = "import numpy\nSIZE = 32\nDATA = numpy.zeros(1)\ndef size(): return SIZE"


@pytest.mark.usefixtures("both_ways")
def test_they_have_what_the_scripts_top_level_set_up(script, tmp_path):
    (tmp_path / "config.py").write_text(CONFIG)
    run = script("""
        import csv, decimal, logging, multiprocessing, numpy, config
        from concurrent.futures import ProcessPoolExecutor

        config.SIZE, config.DATA = 224, numpy.ones(2 * MIB)
        numpy.seterr(all="raise")
        decimal.getcontext().prec = 5
        csv.field_size_limit(10**7)
        logging.basicConfig(level=logging.INFO)

        def call(method, function):
            with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
                return pool.submit(function).result()

        def look():
            return [config.DATA.sum(), numpy.geterr()["divide"], decimal.getcontext().prec, csv.field_size_limit(),
                    logging.root.level, call("spawn", config.size)]

        def trial(method):
            return call(method, look)

        if __name__ == "__main__":
            tell([trial("spawn"), *isolate.map(trial, ["spawn", "forkserver"], n_jobs=2, progress=False)])
    """)
    assert run.finish() == [[[1 << 21, "raise", 5, 10**7, 20, 224]] * 3] and not run.stderr


def test_they_follow_a_pools_calls_need_no_files_and_are_not_lokys(script, tmp_path):
    (tmp_path / "config.py").write_text(CONFIG)
    assert script("""
        import joblib, multiprocessing, config

        def spawned():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.apply(config.size)

        def with_loky():
            return joblib.Parallel(2)([joblib.delayed(config.size)()])[0]

        config.SIZE = 1
        tell([with_loky(), isolate.map(lambda _: with_loky(), [0], threads=2)[0]])
        with isolate.Pool(n_jobs=1, reuse=True) as pool:
            tell(pool.submit(spawned).result())
            os.remove("config.py")
            config.SIZE = 2
            tell(pool.submit(spawned).result())
        joblib.externals.loky.get_reusable_executor().shutdown()
    """).finish() == [[32, 32], 1, 2]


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
def test_a_change_under_the_main_guard_is_named(script, tmp_path, in_main, in_guard, named):
    (tmp_path / "config.py").write_text(CONFIG)
    run = script(f"""
        import multiprocessing, numpy, config
        TABLE = {{}}

        def trial(_):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.apply(config.size)

        def main():
            {in_main}
            isolate.map(trial, [0])

        if __name__ == "__main__":
            {in_guard}
            main()
    """)
    run.finish()
    assert run.stderr.count(f"changes {named} under the main guard" if named else "main guard") == bool(named)


@pytest.mark.frameworks
def test_a_data_loaders_workers_in_a_script_without_a_guard(script, tmp_path):
    (tmp_path / "config.py").write_text(CONFIG)
    assert script("""
        import torch, config
        torch.set_default_dtype(torch.float64)
        config.SIZE = 224

        class Zeros(torch.utils.data.Dataset):
            def __len__(self): return 1
            def __getitem__(self, index): return torch.zeros(config.SIZE)

        def trial(_):
            [batch] = torch.utils.data.DataLoader(Zeros(), num_workers=1, multiprocessing_context="spawn")
            return batch.shape, str(batch.dtype)

        tell(isolate.map(trial, [0]))
    """).finish() == [[[[1, 224], "torch.float64"]]]
