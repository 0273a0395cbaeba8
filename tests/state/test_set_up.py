"""What the caller has set up reaches its trials, or is named with its file, line and fix."""

import pytest

from loops import EVERY_WAY

LIBRARY = """
    import os, time
    _STATE, _STARTED = {}, time.time()
    def set_mode(mode): _STATE["mode"] = mode
    def turn(mode):
        global _turned
        _turned = mode
    def register(cls): _STATE["mode"] = cls.__name__; return cls
    def init(): _STATE["mode"] = "open"
    class config_context:
        def __init__(self, **options): self.options = options
        def __enter__(self): _STATE.update(self.options)
        def __exit__(self, *_): _STATE.clear()
    def set_mask(mask): os.umask(mask)
    def parse(text): return text
    def set_label(graph, label): graph["label"] = label
    def mode(): return _STATE.get("mode", globals().get("_turned"))
"""
USES = "\ntell(run(lambda _: lib.mode(), [0, 1]))"


@pytest.fixture(autouse=True)
def _library(program):
    program.install(lib=LIBRARY, unused=LIBRARY)


def test_a_packages_set_up_is_carried_by_every_entry_point(program):
    program.same(f"import lib\nlib.set_mode('fast'){USES}", ["fast"] * 2, EVERY_WAY)


@pytest.mark.parametrize(
    ("code", "mode"),
    [
        ("from lib import set_mode as choose\nchoose('fast')", "fast"),
        ("lib.turn('left')", "left"),
        ("@lib.register\nclass Net: pass", "Net"),
        ("handle = lib.init()", "open"),
        ("def prepare():\n    import lib as other\n    other.set_mode(1)\nprepare()", 1),
        ("import boot\nboot.VERSION", 2),
    ],
)
def test_other_spellings_of_set_up(program, code, mode):
    program.write(boot="import lib\nlib.set_mode(2)\nVERSION = 1")
    program.same(f"import lib\n{code}{USES}", [mode] * 2)


def test_a_registry_that_the_users_modules_fill_need_not_be_sent(program):
    program.install(
        config="""
            import threading
            _KNOWN, _BOUND = {}, {}
            def configurable(fn):
                _KNOWN[fn.__name__] = threading.Lock()
                return fn
            def parse_config(name, value):
                _KNOWN.setdefault(name)
                _BOUND[name] = value
            def query(name): return _BOUND[name]
        """
    )
    program.write(net="import config\n@config.configurable\ndef width(_): return config.query('width')")
    program.same("import config, net\nconfig.parse_config('width', 7)\ntell(run(net.width, [0]))", [7])


def test_a_block_of_settings_holds_only_around_the_sweep(program):
    code = """
        import lib
        with lib.config_context(mode=1):
            pass
        after = run(lambda _: lib.mode(), [0])
        with lib.config_context(mode=2):
            tell(after + run(lambda _: lib.mode(), [0]))
    """
    program.same(code, [None, 2])


@pytest.mark.parametrize("line", ["lib.LOCK = threading.Lock()", "lib.set_mode(threading.Lock())"])
def test_set_up_that_cannot_be_sent_is_refused_unless_it_may_differ(program, line):
    code = f"import lib, threading\n{line}\nrun(lambda _: lib.parse(1), [0]"
    program.refused(f"{code})", line, "initializer=", "may_differ=['lib']")
    assert program.run(f"{code}, may_differ=['lib'])", ["map"]) == ([], [])


@pytest.mark.parametrize(
    "quiet", ["", "warnings.filterwarnings('ignore')", "warnings.simplefilter('ignore')"]
)
def test_set_up_that_leaves_no_trace_gets_a_warning_that_survives_a_blanket_filter(program, quiet):
    program.said(f"import lib, warnings\n{quiet}\nlib.set_mask(0){USES}", "lib.set_mask", "lib.set_mask()")


def test_a_filter_that_names_isolates_warnings_hides_them(program):
    quiet = "warnings.filterwarnings('ignore', category=isolate.IsolateWarning)"
    assert program.run(f"import lib, warnings\n{quiet}\nlib.set_mask(0){USES}", ["map"])[1] == []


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
    assert program.run(f"import lib\n{code}".replace("set_mode(1)", "set_mask(0)"), ["map"])[1] == []


