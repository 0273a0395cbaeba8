"""The user's own code and state reach a trial as they are in the caller."""

import pytest

from loops import EVERY_WAY

CONFIG = """
    import dataclasses, threading, types
    EPOCHS, PATH, LAYERS = 1, None, [8]
    cfg = types.SimpleNamespace(depth=1, optim={"lr": 1})
    class CFG:
        folds = 1
    @dataclasses.dataclass
    class Guarded:
        size: int = 1
        lock: object = dataclasses.field(default_factory=threading.Lock)
    guarded = Guarded()
    def load(**values):
        globals().update(values)
"""
ENGINE = """
    import config
    from config import EPOCHS, cfg
    def read(at_import=config.EPOCHS, bag=cfg):
        return [EPOCHS, at_import, config.EPOCHS, bag.depth, cfg.optim["lr"], config.CFG.folds]
"""


def test_changes_to_modules_classes_and_objects_arrive_by_every_entry_point(program):
    program.write(config=CONFIG, engine=ENGINE)
    code = """
        import config
        config.EPOCHS = 2
        import engine
        from config import CFG, cfg, guarded
        config.load(EPOCHS=3, ADDED="new")
        config.LAYERS.append(4)
        cfg.depth, CFG.folds, guarded.size, optim = 4, 5, 6, cfg.optim
        def trial(lr):
            optim["lr"] = lr
            return [*engine.read(), config.ADDED, config.LAYERS, config.guarded.size, cfg is config.cfg]
        tell(run(trial, [7, 8]))
    """
    program.same(code, [[2, 2, 3, 4, lr, 5, "new", [8, 4], 6, True] for lr in (7, 8)], EVERY_WAY)


def test_parts_of_a_modules_objects_keep_their_identity_at_any_depth(program):
    program.write(
        model="import random, types\nsame = {'stages': [{'opt': {'lr': 0}}]}\n"
        "drawn = types.SimpleNamespace(layers=[[[random.random()]]])"
    )
    code = """
        import model
        AUTO = object()
        opt, weights = model.same["stages"][0]["opt"], model.drawn.layers[0][0]
        def trial(point):
            opt["lr"] = weights[0] = 5
            return [opt["lr"], weights[0], model.same["stages"][0]["opt"]["lr"], model.drawn.layers, point is AUTO]
        tell(run(trial, [AUTO]))
    """
    program.same(code, [[5, 5, 5, [[[5]]], True]], ["map", "reusing pool"])


def test_caches_overloads_context_variables_and_subclasses(program):
    program.write(
        parts="""
            import contextvars, functools, os, types
            PRECISION = contextvars.ContextVar("precision", default=32)
            @functools.lru_cache
            def settings(name, *, kind=0): return types.SimpleNamespace(epochs=1)
            @functools.cache
            def pid(): return os.getpid()
            @functools.singledispatch
            def show(value): return "object"
            class Base: pass
        """,
        user="from parts import settings\ndef epochs(): return settings('a', kind=1).epochs",
    )
    code = """
        import csv, functools, parts, sqlite3, user
        parts.settings("a", kind=1).epochs, _ = 50, parts.pid()
        parts.PRECISION.set(16)
        parts.show.register(int, lambda value: "int")
        csv.field_size_limit(7)
        class Mine(parts.Base): pass
        @functools.cache
        def rows(): return [1]
        @functools.cache
        def database(): return sqlite3.connect(":memory:")
        rows().append(2), database()
        def trial(_):
            hidden = [user.epochs(), parts.pid() == os.getpid(), parts.PRECISION.get(), parts.show(1), rows()]
            names = [cls.__name__ for cls in parts.Base.__subclasses__()]
            return [*hidden, bool(database()), names, csv.field_size_limit()]
        tell(run(trial, [0, 1]))
    """
    program.same(code, [[50, True, 16, "int", [1, 2], True, ["Mine"], 7]] * 2, ["map", "reusing pool"])


