"""The template: what it preloads, and that preloading never changes a result."""

import mmap
import re
import textwrap
from pathlib import Path

import pytest

from isolate._workers.child import hugepages


@pytest.fixture
def install(tmp_path):
    """Install modules that record which process imported them. Returns the variables that find them."""
    site = tmp_path / "site-packages"
    site.mkdir()

    def add(**modules):
        for name, code in modules.items():
            (site / f"{name}.py").write_text(f"import os\nIMPORTER = os.getpid()\n{textwrap.dedent(code)}")
        return {"PYTHONPATH": str(site)}

    return add


PRELOADED = """
def preloaded(module): return module.IMPORTER != os.getpid()
def run(fn, points, **options): return isolate.map(fn, points, **{"devices": "cpu", "n_jobs": 1, **options})
"""


@pytest.fixture
def run(script):
    return lambda code, **settings: script(PRELOADED + textwrap.dedent(code), **settings).finish()


def test_imports_are_preloaded_or_learned(run, install, tmp_path):
    (tmp_path / "mine.py").write_text("import os\nIMPORTER = os.getpid()")
    code = """
        import top, mine
        def trial(_):
            import leading
            time.time()
            import late
            return [preloaded(module) for module in (top, leading, late, mine)]
        tell(run(trial, range(2)) + run(trial, [0]) + run(trial, [0], preload=False))
    """
    learned = [True, True, True, False]
    expected = [[True, True, False, False], learned, learned, [False] * 4]
    assert run(code, env=install(top="", leading="", late="")) == [expected]


def test_template_stays_warm_until_something_it_read_changes(run, install):
    code = """
        def trial(_):
            import flavoured
            return flavoured.IMPORTER, flavoured.FLAVOUR
        seen = run(trial, [0]) + run(trial, [0])
        os.environ["FLAVOUR"] = "caller"
        seen += run(trial, [0]) + run(trial, [0], env={"FLAVOUR": "option"})
        Path("site-packages/flavoured.py").unlink()
        Path("site-packages/flavoured.py").write_text("IMPORTER, FLAVOUR = 0, 'upgraded package'")
        tell(seen + run(trial, [0]))
    """
    (seen,) = run(code, env=install(flavoured="FLAVOUR = os.environ.get('FLAVOUR')"))
    assert [flavour for _, flavour in seen] == [None, None, "caller", "option", "upgraded package"]
    assert seen[0][0] == seen[1][0]


def test_variable_set_before_an_import_always_counts(run, install):
    code = """
        def trial(flavour):
            if flavour:
                os.environ["FLAVOUR"] = flavour
            import flavoured
            return flavoured.FLAVOUR
        def other(_):
            return "flavoured" in sys.modules
        tell(run(trial, ["a", "b"]))
        results = run(trial, [None, None, "c", None, "d"])
        tell([results, [t.attempts for t in results.trials], run(other, [0])])
    """
    told = run(code, env=install(flavoured="FLAVOUR = os.environ.get('FLAVOUR')"))
    assert told == [["a", "b"], [[None, None, "c", None, "d"], [1] * 5, [False]]]


def test_imports_that_spoil_a_fork_are_left_to_the_workers(run, install, machine):
    env = install(
        threaded="import threading, time; threading.Thread(target=time.sleep, args=[999], daemon=True).start()",
        cuda="import ctypes; STATUS = ctypes.CDLL('libcuda.so.1').cuInit(0)",
        crashing="if not __import__('isolate').current().gpus: os.abort()",
        good="",
    )
    code = """
        def trial(_):
            import threaded, cuda, crashing, good
            return [preloaded(module) for module in (threaded, cuda, crashing, good)], cuda.STATUS
        tell(run(trial, range(3), devices="auto"))
    """
    assert run(code, env=env, on=machine([8192])) == [[[[False, False, False, True], 0]] * 3]


def test_imports_that_keep_a_file_a_timer_or_sigchld_are_left_to_the_workers(run, install, tmp_path):
    env = install(
        logging_="LOG = open('log', 'a')",
        timed="import signal; signal.setitimer(signal.ITIMER_REAL, 999)",
        parent="import signal; signal.signal(signal.SIGCHLD, lambda *_: None)",
        tidy="cycle = [open(__file__)]; cycle.append(cycle); del cycle; NOWHERE = open(os.devnull, 'w')",
    )
    code = """
        def trial(_):
            import logging_, timed, parent, tidy
            logging_.LOG.write("line\\n")
            return [preloaded(module) for module in (logging_, timed, parent, tidy)]
        tell(run(trial, range(2)))
    """
    assert run(code, env=env) == [[[False, False, False, True]] * 2]
    assert (tmp_path / "log").read_text() == "line\n" * 2


