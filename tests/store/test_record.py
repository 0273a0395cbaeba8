"""The record in a sweep's folder: `load`, `isolate status`, and what it survives."""

import contextlib
import json
import math
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import isolate
from isolate._cli.main import main
from isolate._store import database, lease
from isolate._store.status import status_of_folder, status_of_results
from support import DATA, is_alive, wait_for

VERSION_1 = DATA / "record-v1"
HELD = """
    import dataclasses
    import numpy as np

    @dataclasses.dataclass
    class Config:
        width: int

    def train(x, **_):
        isolate.report(loss=float("nan"), note="\\x1b]0;title\\x07\\x1b[31mred")
        if x == "raises":
            raise ValueError("bad \\x1b[2J value")
        if x == "hangs":
            isolate.report(step=1)
            wait_for(Path("go").exists)
        own = {"acc": [0.1 + 0.2] * 5000, "w": np.eye(2), "all": (1, Config(3), Config)}
        return own if x == "own" else np.arange(3)

    shared = dict(lr=0.1 + 0.2, shape=(1, 2), half=np.float32(0.1), config=Config(8), top=float("inf"))
    grid = [dict(x=x, **shared) for x in ("array", "own", "raises", "hangs", *"abcdef")]
    isolate.map(train, grid, directory="runs", n_jobs=1, on_error="keep")
"""


@pytest.fixture
def status(capsys):
    """Run `isolate status`, and return what it printed; with --json, as an object."""

    def run(*args, code=0):
        assert main(["status", *map(str, args)]) == code
        out, err = capsys.readouterr()
        return json.loads(out, parse_constant=pytest.fail) if "--json" in args else out + err

    return run


@pytest.fixture
def held(script, tmp_path):
    """A sweep whose fourth trial waits for the file `go`."""
    run, folder = script(HELD), tmp_path / "runs"

    def is_there():
        trials = status_of_folder(folder)["trials"] if (folder / database.NAME).exists() else []
        return trials[3:] and "step" in trials[3]["metrics"]

    wait_for(is_there)
    return run


def states(status):
    return [status["state"], *(trial["state"] for trial in status["trials"])]


def check_loaded(folder):
    with pytest.warns(isolate.IsolateWarning, match="given as its text.*Config"):
        array, own, raises, hangs, *waiting = isolate.load(folder).trials
    params = array.params
    assert params == {"x": "array", "lr": 0.1 + 0.2, "shape": (1, 2), "half": np.float32(0.1)} | {
        "config": "Config(width=8)",
        "top": math.inf,
    }
    assert type(params["half"]) is np.float32 and array.value.tolist() == [0, 1, 2]
    assert own.value.pop("w").tolist() == [[1, 0], [0, 1]]
    assert own.value == {
        "acc": [0.1 + 0.2] * 5000,
        "all": (1, "Config(width=3)", "<class '__main__.Config'>"),
    }
    assert type(raises.error) is isolate.TrialFailed and type(raises.error.__cause__) is ValueError
    assert "in train" in str(raises.error) and str(raises.directory / "trial.log") in str(raises.error)
    assert {type(trial.error) for trial in (hangs, *waiting)} == {isolate.TrialCancelled} and len(
        waiting
    ) == 6
    assert math.isnan(hangs.reports[0]["loss"]) and hangs.reports[1]["step"] == hangs.metrics["step"] == 1
    assert hangs.directory.is_dir() and waiting[0].directory is None and waiting[5].params["x"] == "f"


def test_another_process_sees_a_sweep_as_it_runs_and_after_its_kill(held, status, tmp_path, monkeypatch):
    folder = tmp_path / "runs"
    monkeypatch.setenv("ISOLATE_STATE_DIR", str(tmp_path / "bookings"))
    check_loaded(folder)
    with monkeypatch.context() as patch:
        patch.setattr("pickle.loads", pytest.fail)
        live, text = status(folder, "--json"), status(folder)
    assert states(live) == ["running", "ok", "ok", "failed", "running", *["waiting"] * 6]
    assert live["pid"] == held.pid and live["seconds_left"] > 0
    assert live["trials"][3]["metrics"]["loss"] == "nan" and live["trials"][9]["params"]["lr"] == 0.1 + 0.2
    assert "10 trials of train(): 2 ok, 1 failed, 1 running, 6 waiting, about" in text
    assert "Trial 2 raised ValueError: bad" in text and "step=1" in text and "\x1b" not in text
    assert [sweep["directory"] for sweep in status("--json")["sweeps"]] == [str(folder)]
    assert f"{folder}: running for" in status()

    held.process.kill()
    held.process.wait()
    assert states(status(folder, "--json")) == ["interrupted", "ok", "ok", "failed", *["cancelled"] * 7]
    assert f"{folder}: interrupted" in status() and "interrupted" in status(folder, "--watch")
    check_loaded(folder)


