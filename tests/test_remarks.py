"""What cannot reach a trial is said once, with its file, line and fix. Correct programs hear nothing."""

import pytest

from loops import EVERY_WAY

LIBRARY = """
    _STATE = {}
    def set_mode(mode): _STATE["mode"] = mode
    def register(cls): _STATE[cls.__name__] = cls; return cls
    def init(): _STATE["run"] = 1
    def config_context(**options): return __import__('contextlib').nullcontext()
    def parse(text): return text
    def set_label(graph, label): graph["label"] = label
    def mode(): return _STATE.get("mode")
"""
USES = "\nrun(lambda _: lib.mode(), [0, 1])"


@pytest.fixture(autouse=True)
def _library(program):
    program.install(lib=LIBRARY, unused=LIBRARY)


def test_a_set_up_call_is_named_by_every_entry_point(program):
    program.said(f"import lib\nlib.set_mode('fast'){USES}", "lib.set_mode", "lib.set_mode()", ways=EVERY_WAY)


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("from lib import set_mode as choose\nchoose('fast')", "choose('fast')"),
        ("@lib.register\nclass Net: pass", "@lib.register"),
        ("handle = lib.init()", "lib.init"),
        ("def prepare():\n    import lib as other\n    other.set_mode(1)\nprepare()", "other.set_mode"),
        ("import threading\nlib.LOCK = threading.Lock()", "lib.LOCK"),
    ],
)
def test_other_spellings_of_set_up(program, code, line):
    program.said(f"import lib\n{code}{USES}", line, "initializer=")


def test_a_block_of_settings_is_named_only_around_the_sweep(program):
    before = "import lib, numpy\nwith lib.config_context(a=1):\n    pass\nwith numpy.errstate(all='raise'):\n"
    code = before + "  with lib.config_context(b=1):\n    run(lambda _: (lib.mode(), numpy.pi), [0])"
    program.said(code, "b=1", "lib.config_context()")


def test_set_up_in_a_module_that_trials_do_not_import(program):
    program.write(boot="import lib\nlib.set_mode(1)\nVERSION = 1")
    program.said(f"import boot, lib\nboot.VERSION{USES}", None, "boot.py, line 2: lib.set_mode()")


@pytest.mark.parametrize(
    "code",
    [
        f"import unused\nunused.set_mode(1){USES}",
        f"FAST = False\nif FAST:\n    lib.set_mode(1){USES}",
        f"def never():\n    lib.set_mode(1){USES}\nlib.set_mode(2)",
        f"graph = {{}}\nlib.set_label(graph, lib.parse('x')){USES}",
        "def prepare(): lib.set_mode(1)\nprepare()\nrun(lambda _: lib.mode(), [0], initializer=prepare)",
        "lib.set_mode(1)\nrun(lambda _: lib.set_mode(1) or lib.mode(), [0])",
    ],
)
def test_set_up_that_cannot_matter_is_not_mentioned(program, code):
    assert program.run(f"import lib\n{code}", ["map"]) == ([], [])


LOST = {
    "the best so far": (
        "best = 9\ndef f(n):\n    global best\n    if n < best:\n        best = n",
        "best = n",
    ),
    "a counter": ("count = 0\ndef f(n):\n    global count\n    count += 1\n    return count", "count += 1"),
    "a list": ("scores = []\ndef f(n):\n    scores.append(n)", "scores.append"),
    "through a helper": ("log = {'a': []}\ndef note(n): log['a'].append(n)\ndef f(n): note(n)", "def note"),
    "a dict": (
        "table = {}\ndef f(n):\n    table[n] = 1\n    print(table)\ndef show(): print(table)",
        "table[n]",
    ),
    "an array": ("import numpy\noof = numpy.zeros(2)\ndef f(n):\n    oof[n] = 1", "oof[n]"),
    "for a callback": (
        "def f(n):\n    global model\n    model = n\n    return model\ndef keep(): return model",
        "model = n",
    ),
    "handed to a helper": ("log = []\ndef note(to, n): to.append(n)\ndef f(n): note(log, n)", "def note"),
    "a method": (
        "class Log:\n    def __init__(self): self.rows = []\n    def add(self, n): self.rows.append(n)\n"
        "log = Log()\ndef f(n): log.add(n)",
        "def add",
    ),
    "an iterator": ("import itertools\nids = itertools.count()\ndef f(n): return next(ids)", "next(ids)"),
    "a closure": ("def make():\n    seen = set()\n    return lambda n: seen.add(n)\nf = make()", "seen.add"),
    "an object's": (
        "class Objective:\n    def __call__(self, n):\n        self.last = n\n"
        "    def callback(self): return self.last\nf = Objective()",
        "self.last = n",
    ),
}


@pytest.mark.parametrize("name", LOST)
def test_a_write_that_others_would_read_is_named(program, name):
    code, line = LOST[name]
    program.said(f"{code}\nrun(f, [0, 1])", line, "own copy")


def test_a_callbacks_change_to_what_the_objective_reads_is_named(program):
    code = """
        import optuna
        limit = value = 0
        def objective(trial): return limit + trial.study.trials[0].number
        def tighten(study, trial):
            global limit, number
            limit = number = 1
        number = 0
        isolate.optimize(optuna.create_study(), objective, 2, callbacks=[tighten], n_jobs=1, devices="cpu")
    """
    program.said(code, "def objective", "reads `limit`")