def test_an_import_finds_no_other_thread_and_gets_its_signals(run, install):
    alone = """
        import signal, threading, time
        THREADS = [thread.name for thread in threading.enumerate()]
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)  # fatal if any thread has not blocked it
        GOT = signal.sigtimedwait([signal.SIGUSR1], 30).si_signo == signal.SIGUSR1
        MASK = list(signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])) == [signal.SIGUSR1]
    """
    code = """
        def trial(_):
            import alone
            return preloaded(alone), alone.THREADS, alone.GOT, alone.MASK
        tell(run(trial, [0]))
    """
    assert run(code, env=install(alone=alone)) == [[[True, ["MainThread"], True, True]]]


@pytest.mark.parametrize("torch", [False, pytest.param(True, marks=pytest.mark.frameworks)])
def test_what_an_import_draws_does_not_depend_on_preloading(run, install, torch):
    draws = "import random, numpy; random.random(), numpy.random.rand()"
    draws += "; import torch; torch.rand(1)" if torch else ""
    env = install(first=draws, second=f"{draws}; random.seed(0); numpy.random.seed(0)")
    code = f"""
        def draw():
            import random, numpy
            return [random.random(), numpy.random.rand(), {torch} and sys.modules["torch"].rand(1).item()]
        def trial(_):
            time.time()
            import first
            before = draw()
            import second
            return preloaded(first) and preloaded(second), before, draw()
        tell([run(trial, [0], seed=1)[0] for _ in range(2)])
    """
    ((cold, warm),) = run(code, env=env)
    assert (cold[0], warm[0]) == (False, True)
    assert cold[1:] == warm[1:] and cold[1] != cold[2]


def test_a_progress_bar_does_not_make_seeded_values_depend_on_imports(run, install):
    code = """
        def trial(_):
            import random, threading, tqdm
            list(tqdm.tqdm(range(2)))
            import drawing
            return threading.active_count(), random.random() == random.Random(isolate.current().seed).random()
        tell(run(trial, [0], seed=1, preload=False))
    """
    assert run(code, env=install(drawing="import random; random.random()")) == [[[2, True]]]


@pytest.mark.parametrize(
    "first_use", ["import numpy; numpy.random", "import numpy.random", "from numpy import random"]
)
def test_a_trial_can_be_the_first_to_import_a_generator(script, first_use):
    [(had, drawn, expected)] = script(f"""
        def trial(_):
            had = "numpy.random" in sys.modules
            {first_use}
            generator = sys.modules["numpy.random"]
            return had, generator.rand(), generator.RandomState(isolate.current().seed).rand()
        tell(isolate.map(trial, [0], seed=1, preload=False)[0])
    """).finish()
    assert not had and drawn == expected


def test_unseeded_generators_of_preloaded_modules_do_not_repeat(run, install):
    env = install(fake="import random; free, seeded = random.Random(), random.Random(1)")
    code = """
        import fake
        tell(run(lambda _: (preloaded(fake), fake.free.random(), fake.seeded.random()), range(3)))
    """
    was_preloaded, free, seeded = zip(*run(code, env=env)[0], strict=True)
    assert all(was_preloaded) and len(set(free)) == 3 and len(set(seeded)) == 1


def test_templates_that_exit_for_being_idle_are_replaced_and_are_no_crashes(script, install):
    env = install(impatient="from isolate._workers.child import template; template.IDLE_LIMIT /= 1000")
    running = script(
        """
        import psutil
        def trial(_):
            import impatient
            return impatient.IMPORTER
        pools = [isolate.Pool(devices="cpu", n_jobs=1) for _ in range(3)]
        templates = {pool.submit(trial, 0).result() for pool in pools}
        for pool in pools:
            pool.shutdown()
        wait_for(lambda: not any(map(psutil.pid_exists, templates)))
        importer, pid = isolate.map(lambda n: [trial(n), os.getpid()], [0], devices="cpu")[0]
        tell([len(templates), importer in templates])
        """,
        env=env,
    )
    assert running.finish() == [[3, False]]
    assert "keeps dying" not in running.stderr