def test_a_modules_second_import_undoes_no_file(program):
    program.write(
        utils="""
            import logging, os, shutil, sys, tempfile
            OUT = os.environ["WAYS"]
            shutil.rmtree(OUT, ignore_errors=True)
            os.makedirs(OUT)
            with tempfile.TemporaryDirectory(dir=OUT) as scratch:
                open(f"{scratch}/own", "w").close()
            TABLE = open(f"{OUT}/table", "w", buffering=1)
            TABLE.write("head\\n")
            LOG = logging.getLogger("fit")
            LOG.addHandler(logging.FileHandler(f"{OUT}/log", "w"))
        """
    )
    code = """
        import utils
        def note(n):
            utils.LOG.warning(n), utils.TABLE.write(f"{n}\\n"), Path(utils.OUT, str(n)).touch()
        note(0), run(note, [1, 2], n_jobs=1), note(3)
        tell([sorted(os.listdir(utils.OUT)), *(Path(utils.OUT, name).read_text().split() for name in ("log", "table"))])
    """
    program.same(code, [[*"0123", "log", "table"], [*"0123"], ["head", *"0123"]])


def test_a_later_import_reads_what_the_script_set_before_it(program):
    program.write(config=CONFIG, data="from config import PATH\nROWS = open(PATH).read()")
    code = """
        import config
        Path("rows").write_text("abc")
        config.PATH = "rows"
        import data
        tell(run(lambda _: data.ROWS, [0]))
    """
    program.same(code, ["abc"])


def test_a_function_that_comes_as_a_point_has_its_modules_state(program):
    program.write(models="import numpy\nSCALE = numpy.ones(1)\ndef wide(): return float(SCALE[0])")
    program.same("import models\nmodels.SCALE[0] = 3\ntell(run(lambda make: make(), [models.wide]))", [3])


def test_registries_with_circular_imports_and_lazy_plugins(program):
    program.write(
        registry="""
            MODELS, NAMES = {}, []
            def register(cls):
                assert cls.__name__ not in MODELS
                MODELS[cls.__name__] = cls
                NAMES.append(cls.__name__)
                return cls
        """,
        models="import registry\n@registry.register\nclass A: pass",
        plugin="import registry\n@registry.register\nclass C: pass",
    )
    code = """
        import models, registry
        @registry.register
        class B: pass
        def trial(_):
            import plugin
            return [registry.MODELS["A"] is models.A, registry.MODELS["B"] is B, registry.NAMES]
        tell(run(trial, [0]))
    """
    program.same(code, [[True, True, ["A", "B", "C"]]])


def test_patches_of_own_and_installed_modules(program):
    program.write(
        engine="def step(x): return x + 1\ndef go(x): return step(x)\nclass Net:\n    def size(self): return 1"
    )
    program.install(
        lib="LIMIT, TABLE, HOOKS = 1, {}, []\ndef f(): return 1\nclass K:\n    def m(self): return 1"
    )
    code = """
        import functools, engine, lib
        from lib import K
        step, f, m = engine.step, lib.f, K.m
        @functools.wraps(step)
        def twice(x): return 2 * step(x)
        engine.step, engine.Net.size = twice, lambda self: 9
        def prepare():
            lib.LIMIT = 5
            for name in "ab":
                lib.TABLE[name] = twice
        prepare()
        lib.f = lambda: f() + 10
        K.m = lambda self: m(self) + 20
        lib.HOOKS.append(3)
        setattr(lib, "EXTRA", 4)
        def trial(x):
            own = [engine.go(x), engine.Net().size()]
            return [*own, lib.LIMIT, lib.TABLE["b"](0), lib.f(), K().m(), lib.HOOKS, lib.EXTRA]
        tell(run(trial, [1, 1]))
    """
    program.same(code, [[4, 9, 5, 2, 11, 21, [3], 4]] * 2, EVERY_WAY)


def test_an_import_for_its_effect_is_made_again(program):
    program.install(lib="KINDS = []", lib_extra="import lib; lib.KINDS.append('installed')")
    program.write(mine="import lib; lib.KINDS.append('mine')")
    code = "import lib, lib_extra\nimport mine\ntell(run(lambda _: lib.KINDS, [0]))"
    program.same(code, [["installed", "mine"]], EVERY_WAY)