def test_a_callbacks_change_to_what_the_objective_reads_is_refused(program):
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
    code = code.replace("isolate.optimize(", 'os.environ["WAYS"] == "loop" or isolate.optimize(')
    program.refused(code, "def objective", "reads `limit`")


def test_a_modules_value_that_cannot_be_sent_is_refused_only_if_trials_miss_it(program):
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
    program.refused(code + "run(lambda _: bool(store.db), [0, 1])", None, "store.db cannot be sent")


def test_a_modules_list_never_arrives_empty(program):
    program.write(store="ITEMS = []\ndef count(_): return len(ITEMS)")
    code = "import store, threading\nstore.ITEMS.extend([1, threading.Lock()])\nrun(store.count, [0])"
    program.refused(code, None, "store.ITEMS cannot be sent", ways=["map", "pool", "optimize"])


def test_an_import_that_works_only_once_is_explained(program):
    program.write(once="import sqlite3\nsqlite3.connect('db').execute('create table t (a)')\ndef f(n): pass")
    code = "import once\ntell(str(run(once.f, [0], on_error='keep')[0]))"
    assert "Each trial imports once again. Fix:" in program.run(code, ["map"])[0][0]


def test_an_edit_without_a_reload_changes_nothing_as_in_a_loop(program):
    code = """
        Path("model.py").write_text("SIZE = 1\\ndef size(): return SIZE")
        import model
        before = run(lambda _: model.size(), [0])
        Path("model.py").write_text("SIZE = 22\\ndef size(): return SIZE + 1")
        tell(before + run(lambda _: model.size(), [0]))
    """
    program.same(code, [1, 1], env={"PYTHONDONTWRITEBYTECODE": "1"})


def test_an_edit_whose_old_text_is_gone_is_refused(program):
    code = """
        Path("model.py").write_text("def size(): return 1")
        import model
        Path("model.py").write_text("def size(): return 22")
        run(lambda _: model.size(), [0])
    """
    program.refused(code, None, "model.py was edited", "reload", env={"PYTHONDONTWRITEBYTECODE": "1"})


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


NOTEBOOK = """
        from IPython.core.interactiveshell import InteractiveShell
        os.environ["IPYTHONDIR"] = "."
        shell = InteractiveShell.instance()
        def cell(text):
            outcome = shell.run_cell(text, store_history=True)
            return str(outcome.error_in_exec) if outcome.error_in_exec else outcome.result
        cell("import config, lib, random\\nfrom runner import run\\n%time 1")
"""


@pytest.mark.frameworks
def test_a_notebooks_cells_are_read_like_a_script_and_any_global_may_be_read_later(program):
    program.write(config="EPOCHS = 1")
    code = """
        cell("config.EPOCHS = lib.LIMIT = 5\\nlib.set_mode(1)")
        cell("def f(n): return config.EPOCHS, lib.LIMIT, lib.mode(), random.random()")
        cell("%%time\\ntable = {}\\ndef g(n):\\n  table[n] = 1")
        values = [cell(text) for text in ["random.seed(0)\\nrun(f, [0])"] * 2 + ["run(g, [0])"]]
        print()
        tell(values)
    """
    [[[first], [second], error]], said = program.run(NOTEBOOK + code, ["map"])
    assert first == second and first[:3] == [5, 5, 1] and not said
    assert error.startswith("Cell In[4], line 3: g() changes `table`")


@pytest.mark.frameworks
@pytest.mark.parametrize(("mode", "expected"), [(2, "[22]"), (0, "config.py was edited")])
def test_an_edit_counts_under_autoreload_and_is_refused_without(program, mode, expected):
    program.write(config="def size(): return 1")
    code = f"""
        cell("%load_ext autoreload\\n%autoreload {mode}")
        assert cell("run(lambda _: config.size(), [0])") == [1]
        Path("config.py").write_text("def size(): return 22")
        os.utime("config.py", (time.time() + 2,) * 2)
        value = cell("run(lambda _: config.size(), [0])")
        print()
        tell(str(value))
    """
    [value], said = program.run(NOTEBOOK + code, ["map"])
    assert expected in value and not said