def test_what_an_import_leaves_outside_its_process_is_each_trials_own(run, install):
    env = install(
        scratch="import atexit, shutil, tempfile; DIR = tempfile.mkdtemp(); atexit.register(shutil.rmtree, DIR)",
        helper="import subprocess; P = subprocess.Popen(['cat'], stdin=-1, stdout=-1, bufsize=0)",
        database="import sqlite3; DB = sqlite3.connect('db'); DB.execute('create table if not exists t (a)')",
        cached="os.makedirs('cache', exist_ok=True)",
    )
    code = """
        def trial(_):
            import scratch, helper, database, cached
            helper.P.stdin.write(b"x")
            echo = helper.P.stdout.read(1).decode()
            return os.path.isdir(scratch.DIR), echo, [preloaded(m) for m in (scratch, helper, database, cached)]
        tell([run(trial, range(2)), os.listdir("temporary")])
    """
    (temporary := Path(env["PYTHONPATH"]).parent / "temporary").mkdir()
    told = run(code, env=env | {"TMPDIR": str(temporary)})
    assert told == [[[[True, "x", [False, False, False, True]]] * 2, []]]


def test_one_bad_module_costs_one_template_and_is_named_once(script, install, tmp_path):
    env = install(
        good="open('templates', 'a').write('x')",
        bad="import _thread, time; time.sleep(0.3); _thread.start_new_thread(time.sleep, (999,))",
        **{f"user{n}": "import bad" for n in range(4)},
        last="",
    )
    running = script(
        """
        def trial(_):
            import good, bad, user0, user1, user2, user3, last
            return [module.IMPORTER != os.getpid() for module in (good, bad, user3, last)]
        tell([isolate.map(trial, [0], devices="cpu")[0] for _ in range(2)])
        """,
        env=env,
    )
    assert running.finish() == [[[True, False, False, True]] * 2]
    assert (tmp_path / "templates").read_text() == "xx"
    (notice,) = [line for line in running.stderr.splitlines() if "cannot be preloaded" in line]
    assert re.search(r"bad cannot .* starts a thread .* takes up to \d\.\d s", notice)


def kernel_has_huge_pages():
    try:
        with mmap.mmap(-1, 8 << 20, flags=mmap.MAP_PRIVATE) as memory:
            memory.madvise(25, 0, 0)  # MADV_COLLAPSE, of nothing
    except OSError:
        return False
    return hugepages.allowed()


@pytest.mark.skipif(not kernel_has_huge_pages(), reason="needs Linux 6.1 with transparent huge pages")
def test_preloaded_memory_is_in_huge_pages_where_dense_and_still_private(run, install):
    bulky = """
        import mmap, time
        SETTING = "/sys/kernel/mm/transparent_hugepage/enabled"
        def mib(field):
            with open("/proc/self/smaps_rollup") as file:
                return int(file.read().split(field + ":")[1].split()[0]) >> 10
        SPARSE = mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE)
        SPARSE.madvise(mmap.MADV_NOHUGEPAGE if "[always]" in open(SETTING).read() else mmap.MADV_NORMAL)
        SPARSE[:: 1 << 20] = b"a" * 1024
        DATA, deadline = bytearray(b"a") * (64 << 20), time.monotonic() + 30
        while mib("AnonHugePages") < 60 and time.monotonic() < deadline:
            time.sleep(0.01)
    """
    code = """
        def trial(_):
            import bulky
            huge, seen, before = bulky.mib("AnonHugePages"), bulky.DATA.count(b"a"), bulky.mib("Private_Dirty")
            bulky.DATA[:: 1 << 20] = b"b" * 64
            copied = bulky.mib("Private_Dirty") - before
            return preloaded(bulky), 56 <= huge < 200, seen >> 20, copied < 16
        tell(run(trial, range(2)))
    """
    assert run(code, env=install(bulky=bulky)) == [[[True, True, 64, True]] * 2]


@pytest.mark.parametrize(
    ("enabled", "size", "expected"),
    [
        ("always [madvise] never", 2 << 20, True),
        ("always madvise [never]", 2 << 20, False),
        ("[always] madvise never", 512 << 20, False),
        (None, None, False),
    ],
)
def test_huge_pages_follow_the_machines_settings(tmp_path, monkeypatch, enabled, size, expected):
    if enabled:
        (tmp_path / "enabled").write_text(f"{enabled}\n")
        (tmp_path / "hpage_pmd_size").write_text(f"{size}\n")
    monkeypatch.setattr(hugepages, "_SETTINGS", tmp_path)
    assert hugepages.allowed() is expected
