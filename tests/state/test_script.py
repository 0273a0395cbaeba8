"""A trial feels like a plain script, and runs the code as it was when the sweep began."""

import gzip
import zipfile

import pytest


@pytest.mark.parametrize("preload", [True, False])
def test_definitions_from_the_script(script, tmp_path, preload):
    running = script(f"""
        import dataclasses, enum, functools, inspect, logging, pickle, xml.dom.minidom
        print("top level", file=open("runs", "a"))
        logging.basicConfig(level=logging.INFO, format="LOG %(message)s")
        log, stream, SCALE = logging.getLogger("mine"), sys.stderr, 1

        class Colour(enum.Enum):
            RED = 1

        @dataclasses.dataclass
        class Score:
            value: int
            colour: Colour
            def scaled(self): return self.value * SCALE
            @functools.cached_property
            def double(self): return 2 * self.value

        @functools.lru_cache(maxsize=None)
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)

        def make(offset):
            def trial(colour):
                log.info("logged")
                print("streamed", file=stream)
                assert colour is Colour.RED and xml.dom.minidom.Node and "lru" not in inspect.getsource(trial)[:20]
                score = pickle.loads(pickle.dumps(Score(fib(50) + offset, colour)))
                return score, score.double, sys.argv, __file__, __name__
            return trial

        ((score, double, *same),) = isolate.map(make(1), [Colour.RED], devices="cpu", preload={preload})
        SCALE = 2
        tell([type(score) is Score, score.colour is Colour.RED, score.scaled() == double == 2 * (fib(50) + 1)])
        tell(same == [sys.argv, __file__, __name__])
    """)
    assert running.finish() == [[True] * 3, True]
    assert "[0] LOG logged\n[0] streamed\n" in running.stderr
    assert (tmp_path / "runs").read_text() == "top level\n"


@pytest.mark.usefixtures("both_ways")
def test_exit_waits_for_threads_children_hooks_and_files(script, tmp_path):
    script("""
        import atexit, gzip, multiprocessing, threading
        def later(name):
            time.sleep(0.2)
            Path(name).write_text("kept")
        def trial(_):
            global zipped
            zipped = gzip.open("zipped", "wt")
            zipped.write("kept")
            sys.forgotten = open("unflushed", "w")
            sys.forgotten.write("kept")
            threading.Thread(target=later, args=["thread"]).start()
            multiprocessing.Process(target=later, args=["child"]).start()
            atexit.register(later, "hook")
        isolate.map(trial, [0], devices="cpu")
    """).finish()
    assert gzip.decompress((tmp_path / "zipped").read_bytes()) == b"kept"
    assert [(tmp_path / name).read_text() for name in ("unflushed", "thread", "child", "hook")] == [
        "kept"
    ] * 4


@pytest.mark.parametrize(
    "meddling", ["del sys.modules['json.decoder'], sys.modules['json.encoder']", "sys.modules.clear()"]
)
@pytest.mark.usefixtures("both_ways")
def test_exit_finishes_files_wherever_they_are_held(script, tmp_path, meddling):
    (tmp_path / "mine.py").write_text("import zipfile\narchive = zipfile.ZipFile('archive', 'w')")
    running = script(f"""
        import gzip, json
        def trial(_):
            json.forgotten = gzip.open("zipped", "wt")
            json.forgotten.write("kept")
            import mine
            mine.archive.writestr("member", "kept")
            {meddling}
        isolate.map(trial, [0], devices="cpu")
    """)
    running.finish()
    assert "Traceback" not in running.stderr
    assert gzip.decompress((tmp_path / "zipped").read_bytes()) == b"kept"
    with zipfile.ZipFile(tmp_path / "archive") as archive:
        assert archive.read("member") == b"kept"


@pytest.mark.usefixtures("both_ways")
def test_exit_finishes_files_that_classes_and_functions_hold(script, tmp_path):
    (tmp_path / "mine.py").write_text("class Store: pass")
    running = script("""
        import abc, enum, zipfile
        class Kind(enum.Enum):
            WHOLE = "whole"
        class Log(abc.ABC):
            NAME = "finalized"
            def __del__(self):
                with open(self.NAME, "w") as file:
                    file.write(Kind("whole").value * isinstance(self, Log))
        def archive(name):
            opened = zipfile.ZipFile(name, "w")
            opened.writestr("member", "kept")
            return opened
        def make():
            cell = []
            def trial(_, default=[], *, keyword=[]):
                import mine
                Log.instance, Log.file, mine.Store.file = Log(), archive("class"), archive("imported")
                archive.file = archive("attribute")
                for name, holder in {"default": default, "keyword": keyword, "cell": cell}.items():
                    holder.append(archive(name))
            return trial
        isolate.map(make(), [0], devices="cpu")
    """)
    running.finish()
    assert "Traceback" not in running.stderr
    for name in ("class", "imported", "attribute", "default", "keyword", "cell"):
        with zipfile.ZipFile(tmp_path / name) as archive:
            assert archive.read("member") == b"kept"
    assert (tmp_path / "finalized").read_text() == "whole"


def test_a_thread_that_outlives_its_trial_never_finds_its_objects_cleared(script, tmp_path):
    script("""
        import threading
        STATE = {"epoch": 3}
        def watch(started):
            started.set()
            while STATE == {"epoch": 3}:
                pass
            Path("cleared").touch()
        def trial(keeps_a_file):
            global log
            sys.setswitchinterval(1e-5)
            log, started = keeps_a_file and open("log", "w"), threading.Event()
            keeps_a_file and log.write("kept")
            threading.Thread(target=watch, args=[started], daemon=True).start()
            started.wait()
        isolate.map(trial, [False, True], devices="cpu")
    """).finish()
    assert not (tmp_path / "cleared").exists() and (tmp_path / "log").read_text() == "kept"


