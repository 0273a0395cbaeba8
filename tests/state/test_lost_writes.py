"""A change that a trial makes to its own copy is an error if someone would have read it, and otherwise nothing."""

import pytest

from loops import EVERY_WAY

# name: (code that defines f, the line to name, what the caller does afterwards)
LOST = {
    "the best so far": (
        "best = 9\ndef f(n):\n    global best\n    if n < best:\n        best = n",
        "best = n",
        "best",
    ),
    "updated": (
        "best = {'n': -1, 'k': 0}\ndef f(k):\n    if k > best['n']:\n        best.update({'n': k, 'k': k})",
        "best.update",
        "best",
    ),
    "compared through get": (
        "best = {}\ndef f(n):\n    if n > best.get('n', -1):\n        best['n'] = n",
        "best['n'] = n",
        "best",
    ),
    "after an early return": (
        "best = {'n': -1}\ndef f(n):\n    if n <= best['n']: return\n    best.clear(); best.update(n=n)",
        "best.clear",
        "best",
    ),
    "an objective's model": (
        "class Objective:\n    def __init__(self): self.net = None\n"
        "    def __call__(self, n):\n        self.net = [n]\n        return self.net[0]\nf = Objective()",
        "self.net = [n]",
        "f.net",
    ),
    "counted by update": ("seen = {'n': 0}\ndef f(n): seen.update(n=seen['n'] + 1)", "seen.update", ""),
    "only its length": ("table = {}\ndef f(n):\n    table[n] = 1", "table[n]", "len(table)"),
    "filled, despite a rerun": ("oof = [0, 0]\ndef f(n):\n    oof[n] = 1", "oof[n]", "f(0), oof"),
    "a counter": (
        "count = 0\ndef f(n):\n    global count\n    count += 1\n    return count",
        "count += 1",
        "",
    ),
    "a list": ("scores = []\ndef f(n):\n    scores.append(n)", "scores.append", "max(scores)"),
    "through a helper": (
        "log = {'a': []}\ndef note(n): log['a'].append(n)\ndef f(n): note(n)",
        "def note",
        "log",
    ),
    "a dict": ("table = {}\ndef f(n):\n    table[n] = 1\ndef show(): print(table)", "table[n]", "show()"),
    "an array": ("import numpy\noof = numpy.zeros(2)\ndef f(n):\n    oof[n] = 1", "oof[n]", "oof.mean()"),
    "under another name": (
        "import numpy\noof = numpy.zeros(2)\ndef f(n):\n    part = oof[n:]\n    part += 1",
        "part = oof",
        "oof.mean()",
    ),
    "by a library": ("import heapq\ntop = []\ndef f(n): heapq.heappush(top, n)", "heappush", "top[0]"),
    "handed to a helper": (
        "log = []\ndef note(to, n): to.append(n)\ndef f(n): note(log, n)",
        "def f",
        "len(log)",
    ),
    "a method": (
        "class Log:\n    def __init__(self): self.rows = []\n    def add(self, n): self.rows.append(n)\n"
        "log = Log()\ndef f(n): log.add(n)",
        "def add",
        "len(log.rows)",
    ),
    "an iterator": ("import itertools\nids = itertools.count()\ndef f(n): return next(ids)", "next(ids)", ""),
    "a closure": (
        "def make():\n    seen = set()\n    return seen, lambda n: seen.add(n)\nfound, f = make()",
        "seen.add",
        "len(found)",
    ),
    "an object's": (
        "class Objective:\n    def __call__(self, n):\n        self.last = n\nf = Objective()",
        "self.last = n",
        "f.last",
    ),
}
FOLDS = """
    import numpy
    oof = numpy.zeros(4)
    def fold(k):
        Path(f"ran{k}").touch()
        if k >= 0:
            oof[2 * k : 2 * k + 2] = 1
        return k
"""


@pytest.mark.parametrize("name", LOST)
def test_a_write_that_others_would_read_is_refused(program, name):
    code, line, afterwards = LOST[name]
    program.refused(f"{code}\nrun(f, [0, 1])\nprint({afterwards})", line, "own copy")