def test_what_a_module_works_out_from_its_process_stays_the_trials(program):
    program.write(
        where="""
            import os, types
            def my_rank():
                return int(os.environ.get("RANK", -1))
            RANK, PID = my_rank(), os.getpid()
            if RANK == 0:
                ROLE = "leader"
            else:
                ROLE = "follower"
            class Settings:
                def __init__(self):
                    self.rank, self.lr = RANK, 1
                    self.steps = 1
            settings, table = Settings(), {"rank": RANK, "lr": 1}
            FORCED = os.environ.get("WORLD_SIZE")
        """,
        other="from where import RANK\ndef rank(default=RANK): return [RANK, default]",
    )
    code = """
        import other, where
        vars(where.settings).update(json.loads('{"steps": 5}'))
        where.table.update(json.loads('{"lr": 2}'))
        where.FORCED = "mine"
        def trial():
            own = [where.PID == os.getpid(), where.ROLE, where.settings.rank, where.table["rank"], *other.rank()]
            return [*own, where.settings.steps, where.table["lr"], where.FORCED]
        tell(isolate.launch(trial, ranks=2, devices="cpu"))
    """
    expected = [[True, role, *[rank] * 4, 5, 2, "mine"] for rank, role in enumerate(["leader", "follower"])]
    assert program.run(code, ["map"]) == ([expected], [])


@pytest.mark.parametrize("name", ["STRATEGY", "DEVICE_COUNT", "current", "plain"])
def test_a_variables_name_decides_nothing(program, name):
    program.write(
        config=f"""
            import os
            def choose_strategy(): return os.environ.get("CHOICE", "holdout")
            {name} = choose_strategy()
            WHO = os.environ.get("RANK", "nobody")
            def load(**values): globals().update(values)
        """
    )
    code = f"""
        import config
        config.load({name}="kfold")
        tell(isolate.launch(lambda: [config.{name}, config.WHO], ranks=2, devices="cpu"))
    """
    assert program.run(code, ["map"]) == ([[["kfold", "0"], ["kfold", "1"]]], [])


def test_a_functions_name_does_not_change_the_numbers(program):
    code = """
        import random
        def {0}(): return run(lambda _: random.random(), [0])[0]
        random.seed(0)
        tell([{0}() for _ in range(3)])
    """
    (first,), (second,) = (program.run(code.format(name), ["map"])[0] for name in ("go", "run_one_seed"))
    assert first == second and len(set(first)) == 3


def test_a_modules_new_map_is_not_wiped_by_the_next_trial(program):
    program.write(store="import numpy\nROWS = numpy.memmap('rows', 'i8', 'w+', shape=3)")
    code = "import store\nrun(lambda n: store.ROWS.__setitem__(n, n + 1), range(3), n_jobs=1)\n"
    program.same(code + "tell(store.ROWS.tolist())", [1, 2, 3])


def test_a_snapshot_calls_none_of_the_users_functions(program):
    program.write(
        parts="""
            import functools
            AUTO, CALLS = object(), []
            @functools.cache
            def load(mode):
                CALLS.append("load")
                return 1
            class Lazy:
                @property
                def rows(self): CALLS.append("rows")
                @functools.cached_property
                def table(self): CALLS.append("table")
            lazy = Lazy()
        """
    )
    code = """
        import parts
        parts.load(parts.AUTO)
        before = parts.load.cache_info()
        isolate.map(lambda _: [parts.load(parts.AUTO), type(parts.lazy).__name__], [0], devices="cpu")
        tell([parts.CALLS, parts.load.cache_info() == before, vars(parts.lazy)])
    """
    assert program.run(code, ["map"]) == ([[["load"], True, {}]], [])