def test_a_second_writer_is_refused_and_a_reader_that_stays_holds_up_nobody(held, script, tmp_path):
    folder = tmp_path / "runs"
    with pytest.raises(isolate.IsolateError, match="in use by another sweep"):
        isolate.map(abs, [1], directory=folder)
    command = [sys.executable, "-m", "isolate", "status", folder, "--watch", "--json"]
    with (
        contextlib.closing(sqlite3.connect(folder / database.NAME, isolation_level=None)) as reader,
        subprocess.Popen(command, stdout=subprocess.PIPE) as watcher,
    ):
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM trials").fetchone()
        first = json.loads(watcher.stdout.readline())
        (tmp_path / "go").touch()
        held.finish()
        last = json.loads(watcher.communicate(timeout=60)[0].splitlines()[-1])
        again = script(HELD)
        again.finish()
    assert (first["state"], watcher.returncode) == ("running", 0)
    assert states(last) == ["finished", "ok", "ok", "failed", *["ok"] * 7]
    assert "Skipped 9 of 10" in again.stderr and "Warning" not in held.stderr + again.stderr


def test_a_reader_on_another_machine_touches_no_shared_memory(held, tmp_path, monkeypatch):
    opened, connect = [], sqlite3.connect
    monkeypatch.setattr("socket.gethostname", lambda: "login-node")
    monkeypatch.setattr("sqlite3.connect", lambda path, **how: opened.append(path) or connect(path, **how))
    check_loaded(tmp_path / "runs")
    assert states(status_of_folder(tmp_path / "runs"))[:5] == ["running", "ok", "ok", "failed", "running"]
    assert opened and not [path for path in opened if str(tmp_path) in path]