def test_a_write_to_a_fixed_argument_is_named(program):
    code = "def f(n, out):\n    out.append(n)\nrun(f, [0], fixed={'out': []})"
    program.said(code, "out.append", "`out`")


def test_writes_that_a_trial_makes_for_itself_are_not_mentioned(program):
    program.write(config="LR = 0\ndef read(): return LR")
    code = """
        import config, functools, types
        cfg, options, CACHE, hooks, _data, step = types.SimpleNamespace(lr=0), {}, {}, [], None, 0
        def data():
            global _data
            if _data is None:
                _data = [1]
            return _data
        def load(key):
            if key not in CACHE:
                CACHE[key] = key
            return CACHE[key]
        def advance():
            global step
            step += 1
            hooks.append(step)
        class Meter:
            def __init__(self): self.values = []
            def add(self, value): self.values.append(value)
        def trial(lr):
            global model, step
            cfg.lr = config.LR = model = lr
            step, history, meter = 0, [], Meter()
            options.update(lr=lr)
            os.environ["LR"] = str(lr)
            hooks.clear()
            advance(), history.append(lr), meter.add(lr)
            return [cfg.lr, config.read(), model, options["lr"], load(lr), data(), list(hooks)]
        values = run(trial, [1, 2])
        cfg.lr = model = 3
        print(cfg.lr, model)
        tell(values)
    """
    program.same(code, [[lr] * 5 + [[1], [1]] for lr in (1, 2)])


def test_a_modules_value_that_cannot_be_sent_is_named_only_if_trials_miss_it(program):
    program.write(
        store="""
            import sqlite3, threading
            db, _lazy, lock = None, None, threading.Lock()
            def lazy():
                global _lazy
                if _lazy is None:
                    _lazy = sqlite3.connect(":memory:")
                with lock:
                    return _lazy.execute("select 1").fetchone()[0]
        """
    )
    code = "import sqlite3, store\nstore.db = sqlite3.connect(':memory:')\nstore.lazy()\n"
    program.same(code + "tell(run(lambda _: store.lazy(), [0]))", [1])
    program.said(code + "run(lambda _: store.db, [0, 1])", None, "store.db cannot be sent")


def test_a_captured_generator_is_named_unless_the_trial_seeds_it_or_leaves_it_alone(program):
    code = """
        import random
        class Data:
            def __init__(self):
                self.source = random.Random(0)
                self.rows = [self.source.random()]
        rng, data = random.Random(0), Data()
        def careful(n):
            rng.seed(n)
            return rng.random() + data.rows[0]
        def careless(n): return rng.random()
        run(careful, [0]), run(careless, [0])
    """
    program.said(code, "def careless", "`rng`", "same numbers")


def test_an_import_that_works_only_once_is_explained(program):
    program.write(once="import sqlite3\nsqlite3.connect('db').execute('create table t (a)')\ndef f(n): pass")
    code = "import once\ntell(str(run(once.f, [0], on_error='keep')[0]))"
    assert "Each trial imports once again. Fix:" in program.run(code, ["map"])[0][0]


def test_an_edit_without_a_reload_is_named(program):
    program.write(model="SIZE = 1")
    code = "import model\nrun(lambda _: model.SIZE, [0])\nPath('model.py').write_text('SIZE = 22')\n"
    program.said(
        code + "assert run(lambda _: model.SIZE, [0]) == [22]", None, "model.py was edited", "reload"
    )


def test_memory_that_only_a_fork_could_share_is_named(program):
    code = "import mmap, numpy\nout = numpy.frombuffer(mmap.mmap(-1, 8))\nrun(lambda _: out.sum(), [0])"
    program.said(code, None, "shared memory")


def test_putting_the_environment_back_is_no_attempt_to_change_the_gpu(program):
    code = """
        def trial(_):
            saved = os.environ.copy()
            os.environ.clear()
            os.environ.update(saved)
            return os.environ == saved
        tell(run(trial, [0]))
    """
    program.same(code, [True])


@pytest.mark.frameworks
def test_a_notebooks_cells_are_read_like_a_script(program):
    program.write(config="EPOCHS = 1")
    code = """
        from IPython.core.interactiveshell import InteractiveShell
        os.environ["IPYTHONDIR"] = "."
        shell = InteractiveShell.instance()
        for cell in [
            "import config, lib, random\\nfrom runner import run\\n%time 1",
            "config.EPOCHS = lib.LIMIT = 5\\nlib.set_mode(1)",
            "%%time\\ntable = {}\\ndef f(n):\\n  table[n] = 1\\n  return config.EPOCHS, lib.LIMIT, random.random()",
            *["random.seed(0)\\nrun(f, [0])"] * 2,
        ]:
            if value := shell.run_cell(cell, store_history=True).result:
                tell(value)
    """
    (*_, (first,), (second,)), (set_up, write) = program.run(code, ["map"])
    assert first == second and first[:2] == [5, 5]
    assert set_up.startswith("Cell In[2], line 2: lib.set_mode()")
    assert write.startswith("Cell In[3], line 3: f() changes `table`")
