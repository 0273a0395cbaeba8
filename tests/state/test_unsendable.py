"""When something cannot be sent, the error names the variable, the path to it, and the fix."""

import textwrap

import pytest

SETUP = """
import collections, functools, sqlite3, threading
lock = threading.Lock()
def body(x): Path("ran").touch()
"""

# name: (code that ends with the call, the path, words of the fix)
CASES = {
    "global": ("def f(x): return lock\nisolate.map(f, [1])", "f() -> global lock", "thread lock"),
    "through a helper": (
        "def helper(): return [lock for _ in 'a']\ndef f(x): return helper()\nisolate.map(f, [1])",
        "f() -> global helper -> global lock",
        "thread lock",
    ),
    "mutual recursion": (
        "def a(): return f(1)\ndef f(x): return a(), lock\nisolate.map(f, [1])",
        "f() -> global lock",
        "thread lock",
    ),
    "closure": (
        "def make(rows): return lambda x: next(rows)\nisolate.map(make(n for n in [1]), [1])",
        "<lambda>() -> variable rows",
        "Make a list",
    ),
    "default": (
        "def f(x, db=sqlite3.connect(':memory:')): pass\nisolate.map(f, [1])",
        "f() -> default of db",
        "initializer=",
    ),
    "containers": (
        "cfg = {'a': [0, collections.deque([lock])]}\ndef f(x): return cfg\nisolate.map(f, [1])",
        "f() -> global cfg['a'][1][0]",
        "thread lock",
    ),
    "end of a long list": (
        "rows = [*range(50_000), lock]\ndef f(x): return rows\nisolate.map(f, [1])",
        "f() -> global rows[50000]",
        "thread lock",
    ),
    "bound method": (
        """
        class Trainer:
            def fit(self, x): pass
        trainer = Trainer()
        trainer.me, trainer.log = trainer, open("log", "w")
        isolate.map(trainer.fit, [1])
        """,
        "fit() -> self.log",
        "file's path",
    ),
    "method of a class": (
        """
        class Net:
            def forward(self): return lock
        def f(x): return Net()
        isolate.map(f, [1])
        """,
        "f() -> global Net.forward -> global lock",
        "thread lock",
    ),
    "inherited slot": (
        """
        class Base: __slots__ = "guard"
        class Box(Base): __slots__ = ()
        box = Box()
        box.guard = lock
        isolate.map(lambda x: box, [1])
        """,
        "<lambda>() -> global box.guard",
        "thread lock",
    ),
    "not what __getstate__ drops": (
        """
        class Data:
            def __getstate__(self): return {"rows": self.rows}
        data = Data()
        data.guard, data.rows = lock, (n for n in [1])
        isolate.map(lambda x: data, [1])
        """,
        "<lambda>() -> global data.rows",
        "Make a list",
    ),
    "refuses, and is in a cycle": (
        """
        class Client:
            def __reduce__(self): raise RuntimeError("no copies")
        app = {"client": Client()}
        app["client"].app = app
        isolate.map(lambda x: app, [1])
        """,
        "<lambda>() -> global app['client']",
        "initializer=",
    ),
    "cached function": (
        "@functools.lru_cache\ndef load(): return lock\ndef f(x): return load()\nisolate.map(f, [1])",
        "f() -> global load.__wrapped__ -> global lock",
        "thread lock",
    ),
    "partial": (
        "def f(x, guard): pass\nisolate.map(functools.partial(f, guard=lock), [1])",
        "f().keywords['guard']",
        "thread lock",
    ),
    "fixed": ("isolate.map(lambda x, g: 0, [1], fixed={'g': lock})", "fixed['g']", "thread lock"),
    "last point": ("isolate.map(body, {'x': [1, 2, lock]})", "point 2['x']", "have the function create it"),
    "shared with children": (
        "import multiprocessing\nqueue = multiprocessing.SimpleQueue()\nisolate.map(lambda x: queue, [1])",
        "<lambda>() -> global queue",
        "Manager()",
    ),
    "initargs": (
        "isolate.map(body, [1], initializer=body, initargs=(lock,))",
        "initargs[0]",
        "have the initializer create it",
    ),
    "imap, at the call": ("isolate.imap(lambda x: lock, [1])", "<lambda>() -> global lock", "thread lock"),
    "launch": ("isolate.launch(body, lock, ranks=1)", "arguments[0]", "thread lock"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_error_has_the_variable_the_path_and_the_fix(script, tmp_path, name):
    code, path, fix = CASES[name]
    attempt = textwrap.indent(textwrap.dedent(code), "    ")
    run = script(f"{SETUP}try:\n{attempt}\nexcept isolate.SerializationError as error: tell(str(error))")
    [message] = run.finish()
    first, where, _, advice = message.splitlines()
    assert first.startswith(path.rpartition(" -> ")[2] + " (of type ")
    assert where == f"  Path: {path}"
    assert fix in advice
    assert not (tmp_path / "ran").exists()


def test_a_lazy_module_is_sent_by_name(script):
    assert script("""
        import types, json.decoder
        class Lazy(types.ModuleType): pass
        json.decoder.__class__, decoder = Lazy, json.decoder
        tell(isolate.map(lambda _: decoder.__name__, [0], devices="cpu"))
    """).finish() == [["json.decoder"]]


def test_a_librarys_wrapper_is_not_blamed_on_the_user(script, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "timing.py").write_text(
        "import threading\nLOCK = threading.Lock()\ndef timed(fn):\n    return lambda x: LOCK and fn(x)"
    )
    code = (
        "import timing\ntry: isolate.map(timing.timed(abs), [1])\nexcept Exception as error: tell(str(error))"
    )
    [message] = script(code, env={"PYTHONPATH": str(tmp_path / "site-packages")}).finish()
    assert "of timing cannot be sent" in message and "Fix: Apply that decorator" in message


def test_the_reason_belongs_to_the_variable_that_is_named(script):
    [message] = script("""
        import threading
        z_lock, a_rows = threading.Lock(), (n for n in [1])
        try: isolate.map(lambda x: (z_lock, a_rows), [1])
        except isolate.SerializationError as error: tell(str(error))
    """).finish()
    assert "global a_rows" in message
    assert "'generator'" in message
    assert "lock" not in message


@pytest.mark.parametrize("mode", ["r", "r+", "a", "rb"])
def test_an_open_file_is_refused_and_untouched(script, tmp_path, mode):
    (tmp_path / "data").write_text("precious")
    [message, moved] = script(f"""
        file = open("data", {mode!r})
        before = file.tell()
        try: isolate.map(lambda x: file.name, [1])
        except isolate.SerializationError as error: tell(str(error))
        tell(file.tell() - before)
    """).finish()
    assert message.startswith("global file ")
    assert moved == 0
    assert (tmp_path / "data").read_text() == "precious"


def test_a_very_deep_object_gets_a_short_error(script):
    [message] = script("""
        chain = []
        for _ in range(100_000): chain = [chain]
        try: isolate.map(lambda x: chain, [1])
        except isolate.SerializationError as error: tell(str(error))
    """).finish()
    assert message.startswith("global chain")
    assert "nested too deeply" in message
    assert len(message) < 1000


def test_a_deep_object_under_a_raised_recursion_limit_does_not_crash_the_caller(script):
    [message] = script("""
        sys.setrecursionlimit(10**6)
        chain = []
        for _ in range(100_000): chain = [chain]
        try: isolate.map(lambda x: chain is None, [1])
        except isolate.SerializationError as error: tell(str(error))
    """).finish()
    assert "nested too deeply" in message


def test_a_mapped_file_that_is_replaced_never_gives_the_other_files_data(script):
    [[first, last]] = script("""
        import numpy
        numpy.save("x.npy", numpy.ones(9)), numpy.save("new.npy", numpy.zeros(9))
        x, got = numpy.load("x.npy", mmap_mode="r"), []
        for trial in isolate.imap(lambda _: float(x.sum()), range(8), n_jobs=1):
            got.append(trial.value if trial.ok else str(trial.error))
            if trial.index == 0:
                os.replace("new.npy", "x.npy")
        assert 0 not in got
        tell([got[0], got[-1]])
    """).finish()
    assert first == 9 and "x.npy was replaced" in last


@pytest.mark.frameworks
def test_a_tensor_keeps_its_hooks(program):
    program("libraries/tensor_hooks").same([[0, 3]])


@pytest.mark.frameworks
def test_a_notebook_magic_is_named(script):
    (text,) = script("""
        from IPython.core.interactiveshell import InteractiveShell
        os.environ["IPYTHONDIR"] = "."
        cell = "import isolate\\ndef train(_):\\n    !ls\\nisolate.map(train, [0])"
        tell(str(InteractiveShell.instance().run_cell(cell).error_in_exec))
    """).finish()
    assert text.startswith("train() uses a notebook's !command or %magic")