@pytest.mark.parametrize("ending", ["killed", "finished"])
def test_a_reader_needs_no_right_to_write(held, tmp_path, ending):
    folder = tmp_path / "runs"
    held.process.kill() if ending == "killed" else (tmp_path / "go").touch()
    held.finish(-signal.SIGKILL if ending == "killed" else 0)
    files = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    for path in (*files, folder):
        path.chmod(0o555)
    # Root would write all the same.
    limited = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    code = "import isolate, os; assert not os.access('.', os.W_OK); print(isolate.load('.')[0])"
    done = subprocess.run([*limited, sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.stdout == "[0 1 2]\n", done.stderr
    assert files == {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_kill_in_the_middle_of_a_write_loses_only_that_trial(script, tmp_path):
    code = """
        def train(x):
            return bytes(64 * MIB) if x == 2 and not Path("small").exists() else x
        tell(isolate.map(train, range(4), directory="runs", n_jobs=1))
    """
    run, log = script(code), tmp_path / "runs" / f"{database.NAME}-wal"
    wait_for(lambda: log.exists() and log.stat().st_size > 4 << 20)
    run.process.kill()
    run.finish(-signal.SIGKILL)
    *before, large, _ = isolate.load(tmp_path / "runs")
    assert before == [0, 1]
    if isinstance(large, bytes):  # the write was quicker than the kill
        assert large == bytes(64 << 20)
    else:
        (tmp_path / "small").touch()
        assert script(code).finish() == [[0, 1, 2, 3]]


def test_a_full_disk_delays_the_record_and_stops_nothing(script, tmp_path):
    run = script("""
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

        def room(size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        def train(size):
            isolate.report(size=size)
            return os.urandom(size)

        def sweep(directory, freed):
            for trial in isolate.imap(train, [1, 4 * MIB, 2, 3], directory=directory, n_jobs=1):
                room(resource.RLIM_INFINITY if freed and trial.index == 2 else MIB)
                assert trial.ok
                if freed and trial.index == 2:
                    wait_for(lambda: isolate.load(directory).trials[1].ok)
            room(resource.RLIM_INFINITY)
            tell([len(trial.value) if trial.ok else None for trial in isolate.load(directory).trials])

        sweep("full", freed=False)
        sweep("freed", freed=True)
    """)
    assert run.finish() == [[1, None, 2, 3], [1, 4 << 20, 2, 3]]
    assert run.stderr.count("could not be written") == 2 and run.stderr.count("1 trial is missing") == 1


def test_a_record_that_is_deleted_during_the_sweep_is_missed(script):
    run = script("""
        import shutil
        tell(isolate.map(lambda x: shutil.rmtree("runs") if x == 1 else x, range(3), directory="runs", n_jobs=1))
    """)
    assert run.finish() == [[0, None, 2]] and run.stderr.count("has been deleted or moved") == 1


def test_a_forked_child_does_not_keep_a_dead_sweep_alive(script, tmp_path):
    run = script("""
        for _ in isolate.imap(abs, range(9), directory="runs"):
            if not os.fork():
                Path("forked").touch()
                time.sleep(600)
            time.sleep(600)
    """)
    wait_for((tmp_path / "forked").exists)
    run.process.kill()
    run.process.wait()
    assert status_of_folder(tmp_path / "runs")["state"] == "interrupted"


# A cluster's file system, in the folders that have these names.
SHIM = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#define REAL(name) ((long (*)())dlsym(RTLD_NEXT, #name))
static int in(const char *what, int fd) {
    char link[64], path[512] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, what);
}
int flock(int fd, int how) {
    if (in("/no-locks/", fd)) return errno = ENOSYS, -1;
    return in("/local-locks/", fd) ? 0 : REAL(flock)(fd, how);
}
int shim_fcntl(int fd, int command, void *argument) __asm__("fcntl64");
int shim_fcntl(int fd, int command, void *argument) {
    int locks = command == F_SETLK || command == F_SETLKW || command == F_GETLK;
    if (locks && in("/no-locks/", fd)) return errno = ENOSYS, -1;
    if (locks && in("/local-locks/", fd)) return ((struct flock *)argument)->l_type = F_UNLCK, 0;
    return REAL(fcntl64)(fd, command, argument);
}
void *mmap64(void *at, size_t size, int rights, int flags, int fd, off64_t offset) {
    if ((flags & MAP_SHARED) && (rights & PROT_WRITE) && in("/no-maps/", fd)) return errno = ENOSYS, MAP_FAILED;
    return (void *)REAL(mmap64)(at, size, rights, flags, fd, offset);
}
ssize_t pread64(int fd, void *buffer, size_t size, off64_t offset) {
    return offset >= 4096 && in("/failing/", fd) ? (errno = EIO, -1) : REAL(pread64)(fd, buffer, size, offset);
}
ssize_t read(int fd, void *buffer, size_t size) {
    return size > 8192 && in("/failing/", fd) ? (errno = EIO, -1) : REAL(read)(fd, buffer, size);
}
ssize_t pwrite64(int fd, const void *buffer, size_t size, off64_t offset) {
    while (in("/hanging/", fd) && !access("hang", F_OK)) usleep(10000);
    return REAL(pwrite64)(fd, buffer, size, offset);
}
"""
WAITING = """
    import socket
    socket.gethostname = lambda: %r
    def train(x):
        if x == 1:
            Path("up").touch()
            wait_for(Path("go").exists)
        return x
    try:
        tell(isolate.map(train, %s, n_jobs=1, %s))
    except isolate.IsolateError as error:
        tell(str(error))
"""


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "shim.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library, "-ldl"], input=SHIM, text=True, check=True
    )
    return {"LD_PRELOAD": str(library)}


@pytest.mark.parametrize("option", ["directory", "resume"])
@pytest.mark.parametrize("system", ["no-locks", "no-maps", "local-locks"])
def test_one_writer_and_its_readers_on_a_clusters_file_system(script, shim, tmp_path, system, option):
    def sweep(host):
        return script(WAITING % (host, [0, 1], f"{option}='{system}/runs'"), env=shim)

    first, path = sweep("one"), tmp_path / system / "runs"
    wait_for(
        lambda: (tmp_path / "up").exists() and states(status_of_folder(path)) == ["running", "ok", "running"]
    )
    for host in ("one", "another"):
        assert f"in use by another sweep (pid {first.pid} on one)" in sweep(host).finish()[0]
    first.process.kill()
    first.finish(-signal.SIGKILL)
    assert script(f"tell(isolate.load('{system}/runs')[0])", env=shim).finish() == [0]
    (tmp_path / "go").touch()
    assert sweep("one").finish() == [[0, 1]]
    assert [trial.history[-1].outcome for trial in isolate.load(path).trials] == ["ok", "ok"]


def test_a_writer_that_fell_silent_on_another_machine_loses_the_record_and_harms_it_no_more(
    script, shim, tmp_path
):
    where, file = "directory='local-locks/runs'", tmp_path / "local-locks/runs" / database.NAME
    first = script(WAITING % ("one", [0, 1], where), env=shim)
    wait_for(lambda: (tmp_path / "up").exists() and isolate.load(file.parent).trials[0].ok)
    first.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: psutil.Process(first.pid).status() == psutil.STATUS_STOPPED)
    os.utime(f"{file}.lock", (0, time.time() - lease.SILENCE + 1))
    Path(f"{file}-shm").unlink()  # the other machine has its own
    assert script(WAITING % ("another", [0, 2, 3], where), env=shim).finish() == [[0, 2, 3]]
    before = file.read_bytes()
    (tmp_path / "go").touch()
    first.process.send_signal(signal.SIGCONT)
    assert first.finish() == [[0, 1]] and "taken over by another sweep" in first.stderr
    assert file.read_bytes() == before and isolate.load(file.parent)[:3] == [0, 2, 3]


def test_a_disk_that_fails_is_not_called_damage(script, shim, tmp_path):
    isolate.map(abs, [1], directory=tmp_path / "failing/runs", devices="cpu")
    code = """
        for use in (isolate.load, lambda folder: isolate.map(abs, [1], directory=folder)):
            try:
                use("failing/runs")
            except isolate.IsolateError as error:
                tell(str(error))
    """
    told = script(code, env=shim).finish()
    assert len(told) == 2 and all("Input/output error" in text and "damaged" not in text for text in told)
    assert isolate.load(tmp_path / "failing/runs") == [1]


def test_a_disk_that_hangs_stops_no_timeout(script, shim, tmp_path):
    code = """
        def train(_):
            Path("hang").touch()
            Path("pid").write_text(str(os.getpid()))
            while True:
                isolate.report(step=1)
                time.sleep(0.01)
        tell(type(isolate.map(train, [0], directory="hanging/runs", trial_timeout=2, on_error="keep")[0]).__name__)
    """
    run = script(code, env=shim)
    pid = int(wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    wait_for(lambda: not is_alive(pid))
    assert not run.told  # it is recorded before it is reported
    (tmp_path / "hang").unlink()
    assert (
        run.finish() == ["TrialTimeout"]
        and type(isolate.load(tmp_path / "hanging/runs")[0]) is isolate.TrialTimeout
    )


def sql(statement):
    def edit(path):
        with contextlib.closing(sqlite3.connect(path)) as db, db:
            db.execute(statement)

    return edit


def overwrite(start, data=None):
    return lambda path: path.write_bytes(
        (old := path.read_bytes())[:start] + (data + old[start + len(data) :] if data else b"")
    )


@pytest.mark.parametrize(
    ("harm", "text"),
    [
        (sql("PRAGMA user_version = 5"), "has format 5, and this isolate reads up to 4"),
        (sql("PRAGMA application_id = 7"), "another program's database"),
        (sql("DROP TABLE trials"), "is damaged"),
        (overwrite(0, b"a list of things to do"), "is damaged"),
        (overwrite(0), "is damaged"),
        (overwrite(9000), "is damaged"),
        (overwrite(8192, b"\xff" * 4096), "is damaged"),
    ],
)
def test_a_record_that_cannot_be_used_is_named_and_left_alone(tmp_path, status, harm, text):
    folder = shutil.copytree(VERSION_1, tmp_path / "runs")
    harm(folder / database.NAME)
    before = (folder / database.NAME).read_bytes()
    for use in (isolate.load, lambda folder: isolate.map(abs, [1], directory=folder)):
        with pytest.raises(isolate.IsolateError, match=text):
            use(folder)
    assert text in status(folder, code=1) and (folder / database.NAME).read_bytes() == before


def test_a_path_without_a_record(tmp_path, status):
    (tmp_path / "file").write_text("mine")
    assert "holds no record" in status(tmp_path, code=1)
    for name, cause in (("file", "not a database"), ("missing", "does not exist")):
        with pytest.raises(isolate.IsolateError, match=cause):
            isolate.load(tmp_path / name)
    with pytest.raises(isolate.IsolateError, match="is a file, not a folder"):
        isolate.map(abs, [1], directory=tmp_path / "file")
    assert os.listdir(tmp_path) == ["file"] and (tmp_path / "file").read_text() == "mine"


def test_other_files_in_the_folder_stay_as_they_are(script, tmp_path):
    code = "tell(isolate.map(abs, [-1], directory=%r).trials[0].directory.name)"
    [name] = script(code % "first").finish()
    theirs = [tmp_path / "odd ?#% name" / path for path in ("params.json", f"{name}/params.json")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert script(code % "odd ?#% name").finish() == [f"{name}_2"]
    assert [path.read_text() for path in theirs] == ["mine", "mine"] and isolate.load(theirs[0].parent) == [1]


def test_load_in_the_script_gives_its_own_classes_and_leaves_them_alone(script):
    script("""
        import numpy as np
        SCALE = 1

        class Model:
            def scale(self):
                return SCALE

        big, data = np.zeros(3 * MIB), np.ones(MIB // 2)
        grid = {"x": [1, 2, 3], "model": Model(), "big": big.reshape(2, -1), "data": data.reshape(2, -1)}
        isolate.map(lambda x, **_: Model(), grid, directory="runs")
        trial = isolate.load("runs").trials[2]
        SCALE = 2
        assert type(trial.value) is type(trial.params["model"]) is Model and Model().scale() == 2
        assert trial.params["big"] == "<ndarray 2x1572864>" and trial.params["data"].sum() == MIB // 2
        assert os.path.getsize("runs/isolate.sqlite") < 5 * MIB
    """).finish()


def test_a_record_of_format_1_opens_and_resumes(script, tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "runs")
    results = isolate.load(folder)
    good, retried, bad, unstarted = results.trials
    assert (good.params, good.value) == ({"lr": 0.1, "shape": (2, 3)}, {"score": 0.2})
    assert [(report["attempt"], report["loss"]) for report in retried.reports] == [(1, 0.2), (2, 0.2)]
    assert [attempt.outcome for attempt in retried.history] == ["TrialCrashed", "ok"]
    assert type(bad.error.__cause__) is ValueError and type(unstarted.error) is isolate.TrialCancelled
    recorded, described = status_of_folder(folder), status_of_results(results, str(folder), interrupted=True)
    assert states(recorded) == ["interrupted", "ok", "ok", "failed", "cancelled"]
    for trial, other in zip(recorded.pop("trials"), described.pop("trials"), strict=True):
        assert other.items() <= trial.items() or trial["state"] == "failed"  # its place quotes a file
    assert described.items() <= recorded.items()
    run = script('tell(isolate.map(lambda **_: 0, {"lr": [0.2, 0.3], "shape": [(2, 3)]}, directory="runs"))')
    assert run.finish() == [[{"score": 0.4}, 0]]


def test_a_lease_holds_through_a_moment_without_descriptors(script):
    assert script("""
        import resource
        from isolate._store.lease import Lease
        lease = Lease(Path("sweep.db"), print)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        held = lease.is_held()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        Path("sweep.db.lock").write_text("{}")
        tell([held, lease.is_held()])
    """).finish() == [[True, False]]


def test_a_record_of_format_3_gains_the_goal(tmp_path):
    def run(**options):
        return isolate.map(abs, [-2, -1], directory=tmp_path, **options).trials

    first = run()
    with contextlib.closing(sqlite3.connect(tmp_path / "isolate.sqlite")) as db:
        db.executescript("ALTER TABLE sweeps DROP COLUMN goal; PRAGMA user_version = 3")
    assert isolate.load(tmp_path) == [2, 1] and run(minimize="value")[0].history == first[0].history
    assert isolate.load(tmp_path).best().index == 1
