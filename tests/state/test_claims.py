"""Two running trials never overwrite one file, and trials that only seem to share one do not wait."""

import pytest

pytestmark = [pytest.mark.usefixtures("both_ways"), pytest.mark.slow("portable")]

# The first to write goes on only once the other has tried to, and has either done so or is waiting.
SAVES = """
        def save_and_load(n, name="best.txt"):
            meet(2)
            Path(name).write_text(str(n))
            Path(f"wrote.{n}").touch()
            wait_for(lambda: len(list(Path().glob("wrote.*"))) == 2 or "take turns" in Path(ERR).read_text())
            return int(Path(name).read_text())
        ERR = os.path.abspath("script_0.err")
"""


def test_each_trial_reads_back_its_own_file_and_there_is_one_notice(script):
    run = script(SAVES + "        tell(isolate.map(save_and_load, [1, 2], n_jobs=2))")
    assert run.finish() == [[1, 2]]
    assert run.stderr.count("both write best.txt") == 1
    assert "isolate.current().directory" in run.stderr and "Warning" not in run.stderr


@pytest.mark.parametrize("allowed", ["best.txt", "*.txt"])
def test_a_file_that_may_differ_is_not_waited_for(script, allowed):
    run = script(
        SAVES + f"        tell(isolate.map(save_and_load, [1, 2], n_jobs=2, may_differ=[{allowed!r}]))"
    )
    [[first, second]] = run.finish()
    assert first == second and "take turns" not in run.stderr


def test_scripts_take_turns_too(script, tmp_path):
    (tmp_path / "train.py").write_text(
        "import pathlib, sys, time\n"
        "best, log = pathlib.Path('best.txt'), pathlib.Path('script_0.err')\n"
        "best.write_text(sys.argv[1])\n"
        "while 'take turns' not in log.read_text() and best.read_text() == sys.argv[1]: time.sleep(0.01)\n"
        "print('got', best.read_text())"
    )
    run = script("""
        train = isolate.command([sys.executable, "train.py", "{n}"], metrics={"got": r"got (\\d)"})
        tell([value["got"] for value in isolate.map(train, {"n": [1, 2]}, n_jobs=2, output="quiet")])
    """)
    assert run.finish() == [[1, 2]]


def test_a_numbered_name_is_picked_again_and_costs_no_retry(script):
    run = script("""
        def train(n):
            number = len(list(Path().glob("version_*")))
            if len(list(Path().glob("meet.*"))) < 3:
                meet(3)
            (folder := Path(f"version_{number}")).mkdir(exist_ok=True)
            (folder / "n").write_text(str(n))
            meet(3, "written")
        isolate.map(train, range(3), n_jobs=3, retries=0)
        tell(sorted(path.read_text() for path in Path().glob("version_*/n")))
    """)
    assert run.finish() == [["0", "1", "2"]]
    assert "take turns" not in run.stderr


def test_waiting_does_not_count_against_a_timeout(script):
    run = script("""
        def train(n):
            meet(3)
            Path("best.txt").write_text(str(n))
            time.sleep(2)  # the last waits for two of these
            return int(Path("best.txt").read_text())
        with isolate.Pool(n_jobs=3, trial_timeout=4 + 3 * ("ISOLATE_PORTABLE" in os.environ), reuse=True) as pool:
            tell(list(pool.map(train, range(3))))
    """)
    assert run.finish() == [[0, 1, 2]]


def test_a_killed_trial_frees_its_file(script):
    run = script("""
        def train(n):
            wait_for(lambda: n == 0 or Path("best.txt").exists())
            Path("best.txt").write_text(str(n))
            if n == 0:
                wait_for(lambda: "take turns" in Path("script_0.err").read_text())
                os._exit(3)
        tell([trial.ok for trial in isolate.map(train, [0, 1], n_jobs=2, on_error="keep", retries=0).trials])
    """)
    assert run.finish() == [[False, True]]