def test_a_package_that_a_tool_put_on_the_path_is_not_the_users(program, tmp_path):
    (info := tmp_path / "target" / "tool-1.0.dist-info").mkdir(parents=True)
    (info / "RECORD").write_text("tool.py,,\n")
    code = """
        sys.path.append(os.path.abspath("target"))
        import mine, tool
        callers = [mine.DRAWN, tool.DRAWN]
        tell(run(lambda _: [mine.DRAWN == callers[0], tool.DRAWN == callers[1]], [0]))
    """
    program.write(
        **{
            "target/mine": "import uuid\nDRAWN = uuid.uuid4()",
            "target/tool": "import uuid\nDRAWN = uuid.uuid4()",
        }
    )
    assert program.run(code, ["map"]) == ([[[True, False]]], [])


def test_values_that_an_import_draws_or_stamps_are_the_callers(program):
    program.write(data="import random, time, uuid\nSPLIT, RUN = random.sample(range(99), 9), uuid.uuid4()")
    code = "import data\nmine = data.SPLIT, data.RUN\ntell(run(lambda _: (data.SPLIT, data.RUN) == mine, [0, 1]))"
    program.same(code, [True, True])


def test_a_modules_unseeded_generator_does_not_repeat_and_a_seeded_one_is_refused(program):
    program.write(noise="import random\nfree, fixed = random.Random(), random.Random(0)")
    program.same("import noise\ntell(len(set(run(lambda _: noise.free.random(), range(3)))))", 3)
    program.refused(
        "import noise\nrun(lambda _: noise.fixed.random(), range(3))", None, "`fixed`", "same numbers"
    )


def test_a_pool_takes_the_state_at_each_submit(program):
    program.write(config=CONFIG)
    program.install(lib="MODE = 0")
    code = """
        import config, lib, numpy
        def trial():
            return [config.EPOCHS, config.cfg.depth, lib.MODE, os.environ.get("FOLD"), numpy.geterr()["over"]]
        for reuse in (False, True):
            with isolate.Pool(n_jobs=1, reuse=reuse, devices="cpu") as pool:
                futures = []
                for n, mode in enumerate(["raise", "ignore"], 2):
                    config.EPOCHS = config.cfg.depth = lib.MODE = n
                    os.environ["FOLD"] = str(n)
                    numpy.seterr(over=mode)
                    futures.append(pool.submit(trial))
                tell([future.result() for future in futures])
    """
    assert program.run(code, ["map"]) == ([[[2, 2, 2, "2", "raise"], [3, 3, 3, "3", "ignore"]]] * 2, [])


def test_nothing_undoes_the_initializer(program):
    program.write(config=CONFIG)
    code = """
        import config, numpy, random
        config.EPOCHS = 2
        scale, CACHE, weights = 0, {}, numpy.zeros(1)
        class Shared:
            size = 0
        def make():
            cell = 0
            def initializer():
                global scale
                nonlocal cell
                scale = cell = CACHE["x"] = weights[0] = Shared.size = config.EPOCHS = 10
            return initializer, lambda _: [scale, cell, CACHE["x"], int(weights[0]), Shared.size, config.EPOCHS]
        initializer, trial = make()
        tell(run(trial, [0, 1], initializer=initializer))
    """
    program.same(code, [[10] * 6] * 2, EVERY_WAY)


def test_closures_share_their_variables(program):
    code = """
        def make():
            total = 0
            def add(n):
                nonlocal total
                total = n
            return lambda n: add(n) or total
        tell(run(make(), [4]))
    """
    program.same(code, [4], ["map", "pool"])


def test_globals_that_are_looked_up_by_name(program):
    program.write(helper="import __main__\ndef read(): return __main__.LIMIT")
    code = """
        import helper, pickle, threading
        LIMIT, lock = 5, threading.Lock()
        class Saved: size = 6
        def build_wide(): return 7
        Path("saved").write_bytes(pickle.dumps(Saved()))
        def by_text(kind): return [globals()[f"build_{kind}"](), globals().get("LIMIT", 1), eval("LIMIT")]
        def from_file(_): return pickle.loads(Path("saved").read_bytes()).size
        tell(run(by_text, ["wide"]) + run(from_file, [0]) + run(lambda _: helper.read(), [0]))
    """
    program.same(code, [[7, 5, 5], 6, 5], ["map", "pool"])