@pytest.mark.parametrize("name", [name for name in LOST if LOST[name][2] not in ("", "best")])
def test_a_write_that_nobody_reads_is_no_error(program, name):
    assert program.run(f"{LOST[name][0]}\nrun(f, [0, 1])", ["map"]) == ([], [])


# name: (code that defines f, what the caller does afterwards)
RENEWED = {
    "by running the best again": ("def f(n):\n    global model\n    model = [n]", "f(1)\ntell(model)"),
    "and shown by a function": (
        "rows = []\ndef f(n):\n    global rows\n    rows = []\n    rows.append(n)\ndef show(): tell(rows)",
        "f(1)\nshow()",
    ),
    "a column": (
        "import pandas\ndf = pandas.DataFrame({'a': [1]})\n"
        "def f(n):\n    df['b'] = df.a * n\n    return int(df.values.sum())",
        "len(df), f(1)\ntell(df['b'].tolist())",
    ),
    "on one line": ("def f(n):\n    global start\n    start = n", "start = [1]; tell(start)"),
    "by fitting it again": (
        "class Model:\n    def fit(self, n): self.weights = [n]\nmodel = Model()\ndef f(n): model.fit(n)",
        "model.fit(1)\ntell(model.weights)",
    ),
}


@pytest.mark.parametrize("name", RENEWED)
def test_what_the_caller_makes_anew_before_it_reads_is_no_error(program, name):
    code, afterwards = RENEWED[name]
    program.same(f"{code}\nrun(f, [2, 3])\n{afterwards}", [1])


def test_a_rerun_counts_inside_a_main_function(program):
    code = """
        rows = []
        def f(n):
            rows.clear()
            rows.append(n)
        def main():
            run(f, [2, 3])
            f(1)
            tell(rows)
        main()
    """
    program.same(code, [1])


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
    code = FOLDS + "    run(fold, [0, 1])\n    print(oof.mean())"
    program.refused(code, "oof[2", "`oof`", "may_differ=['oof']", ways=EVERY_WAY)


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
    code = (
        FOLDS
        + """
    for _ in range(2):
        try:
            isolate.map(fold, [-2, -1, 0, 1], n_jobs=1, directory="runs")
        except isolate.StateError as error:
            tell([isinstance(error, isolate.IsolateError), [t.value for t in error.results.trials if t.ok][:2]])
    tell(isolate.map(fold, [0, 1], may_differ=["oof"]))
    print(oof)
    """
    )
    assert script(code).finish() == [[True, [-2, -1]], [True, [-2, -1]], [0, 1]]


def test_a_write_to_an_argument_is_refused(program):
    code = "def f(n, out):\n    out.append(n)\nmine = []\nrun(f, [0], fixed={'out': mine})\nprint(mine)"
    program.refused(code, "out.append", "`out`")


def test_a_write_to_memory_that_only_a_fork_could_share_is_refused(program):
    code = "import mmap, numpy\nout = numpy.frombuffer(mmap.mmap(-1, 8))\nrun(lambda n: out.fill(n), [1])\nprint(out)"
    program.refused(code, "out.fill", "`out`")


def test_a_model_that_trials_fit_and_the_caller_uses_gets_a_warning(program):
    program.install(lib="class Model:\n    weights = None\n    def fit(self, n): self.weights = [n]")
    code = "import lib\nmodel = lib.Model()\nrun(lambda n: model.fit(n), [1, 2])\n"
    assert program.run(code, ["map"]) == ([], [])
    program.said(code + "print(model.weights)", None, "trains its own copy of `model`")


def test_a_captured_generator_is_refused_unless_the_trial_seeds_it_or_leaves_it_alone(program):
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
        run(careful, [0, 1]), run(careless, [0, 1])
    """
    program.refused(code, "def careless", "`rng`", "same numbers")


def test_writes_that_a_trial_makes_for_itself_are_no_error(program):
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