def test_trials_that_would_wait_for_each_other_get_an_error(script):
    run = script("""
        def train(names):
            Path(names[0]).touch(), Path(names[0]).write_text("")
            meet(2)
            Path(names[1]).write_text("")
        isolate.map(train, ["ab", "ba"], n_jobs=2)
    """)
    run.finish(code=1)
    assert "StateError" in run.stderr and "would wait for each other" in run.stderr


def test_a_file_that_is_read_and_written_back_loses_nothing_in_silence(script):
    run = script("""
        Path("all.json").write_text("[]")
        def train(n):
            rows = json.loads(Path("all.json").read_text())
            meet(2)
            Path("all.json").write_text(json.dumps([*rows, n]))
        isolate.map(train, [1, 2], n_jobs=2)
    """)
    run.finish(code=1)
    assert "StateError" in run.stderr and "read all.json" in run.stderr


@pytest.mark.parametrize(("content", "code"), [("n", 1), ("'features'", 0)])
def test_a_file_that_is_renamed_into_place_and_read_back_must_be_alike(script, content, code):
    run = script(f"""
        def train(n):
            Path(f"part{{n}}").write_text(str({content}))
            os.replace(f"part{{n}}", "saved")
            meet(2)
            return Path("saved").read_text()
        isolate.map(train, [1, 2], n_jobs=2)
    """)
    run.finish(code=code)
    assert ("StateError" in run.stderr and "saved saved" in run.stderr) == bool(code)


@pytest.mark.parametrize(
    "writing",
    [
        "open('log', 'a').write('x')",
        "Path(f'part{n}').write_text('x'); os.replace(f'part{n}', 'cache')",
        "open('data.lock', 'w').close()",
        "open(os.devnull, 'w').close()",
        "fcntl.flock(held := open('guard', 'a'), fcntl.LOCK_EX); Path('table').write_text('x'); held.close()",
    ],
)
def test_what_is_no_conflict(script, writing):
    run = script(f"""
        import fcntl
        def train(n):
            open("starts", "a").write("x")
            {writing}
            meet(2)
        isolate.map(train, [1, 2], n_jobs=2)
        tell(Path("starts").read_text())
    """)
    assert run.finish() == ["xx"]
    assert "take turns" not in run.stderr


@pytest.mark.forked_only("ranks need Linux")
def test_a_trials_own_ranks_are_no_conflict(script):
    run = script("""
        def train():
            Path("best.txt").write_text("x")
            meet(2)
            return isolate.current().rank
        tell(isolate.launch(train, ranks=2, devices="cpu"))
    """)
    assert run.finish() == [[0, 1]]


@pytest.mark.frameworks
@pytest.mark.slow
@pytest.mark.forked_only("the writers are the same either way")
@pytest.mark.parametrize(
    ("module", "save", "load"),
    [
        ("torch", "torch.save(n, 'best')", "torch.load('best')"),
        ("h5py", "file = h5py.File('best', 'w'); file['n'] = n; file.close()", "h5py.File('best')['n'][()]"),
        (
            "lightning, torch",
            "lightning.fabric.plugins.TorchCheckpointIO().save_checkpoint(n, 'best')",
            "torch.load('best')",
        ),
        ("numpy", "numpy.save('best.npy', n)", "numpy.load('best.npy')"),
        (
            "tensorflow",
            "tensorflow.train.Checkpoint(n=tensorflow.Variable(n)).write('best')",
            "tensorflow.train.load_variable('best', 'n/.ATTRIBUTES/VARIABLE_VALUE')",
        ),
    ],
    ids=lambda text: text.partition(".")[0],
)
def test_writers_in_c_are_seen(script, module, save, load):
    code = SAVES.replace("Path(name).write_text(str(n))", save).replace("Path(name).read_text()", load)
    run = script(f"        import {module}{code}        tell(isolate.map(save_and_load, [1, 2], n_jobs=2))")
    assert run.finish() == [[1, 2]]