def test_a_subclass_keeps_attributes_that_its_librarys_pickling_drops(program):
    code = """
        import numpy, pandas
        class Signal(numpy.ndarray): pass
        class Table(pandas.DataFrame): pass
        signal, table = numpy.ones(2).view(Signal), Table({"a": [1]})
        signal.rate, table.source = 8, "file"
        back = run(lambda _: signal, [0])[0]
        tell(run(lambda _: [signal.rate, table.source, int(table.a[0])], [0]) + [back.rate])
    """
    program.same(code, [[8, "file", 1], 8])


def test_an_attribute_that_the_script_set_survives_a_librarys_lossy_pickling(program):
    program.install(
        lib="""
            class Env:
                def __init__(self): self.gravity, self.pid = 10, __import__("os").getpid()
                def __reduce__(self): return Env, ()
        """
    )
    code = """
        import lib, pandas
        env, table = lib.Env(), pandas.DataFrame({"a": [1]})
        env.gravity, table.name = 5, "train"
        tell(run(lambda _: [env.gravity, env.pid == os.getpid(), table.name], [0]))
    """
    program.same(code, [[5, True, "train"]])


def test_writes_to_shared_memory_reach_the_caller(program):
    code = """
        import multiprocessing, numpy
        from multiprocessing import shared_memory
        file = numpy.memmap("out", "i8", "w+", offset=16, shape=(3, 4))
        block = shared_memory.SharedMemory(create=True, size=16)
        shared = numpy.ndarray(2, "i8", block.buf)
        with multiprocessing.Manager() as manager:
            seen = manager.list()
            def trial(view):
                view[:] = shared[1] = 7
                seen.append(1)
            run(trial, [file[0], file[1:, ::-2], numpy.asarray(file)[2, :1]])
            tell([file.tolist(), int(shared[1]), len(seen)])
        block.unlink()
    """
    program.same(code, [[[7] * 4, [0, 7, 0, 7], [7, 7, 0, 7]], 7, 3])


def test_pythons_own_settings(program):
    program.install(
        lib="import logging\nclass Slow(UserWarning): pass\nlogging.getLogger('lib').setLevel(20)"
    )
    code = """
        import decimal, lib, logging, multiprocessing, warnings
        warnings.filterwarnings("error", category=lib.Slow)
        warnings.filterwarnings("ignore", "harmless")
        logging.getLogger("lib").setLevel(40)
        decimal.getcontext().prec = 3
        multiprocessing.set_start_method("spawn")
        def trial(text):
            import lib
            try:
                warnings.warn(text, lib.Slow)
            except lib.Slow:
                return "rejected"
            return [logging.getLogger("lib").level, str(decimal.Decimal(1) / 3), multiprocessing.get_start_method()]
        tell(run(trial, ["diverged", "harmless"]))
    """
    program.same(code, ["rejected", [40, "0.333", "spawn"]], EVERY_WAY)


def test_an_array_in_a_module_is_stored_once_and_its_module_is_not_imported_for_it(program):
    program.write(store="X = None", loader="import numpy\nopen('imports', 'a').write('x')\nY = numpy.ones(9)")
    code = """
        import numpy, store
        from loader import Y
        X = store.X = numpy.ones(200 * MIB // 8)
        def stored():
            links = Path(f"/proc/{CALLER}/fd").iterdir()
            return sum(link.stat().st_size for link in links if "memfd:" in os.path.realpath(link)) // MIB
        CALLER = os.getpid()
        def trial(_, passed):
            return [X is store.X is passed, int(X.sum() + Y.sum()) == len(X) + 9, stored(), private_mib() < 100]
        tell([run(trial, [0], fixed={"passed": X}), Path("imports").read_text()])
    """
    assert program.run(code, ["map"]) == ([[[[True, True, 200, True]], "x"]], [])