def test_exit_finishes_an_archive_that_an_installed_package_holds(script, tmp_path):
    script("""
        import psutil, zipfile
        def trial(_):
            psutil.archive = zipfile.ZipFile("archive", "w")
            psutil.archive.writestr("member", "kept")
        isolate.map(trial, [0], devices="cpu")
    """).finish()
    with zipfile.ZipFile(tmp_path / "archive") as archive:
        assert archive.read("member") == b"kept"


def test_a_trials_own_children_work_with_every_start_method(script):
    assert script("""
        import multiprocessing
        class Square(int): pass
        def square(n): return Square(n * n)
        def trial(method):
            if method == "bare":
                if os.fork() == 0:
                    sys.exit(3)
                return os.waitstatus_to_exitcode(os.wait()[1])
            multiprocessing.set_start_method(method)
            with multiprocessing.Pool(1) as pool:
                return pool.map(square, [2, 3])
        tell(isolate.map(trial, ["fork", "spawn", "forkserver", "bare"], devices="cpu"))
    """).finish() == [[[4, 9]] * 3 + [3]]


def test_folder_path_and_environment_are_the_callers_current_ones(script, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "added.py").write_text("VALUE = 5")
    assert script("""
        isolate.map(abs, [0], devices="cpu")
        os.chdir("inner")
        sys.path.append(".")
        os.environ["LATE"] = "yes"
        def trial(_):
            import added
            return Path.cwd().name, added.VALUE, os.environ["LATE"], sys.stdin.read()
        tell(isolate.map(trial, [0], devices="cpu"))
    """).finish() == [[["inner", 5, "yes", ""]]]


def test_an_edited_constant_is_the_callers_whatever_was_cached(script, tmp_path):
    assert (
        script(
            """
        def edit(value):  # Python's cache sees no change in this
            Path("config.py").write_text(f"import os\\nVALUE, RANK = {value}, os.getenv('RANK')")
            os.utime("config.py", ns=(second + value,) * 2)
        second = (int(time.time()) + 60) * 10**9
        edit(1)
        import config
        for value in 1, 2:
            edit(value)
            tell(isolate.launch(lambda: [config.VALUE, config.RANK], ranks=2, devices="cpu"))
        """,
            env={"PYTHONDONTWRITEBYTECODE": ""},
        ).finish()
        == [[[1, "0"], [1, "1"]]] * 2
    )


def test_edits_of_what_the_caller_has_not_imported_reach_the_next_sweep_but_not_this_one(script, tmp_path):
    (tmp_path / "package").mkdir()
    for name in ("loaded.py", "lazy.py", "package/inner.py", "deleted.py"):
        (tmp_path / name).write_text("VALUE = 1")
    assert script(
        """
        import loaded
        def trial(n):
            import lazy, package.inner, deleted
            values = [module.VALUE for module in (loaded, lazy, package.inner, deleted)]
            for name in "loaded.py", "lazy.py", "package/inner.py":
                Path(name).write_text("VALUE = 2")  # same size, and most likely the same second
            Path("deleted.py").unlink(missing_ok=True)
            return values
        tell(isolate.map(trial, range(3), devices="cpu", n_jobs=1))
        Path("deleted.py").write_text("VALUE = 2")
        tell(isolate.map(trial, [0], devices="cpu"))
        """,
        env={"PYTHONDONTWRITEBYTECODE": ""},
    ).finish() == [[[1] * 4] * 3, [[1, 2, 2, 2]]]


def test_sweep_in_a_module_that_is_being_imported_or_was_loaded_by_path(script, tmp_path):
    code = "import isolate\ndef twice(n): return 2 * n\nRESULTS = isolate.map(twice, [4], devices='cpu')"
    (tmp_path / "unguarded.py").write_text(code)
    assert script("""
        import importlib.util, unguarded
        spec = importlib.util.spec_from_file_location("by_path", "unguarded.py")
        by_path = sys.modules["by_path"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(by_path)
        tell([unguarded.RESULTS, isolate.map(by_path.twice, [5], devices="cpu")])
    """).finish() == [[[8], [10]]]


def test_captured_arrays_are_stored_once_and_private_when_written(script):
    (results,) = script("""
        import numpy
        whole, strided = numpy.ones(100 * MIB // 8), numpy.ones(200 * MIB // 8)[::2]
        def trial(n, passed):
            whole[0] += n
            total = whole.sum() + strided.sum() + passed.sum()
            return total - 3 * len(whole), private_mib()
        tell(isolate.map(trial, [1, 2], fixed={"passed": whole.copy()}, devices="cpu", n_jobs=2))
    """).finish()
    assert [added for added, _ in results] == [1, 2]
    assert all(private < 50 for _, private in results)


def test_log_file_opened_for_writing_keeps_the_trials_lines(script, tmp_path):
    script("""
        import functools, logging
        logging.basicConfig(filename="run.log", filemode="w", format="%(message)s")
        @functools.singledispatch
        def describe(value): return "something"
        describe.register(int, lambda value: "a number")
        isolate.map(lambda value: logging.warning(describe(value)), [1, None], devices="cpu", n_jobs=1)
        logging.warning("the end")
    """).finish()
    assert (tmp_path / "run.log").read_text().splitlines() == ["a number", "something", "the end"]
