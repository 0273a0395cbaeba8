"""A recorded trial runs again when what it depends on has changed, and only then."""

import os
import signal
import sys
import textwrap

import pytest

import isolate
from isolate._cli.main import main
from isolate._store.status import status_of_folder
from support import wait_for

SWEEP = """
results = isolate.map(f, globals().get("GRID", {"i": [0]}), **{"directory": "runs", **globals().get("OPTIONS", {})})
ran = [trial.index for trial in results.trials if trial.history[-1].began > BEGAN]
tell([[value["a"] if isinstance(value, dict) else value for value in results], ran])
"""


@pytest.fixture
def project(script, tmp_path):
    """Write the files with `version` for each @, and run the sweep of `f`. Returns values, reruns and notices."""

    def run(code, files=None, version=1, env=None, after=""):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text.replace("@", str(version)))
        code = "BEGAN = time.time()\n" + textwrap.dedent(code).replace("@", str(version)).replace("§", "@")
        variables = {name: text.replace("@", str(version)) for name, text in (env or {}).items()}
        variables["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
        variables["PYTHONDONTWRITEBYTECODE"] = (
            "1"  # Python misses an edit of the same size in the same second
        )
        running = script(code + SWEEP + after, name="main.py", env=variables)
        [(values, ran)] = running.finish()
        return values, ran, running.stderr

    return run


def command(*words):
    return f"f = isolate.command({list(words)!r}, metrics={{'a': r'a (\\S+)'}})"


def needing(*case):
    return pytest.param(*case, marks=pytest.mark.frameworks)


READS = "import sys; print('a', open(sys.argv[1]).read())"
CHILD = """
import multiprocessing
def read(name): return int(open(name).read())
def f(i):
    with multiprocessing.get_context(%r).Pool(1) as pool: return pool.apply(read, ["x.txt"])
"""
EDITS = {  # the program, its files, and what the message must name
    "body": ("def f(i): return @", {}, "f()"),
    "helper": ("def helper(): return @\ndef f(i): return helper()", {}, "helper()"),
    "default": ("def f(i, k=@): return k", {}, "f()"),
    "closure": ("def make(depth): return lambda i: depth\nf = make(@)", {}, "depth"),
    "swapped lambdas": ("FS = [lambda: 1, lambda: 2][:: 3 - 2 * @]\ndef f(i): return FS[0]()", {}, "FS"),
    "method": ("class Net:\n  def go(self): return @\ndef f(i): return Net().go()", {}, "Net.go()"),
    "base class": ("class A: k = @\nclass B(A): pass\ndef f(i): return B().k", {}, "A.k"),
    "decorated": ("import functools\n§functools.cache\ndef g(): return @\ndef f(i): return g()", {}, "g has"),
    "partial": ("import functools\nf = functools.partial(lambda i, k: k, k=@)", {}, "k"),
    "field": ("import argparse\nargs = argparse.Namespace(k=@)\ndef f(i): return args.k", {}, "args.k"),
    "dataclass": ("import dataclasses as d\n§d.dataclass\nclass C: k: int = @\ndef f(i): return C().k", {}, "C."),
    "by text": ("def build_a(): return @\ndef f(i): return globals()['build_' + 'a']()", {}, "build_a()"),
    "named by a point": ("SMALL = @\nGRID = ['SMALL']\ndef f(name): return eval(name)", {}, "SMALL"),
    "a filled cache": (
        "import functools\n§functools.cache\ndef load(): return int(open('k').read())\nload()\ndef f(i): return load()",
        {"k": "@"},
        "load()",
    ),
    "an object's setting": (
        "class E:\n  def k(self): return self.depth\n  def train(self, i): return self.k()\n"
        "e = E()\ne.depth = @\nf = e.train",
        {},
        "self.depth",
    ),
    "the latest folder": (
        "os.makedirs('d/@', exist_ok=True)\nPath('d/@/k').write_text('@')\n"
        "def f(i): return int(open(f'd/{max(os.listdir(chr(100)))}/k').read())",
        {},
        "folders in d",
    ),
    "records": ("ROWS = [{'k': 1}] * 999 + [{'k': @}]\ndef f(i): return ROWS[-1]['k']", {}, "ROWS"),
    "gaps": ("import numpy\nX = numpy.ones((300, 900))[:, ::2]\nX[-1, -1] = @\ndef f(i): return X.max()", {}, "X"),
    "table": (
        "import pandas\nT = pandas.DataFrame({'t': ['a'] * 20000 + ['@']}, dtype='string')\n"
        "def f(i): return int(T.t.iloc[-1])",
        {},
        "T",
    ),
    "fixed": ("OPTIONS = dict(fixed={'scale': @})\ndef f(i, scale): return scale", {}, "scale"),
    "env": ("OPTIONS = dict(env={'K': '@'})\ndef f(i): return int(os.environ['K'])", {}, "env="),
    "initializer": (
        "def begin(): os.environ['K'] = '@'\nOPTIONS = dict(initializer=begin)\ndef f(i): return int(os.getenv('K'))",
        {},
        "begin()",
    ),
    "code in a point": (
        "import numpy\nX = numpy.full(5000, @)\ndef g(): return int(X[0])\nGRID = [g]\ndef f(g): return g()",
        {},
        "X",
    ),
    "assigned to a module": ("import config\nconfig.K = @\nfrom model import f", {
        "config.py": "K = 0", "model.py": "def f(i):\n  import config\n  return config.K"}, "config.K"),
    "assigned to a library": ("import string\nstring.digits = '@'\ndef f(i): return int(string.digits)", {}, "digits"),
    "module": ("from model import f", {"model.py": "def f(i): return @"}, "model.py"),
    "module of a module": ("import a\ndef f(i): return a.g()", {
        "a.py": "def g():\n  import p.b\n  return p.b.K", "p/b.py": "K = @"}, "b.py"),
    "file at import": ("from a import f", {
        "a.py": "K = int(open('k').read())\ndef f(i): return K", "k": "@"}, "a.K and k"),
    "pathlib": ("def f(i): return int(Path('conf/k.yaml').read_text())", {"conf/k.yaml": "@"}, "k.yaml"),
    "executed": ("def f(i):\n  exec(open('c.py').read(), v := {})\n  return v['k']", {"c.py": "k = @"}, "c.py"),
    "after chdir": ("def f(i):\n  os.chdir('d')\n  return int(open('k').read())", {"d/k": "@"}, "k"),
    "forked child": (CHILD % "fork", {"x.txt": "@"}, "x.txt"),
    "spawned child": (CHILD % "spawn", {"x.txt": "@"}, "x.txt"),
    "subprocess": (
        "import subprocess\ndef f(i): return int(subprocess.check_output(['cat', 'x.txt']))", {"x.txt": "@"}, "x.txt"),
    "named for C": (
        "import ctypes\nGRID = ['x.txt']\ndef f(p): return int(os.read(ctypes.CDLL(None).open(p.encode(), 0), 9))",
        {"x.txt": "@"},
        "x.txt",
    ),
    "mapped": (
        "import numpy\nX = numpy.memmap('x.bin', 'u1')\ndef f(i): return int(X[0]) - 48", {"x.bin": "@"}, "x.bin"),
    "database": (
        "import sqlite3\nsqlite3.connect('x.db').execute('PRAGMA user_version = @' * (not os.path.exists('@')))\n"
        "Path('@').touch()\ndef f(i): return sqlite3.connect('x.db').execute('PRAGMA user_version').fetchone()[0]",
        {},
        "x.db",
    ),
    "the first file of a class": (
        "import glob\nPath('d/@/a.txt').write_text('1')\n"
        "def f(i): return sum(int(open(p).read()) for p in glob.glob('d/*/*.txt'))",
        {"d/1/readme": "", "d/2/readme": ""},
        "d/2/*.txt",
    ),
    "one more file": (
        "Path('d/@.csv').write_text('1')\ndef f(i): return sum(int(p.read_text()) for p in Path('d').glob('*.csv'))",
        {"d/readme": ""},
        "d/*.csv",
    ),
    "past the bound": (
        "for n in range(1100): Path(f'd/{n}.x').write_text('x' * (@ if n == 1099 else 1))\n"
        "def f(i): return max(len(open(f'd/{n}.x').read()) for n in range(1100))",
        {"d/readme": ""},
        "d/*.x",
    ),
    "a file that was not there": (
        "if @ == 2: Path('local').write_text('2')\n"
        "def f(i):\n  try: return int(open('local').read())\n  except OSError: return 1",
        {},
        "local",
    ),
    "words": (command("python", "t.py", "@", "{i}"), {"t.py": "import sys; print('a', sys.argv[1])"}, "the command"),
    "script's module": (command("python", "t.py", "{i}"), {
        "t.py": "import m; print('a', m.K)", "m.py": "K = @"}, "m.py"),
    "script's config": (command("python", "t.py", "{i}"), {"t.py": "print('a', open('k').read())", "k": "@"}, "k"),
    "shell script": (command("bash", "run.sh", "{i}"), {"run.sh": "echo a @"}, "run.sh"),
    # -B: Python trusts its bytecode after an edit of the same size in the same second.
    "behind a shell script": (command("bash", "run.sh", "{i}"), {
        "run.sh": "cd sub && python -B t.py",
        "sub/t.py": "from m import K; print('a', K)", "sub/m.py": "K = @"}, "m.py"),
    "flag of a program": (command("bash", "-c", "echo a $(cat ${1#*=})", "{i}", "--config=k.txt"), {
        "k.txt": "@"}, "k.txt"),
}  # fmt: skip
FRAMEWORKS_EDITS = {
    "default dtype": (
        "import torch\ntorch.set_default_dtype([0, torch.float32, torch.float64][@])\n"
        "def f(i): return torch.ones(1).element_size() // 4",
        {},
        "dtype",
    ),
    "hdf5": (
        "import h5py\nif not os.path.exists('@'):\n  with h5py.File('x.h5', 'w') as h: h['k'] = @\nPath('@').touch()\n"
        "def f(i): return int(h5py.File('x.h5')['k'][()])",
        {},
        "x.h5",
    ),
    "parquet": (
        "import pyarrow, pyarrow.parquet as pq\npq.write_table(pyarrow.table({'k': [@]}), 'x.parquet')\n"
        "def f(i): return pq.read_table('x.parquet')['k'][0].as_py()",
        {},
        "x.parquet",
    ),
}


@pytest.mark.parametrize("case", [*EDITS, *map(needing, FRAMEWORKS_EDITS)])
def test_an_edit_runs_the_trial_again_and_is_named(project, case):
    code, files, name = (EDITS | FRAMEWORKS_EDITS)[case]
    assert project(code, files)[:2] == ([1], [0])
    values, ran, said = project(code, files)
    assert (values, ran) == ([1], []) and "changed" not in said
    values, ran, said = project(code, files, version=2)
    assert (values, ran) == ([2], [0]) and name in said.partition("changed, so 1 of 1 trial runs again")[0]


@pytest.mark.parametrize("case", ["module of a module", "spawned child", "script's config"])
def test_files_are_observed_on_the_portable_path(project, case):
    code, files, _ = EDITS[case]
    runs = [project(code, files, version, {"ISOLATE_PORTABLE": "1"})[:2] for version in (1, 1, 2)]
    assert runs == [([1], [0]), ([1], []), ([2], [0])]


def test_a_variable_that_the_code_names_is_an_input_and_others_are_not(project):
    code = "def f(i): return int(os.getenv('DEPTH')) + 0 * len({**os.environ}) + 0 * len(os.environ['SLURM_JOB_ID'])"
    assert project(code, env={"DEPTH": "1", "SLURM_JOB_ID": "1", "OTHER": "1"})[0] == [1]
    assert project(code, env={"DEPTH": "1", "SLURM_JOB_ID": "2", "OTHER": "2"})[1] == []
    values, _, said = project(code, env={"DEPTH": "2", "SLURM_JOB_ID": "2"})
    assert values == [2] and "the variable DEPTH has changed" in said


@pytest.mark.parametrize(
    "seeding", ["random.seed(@)", "SEED = @\ndef fix(): random.seed(SEED)\nfix()", "OPTIONS = dict(seed=@)"]
)
def test_another_seed_gives_other_numbers(project, seeding):
    code = f"import random\n{seeding}\ndef f(i): return random.random()"
    first, again, other = (project(code, version=version) for version in (1, 1, 2))
    assert again[:2] == (first[0], []) and other[0] != first[0] and "seed" in other[2]


HARMLESS = {  # each gives 1, whatever @ is
    "comments and docstrings": (
        "exec(compile('\\n' * @ + 'def f(i):\\n  \"@\"\\n' + '  #\\n' * @ "
        "+ '  class C: \"@\"\\n  return 1', 'cell', 'exec'))",
        {},
    ),
    "a module's comments": ("from m import f", {"m.py": "'''@'''\n# @\ndef f(i):\n  '@'\n  return 1"}),
    "a script's comments": (command("python", "t.py", "{i}"), {"t.py": "print('a', 1)  # @"}),
    "what it does not read": (
        "import argparse\nargs, cfg = argparse.Namespace(k=1, n=@), {'k': 1, 'n': @}\nclass C: k, n = 1, @\n"
        "def plot(): return @\ndef f(i):\n  args.n = 0\n  return args.k * cfg['k'] * C.k",
        {},
    ),
    "a module that it does not import": ("import plots\nplots.K\ndef f(i): return 1", {"plots.py": "K = @"}),
    "the rest of its object": (
        "class E:\n  def plot(self): return @\n  def __call__(self, i): return self.k\n"
        "f = E()\nf.k, f.began = 1, time.time()",
        {},
    ),
    "a shell script's comment": (command("bash", "run.sh", "{i}"), {"run.sh": "# @\necho a 1"}),
    "options": ("OPTIONS = dict(n_jobs=@, retries=@, trial_timeout=@00)\ndef f(i): return 1", {}),
    "a tally": (
        "def f(i):\n  n = int(open('n').read())\n  with open('n', 'w') as file: file.write(str(n + 1))\n  return 1",
        {"n": "@0"},
    ),
    "a log that is named": (command("bash", "-c", "echo a 1 | tee -a $1", "{i}", "out.log"), {"out.log": ""}),
    "an output that the script names": (
        "import argparse\nOPTIONS = dict(fixed={'args': argparse.Namespace(out='out.csv')})\ndef f(i, args): return 1",
        {"out.csv": "@"},
    ),
    "an output map": (
        "import numpy\nOUT = numpy.memmap('out', 'u1')\ndef f(i):\n  OUT[0] += 1\n  OUT.flush()\n  return 1",
        {},
    ),
    "a traceback's lines": ("import traceback\ndef f(i):\n  traceback.format_stack()\n  return 1\nlater = @", {}),
    "a copy of the script": (
        "import shutil\ndef f(i):\n  shutil.copy(__file__, isolate.current().directory)\n  return 1\nlater = @", {}),
    "things of one run": (
        "import logging, multiprocessing, numpy\nlog, rng = logging.getLogger('x'), numpy.random.default_rng()\n"
        "done = multiprocessing.Manager().Queue()\nNAMES = {'a', 'b', 'c', frozenset('de')}\n"
        "OPTIONS = {'may_differ': ['rng']}\n"
        "def f(i):\n  log.info(rng.random()); done.put(len(NAMES)); return 1",
        {},
    ),
    "a module's machinery": ("from m import f", {"m.py": (
        "import threading, rich.console\nLOCK, CONSOLE = threading.Lock(), rich.console.Console()\n"
        "def f(i):\n  with LOCK: CONSOLE.print(i)\n  return 1")}),
    "a cache in the home folder": (
        "OPTIONS = dict(env={'HOME': os.path.abspath('home')})\n"
        "def f(i): return len(open(os.path.expanduser('~/.cache/k')).read())",
        {"home/.cache/k": "@"},
    ),
    "other files beside its own": (
        "Path('d/@.png').touch()\ndef f(i): return sum(int(p.read_text()) for p in Path('d').glob('*.csv'))",
        {"d/a.csv": "1"},
    ),
}  # fmt: skip
FRAMEWORKS_HARMLESS = {
    "its own checkpoint": (
        "import torch\ndef f(i):\n  old = torch.load('last.pt')\n  torch.save(old + 1, 'last.pt')\n  return 1\n"
        "torch.save(@, 'last.pt')",
        {},
    ),
    "a tracker's runs": (
        "import mlflow\nos.environ['MLFLOW_ALLOW_FILE_STORE'] = 'true'\nmlflow.set_tracking_uri('file:mlruns')\n"
        "mlflow.set_experiment('e@')\nmlflow.start_run()\n"
        "def f(i):\n  with mlflow.start_run(nested=True): mlflow.log_metric('k', 1)\n  return 1",
        {},
    ),
}


@pytest.mark.parametrize("case", [*HARMLESS, *map(needing, FRAMEWORKS_HARMLESS)])
def test_what_cannot_change_a_result_runs_nothing_again(project, tmp_path, case):
    code, files = (HARMLESS | FRAMEWORKS_HARMLESS)[case]
    (tmp_path / "out").write_text("0")
    offline = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    assert project(code, files, env=offline)[:2] == ([1], [0])
    values, ran, said = project(code, {name: text for name, text in files.items() if "@" in text}, 2, offline)
    assert (values, ran) == ([1], []), said


def test_a_project_that_is_moved_resumes_and_is_checked_where_it_is(script, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/model.py").write_text("def f(i): return int(open('k').read())")
    (tmp_path / "a/k").write_text("1")
    code = "os.chdir(sys.path[0])\nBEGAN = time.time()\nfrom model import f" + SWEEP
    assert script(code, name="a/main.py").finish() == [[[1], [0]]]
    (tmp_path / "a").rename(tmp_path / "b")
    assert script(code, name="b/main.py").finish() == [[[1], []]]
    (tmp_path / "b/k").write_text("2")
    assert script(code, name="b/main.py").finish() == [[[2], [0]]]


def test_a_trial_that_reads_anothers_cache_depends_on_what_that_was_made_from(project, tmp_path):
    code = """
        GRID, OPTIONS = [0, 1], dict(n_jobs=1)
        def f(i):
            if not os.path.exists("features"):
                Path("features").write_text(open("raw").read())
            return int(open("features").read())
    """
    assert project(code, {"raw": "@"})[:2] == ([1, 1], [0, 1])
    (tmp_path / "features").unlink()
    assert project(code)[:2] == ([1, 1], [])
    assert project(code, {"raw": "@"}, version=2)[:2] == ([2, 2], [0, 1])
    assert project(code)[:2] == ([2, 2], [])


def test_the_module_that_starts_the_sweep_counts_as_the_script_does(script, tmp_path):
    def run(k, grid):
        code = f"import isolate\ndef f(i): return {k}\ndef main(): return isolate.map(f, {grid}, directory='runs')"
        (tmp_path / "cli.py").write_text(code)
        running = script("import cli\ntell(cli.main())", env={"PYTHONDONTWRITEBYTECODE": "1"})
        return running.finish()[0], "changed" in running.stderr

    assert [run(1, [0]), run(1, [0, 1]), run(2, [0])] == [([1], False), ([1, 1], False), ([2], True)]


def test_undoing_an_edit_runs_a_trial_again_if_its_file_was_overwritten(project, tmp_path):
    code = "def f(i): return Path('model').write_text('@')"
    assert [project(code, version=version)[1] for version in (1, 2, 1, 1)] == [[0], [0], [0], []]
    assert (tmp_path / "model").read_text() == "1"


def test_a_shell_scripts_setting_is_an_input(project):
    code, files = command("bash", "run.sh", "{i}"), {"run.sh": "echo a ${EPOCHS:-9}"}
    assert [project(code, files, version, {"EPOCHS": "@"})[0] for version in (1, 2)] == [[1], [2]]


def test_a_reused_process_passes_on_what_it_still_holds(project):
    code = """
        import functools
        GRID, OPTIONS = [0, 1], dict(n_jobs=1, reuse=True)
        load = functools.cache(lambda: int(open("k").read()))
        def f(i): return load()
    """
    assert [project(code, {"k": "@"}, version)[:2] for version in (1, 1, 2)] == [
        ([1, 1], [0, 1]),
        ([1, 1], []),
        ([2, 2], [0, 1]),
    ]


def test_a_file_that_is_edited_while_trials_run_is_a_change(script, tmp_path):
    code = """
        def f(i):
            if i == 1 and not Path("edited").exists():
                meet(2)
                wait_for(Path("edited").exists)
            k = int(open("k").read())
            if i == 0 and not Path("edited").exists():
                meet(2)
                wait_for(Path("edited").exists)
            return k
        tell(isolate.map(f, [0, 1], directory="runs", n_jobs=2, devices="cpu"))
    """
    (tmp_path / "k").write_text("1")
    run = script(code)
    wait_for(lambda: len(list(tmp_path.glob("meet.*"))) == 2)
    (tmp_path / "k").write_text("22")
    (tmp_path / "edited").touch()
    assert run.finish() == [[1, 22]] and script(code).finish() == [[22, 22]]
    (tmp_path / "k").write_text("3")
    assert script(code).finish() == [[3, 3]]


# Counts its epochs in a checkpoint, each worth K. It waits at the point that a file `hold-X` names.
STEPS = """
K = %d
def train(x):
    last = isolate.current().directory / "last"
    done = json.loads(last.read_text()) if last.exists() else []
    while len(done) < 2:
        last.write_text(json.dumps(done := [*done, K]))
        if Path(f"hold-{x}").exists():
            Path("held").touch()
            time.sleep(600)
    return done
"""
STEPS_SWEEP = """
results = isolate.map(train, [0, 1, 2], n_jobs=1, %s)
tell([results, [trial.outdated for trial in results.trials]])
"""


@pytest.fixture
def steps(script, tmp_path):
    def run(k, options='directory="runs"', stop_at=None, by=signal.SIGINT, call=STEPS_SWEEP):
        (hold := tmp_path / f"hold-{stop_at}").touch()
        running = script(STEPS % k + call % options)
        if stop_at is None:
            return *running.finish()[0], running.stderr
        wait_for((tmp_path / "held").exists)
        (tmp_path / "held").unlink()
        running.process.send_signal(by)
        running.finish(-by)
        hold.unlink()

    return run


def test_ctrl_c_and_keep_cost_only_what_has_run_again_and_undoing_the_edit_costs_nothing(
    steps, tmp_path, capsys
):
    steps(1)
    steps(2, stop_at=1)
    with pytest.warns(isolate.IsolateWarning, match="other code or inputs.*: 2.$"):
        loaded = isolate.load(tmp_path / "runs")
    assert [(t.value, t.outdated) for t in loaded.trials] == [([2, 2], False), (None, False), ([1, 1], True)]
    values, outdated, said = steps(2, 'directory="runs", on_change="keep"')
    assert (values, outdated) == ([[2, 2], [1, 1], [1, 1]], [False, True, True]) and "K has changed" in said

    everything = isolate.load(tmp_path / "runs", replaced=True)
    assert [(t.params, t.value, t.outdated) for t in everything.trials[3:]] == [
        (1, None, False),
        (0, [1, 1], True),
    ]
    assert len({trial.directory for trial in everything.trials}) == 5
    assert "3 outdated" in repr(everything) and everything._repr_html_().count("outdated") == 4
    assert everything.to_pandas().outdated.tolist() == [False, True, True, False, True]
    assert main(["status", str(tmp_path / "runs")]) == 0 and "3 ok, 2 outdated" in capsys.readouterr().out

    values, outdated, said = steps(1)
    assert (values, outdated) == ([[1, 1]] * 3, [False] * 3) and "Skipped 3 of 3" in said
    values, outdated, said = steps(2)
    assert values == [[2, 2]] * 3 and "K has changed, so 1 of 3 trials runs again" in said


@pytest.mark.parametrize("by", [signal.SIGINT, signal.SIGKILL])
def test_a_checkpoint_of_other_code_is_used_only_on_request_and_its_result_stays_marked(steps, tmp_path, by):
    steps(1, stop_at=0, by=by)
    keep = 'directory="runs", on_change="keep"'
    assert steps(2, keep)[:2] == steps(2, keep)[:2] == ([[1, 2], [2, 2], [2, 2]], [True, False, False])
    assert [trial["outdated"] for trial in status_of_folder(tmp_path / "runs")["trials"]] == [
        True,
        False,
        False,
    ]
    assert steps(2)[:2] == ([[2, 2]] * 3, [False] * 3)


def test_a_killed_trial_knows_the_files_that_it_had_read(script, tmp_path):
    code = """
        def train(_):
            last, k = isolate.current().directory / "last", open("k").read()
            if not last.exists():
                last.write_text(k)
                isolate.report(saved=1)
                wait_for(lambda: k == "2", 600)
            return last.read_text()
        tell(isolate.map(train, [0], directory="runs"))
    """
    (tmp_path / "k").write_text("1")
    run = script(code)
    wait_for(lambda: list(tmp_path.glob("runs/*/last")) and isolate.load(tmp_path / "runs").trials[0].reports)
    run.process.kill()
    run.finish(-signal.SIGKILL)
    (tmp_path / "k").write_text("2")
    assert script(code).finish() == [["2"]]


POOL = "with isolate.Pool(%s) as pool: tell([pool.submit(train, 0).result()])"
STUDY = """
import optuna
study = optuna.create_study(
    storage="sqlite:///study.db", sampler=optuna.samplers.GridSampler({"x": [0]}), study_name="s", load_if_exists=True
)
isolate.optimize(study, lambda trial: int("{}{}".format(*train(trial.suggest_int("x", 0, 0)))), 1, %s)
tell([list(divmod(int(study.best_value), 10))])
"""


@pytest.mark.parametrize("call", [POOL, STUDY], ids=["Pool", "optimize"])
@pytest.mark.parametrize(("on_change", "expected"), [("rerun", [2, 2]), ("keep", [1, 2])])
def test_other_entry_points_go_on_from_other_code_only_on_request(steps, call, on_change, expected):
    steps(1, stop_at=0, by=signal.SIGKILL, call=call)
    value, said = steps(2, f'directory="runs", on_change="{on_change}"', call=call)
    assert value == expected and "K has changed" in said


def test_a_resume_file_does_as_a_folder_does(steps, tmp_path):
    steps(1, 'resume="sweep.db", seed=3')
    assert steps(2, 'resume="sweep.db", seed=3, on_change="keep"')[:2] == ([[1, 1]] * 3, [True] * 3)
    assert steps(2, 'resume="sweep.db", seed=3')[:2] == ([[2, 2]] * 3, [False] * 3)
    assert isolate.load(tmp_path / "sweep.db", replaced=True) == [[2, 2]] * 3 + [[1, 1]] * 3
    assert [path.name for path in tmp_path.glob("sweep*")] == ["sweep.db"]


def test_the_change_is_named_before_a_trial_starts_whatever_the_filters(script):
    code = """
        import warnings
        warnings.simplefilter("ignore")
        def train(x): print("training", file=sys.stderr); return %d
        tell(sorted(t.value for t in isolate.imap(train, iter(%s), directory="runs", progress=False)))
    """
    script(code % (1, [0, 1])).finish()
    run = script(code % (2, [5, 0, 1]))
    assert run.finish() == [[2, 2, 2]]
    assert run.stderr.startswith("isolate: train() has changed, so up to 2 trials run again")
    assert run.stderr.count("changed") == 1


def test_a_trials_seed_is_in_the_results_and_in_the_record(tmp_path):
    results = isolate.map(lambda _: isolate.current().seed, [0, 1], seed=5, directory=tmp_path, devices="cpu")
    recorded = [trial["seed"] for trial in status_of_folder(tmp_path)["trials"]]
    assert (
        [t.seed for t in results.trials]
        == [t.seed for t in isolate.load(tmp_path).trials]
        == recorded
        == results
    )
    assert isolate.map(abs, [0], devices="cpu").trials[0].seed is None


def test_a_corrected_metric_is_read_from_the_logs(script, tmp_path):
    (tmp_path / "t.py").write_text(
        "import isolate, sys\nopen('ran', 'a').write('x')\nisolate.report(own=7)\n"
        "for epoch in (1, 2): print(f'loss {epoch}, val {epoch * int(sys.argv[1])}')"
    )
    code = """
        train = isolate.command([sys.executable, "t.py", "{k}"], metrics=%r)
        results = isolate.map(train, {"k": [10, 20]}, directory="runs")
        assert isolate.load("runs") == results
        tell([results, [report.get("val") for report in results.trials[0].reports], len(open("ran").read())])
    """
    script(code % {"loss": r"loss (\d+)", "val": r"valid (\d+)"}).finish()
    right = [[{"own": 7, "val": 20}, {"own": 7, "val": 40}]]
    [(values, curve, runs)] = script(code % {"val": r"val (\d+)"}).finish()
    assert ([values], list(filter(None, curve)), runs) == (right, [10, 20], 2)
    next(tmp_path.glob("runs/k-10*/trial.log")).unlink()
    [(values, _, runs)] = script(code % {"v": r"val (\d+)"}).finish()
    assert (values, runs) == ([{"own": 7, "v": 20}, {"own": 7, "v": 40}], 3)