def test_queued_calls_hold_one_copy_of_the_same_data(program):
    code = """
        import numpy
        small, folds = numpy.random.rand(500_000), [numpy.random.rand(1_250_000) for _ in range(2)]
        def held():
            links = [link for link in Path("/proc/self/fd").iterdir() if "memfd:" in os.path.realpath(link)]
            return private_mib() + sum(link.stat().st_size for link in links) // MIB
        def trial(fold, own):
            wait_for(Path("never").exists)
            return small, fold
        pool, before = isolate.Pool(n_jobs=1, devices="cpu"), held()
        futures = [pool.submit(trial, folds[n % 2], numpy.full(10_000, n)) for n in range(60)]
        tell(held() - before)
        pool.terminate()
    """
    assert 20 <= program.run(code, ["map"])[0][0] < 60


def test_queued_calls_share_a_global_of_python_objects_and_an_idle_pool_keeps_nothing(program):
    code = """
        import gc, weakref
        class Data:
            def __init__(self): self.rows = [{"text": f"row {n}"} for n in range(100_000)]
        data = Data()
        def read(n): return data.rows[n]["text"]
        with isolate.Pool(n_jobs=1, devices="cpu") as pool:
            pool.submit(wait_for, Path("go").exists)
            futures, before = [pool.submit(read, n) for n in range(5)], private_mib()
            futures += [pool.submit(read, n) for n in range(5, 35)]
            tell(private_mib() - before)
            for future in futures[2:]:
                future.cancel()
            Path("go").touch()
            tell([future.result() for future in futures[:2]])
            alive, data = weakref.ref(data), None
            wait_for(lambda: gc.collect() < 0 or alive() is None, limit=20)
    """
    (grown, values), said = program.run(code, ["map"])
    assert grown < 25 and values == ["row 0", "row 1"] and not said  # 30 copies are 50 MiB


SEEDED = """
    import random, numpy
    def draw(_): return [random.random(), numpy.random.rand(), hash("text")]
    {seeding}
    tell([run(draw, [0, 0]), run(draw, [0, 0], preload=False)])
"""


@pytest.mark.parametrize("way", ["map", "pool", "reusing pool", "joblib", "optimize"])
def test_a_script_that_seeds_itself_gets_the_same_sweep_on_every_run(program, way):
    program.write(utils="import numpy\nnumpy.random.seed(1)\ndef nothing(): pass")
    code = SEEDED.format(seeding="import utils").replace("return [", "return utils.nothing() or [")
    (first,), (second,) = (program.run(code, [way])[0] for _ in range(2))
    (python, numpy, hashes), again = (
        list(zip(*calls[0], *calls[1], strict=True)) for calls in (first, second)
    )
    assert numpy == again[1] and len(set(numpy)) == 4
    assert len({*python, *again[0]}) == 8  # that generator was not seeded
    assert len(set(hashes)) == 1


def test_seeding_again_repeats_a_sweep_and_a_retry_draws_anew(program):
    code = """
        import random
        def draw(_): return random.random()
        def experiment():
            random.seed(0)
            return [run(draw, [0]) for _ in range(2)]
        def study():
            random.seed(0)
            return run(draw, [0])
        def unlucky(_):
            Path("draws").open("a").write(f"{random.random()} ")
            assert isolate.current().attempt == 2
        drawn = [study(), study()]
        for _ in range(2):
            random.seed(1)
            drawn.append(run(draw, [0]))
        run(unlucky, [0], retries=1)
        tell([drawn[0] == drawn[1], drawn[2] == drawn[3], len({*sum(experiment(), [])})])
        tell(len(set(Path("draws").read_text().split())))
    """
    assert program.run(code, ["map"]) == ([[True, True, 2], 2], [])


def test_an_initializers_seed_holds(program):
    code = "import random\ntell(run(lambda _: random.random(), [0], initializer=lambda: random.seed(0)))"
    program.same(code, [0.8444218515250481], EVERY_WAY)
