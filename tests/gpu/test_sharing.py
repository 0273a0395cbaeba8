"""Sweeps beside other people's jobs and beside each other, on the simulated driver."""

import fcntl
import json
import signal

import pytest

from client import ENV
from gpusim import Card
from isolate._gpu.bookings import Booking, BookingFiles, SweepBookings
from support import wait_for

HEAD = """
        from client import hold
        def where(_=None):
            hold()
            return isolate.current().gpus[0]
        def stay(name, nbytes=1):
            "Hold memory until the test lets go."
            hold(nbytes)
            Path(f"in.{name}").write_text(isolate.current().gpus[0] if isolate.current().gpus else "")
            wait_for(Path(f"go.{name[0]}").exists)
        """


@pytest.fixture
def start(script):
    return lambda box, code, **env: script(HEAD + code.strip(), on=box, env=ENV | env)


@pytest.fixture
def arrived(tmp_path):
    return lambda prefix: len(list(tmp_path.glob(f"in.{prefix}*")))


def waits(run):
    wait_for(lambda: "Waiting for" in run.stderr or run.process.poll() is not None)
    return "Waiting for" in run.stderr


def test_a_card_that_someone_has_filled_is_passed_over(start, machine):
    box = machine([Card(16384, used_mib=15565), 16384])
    run = start(box, "tell(isolate.map(where, range(4), per_device=2))")
    assert run.finish() == [[box.uuids[1]] * 4]
    assert "Passing over GPU 0: 819 MiB free of 16.0 GiB" in run.stderr


def test_with_every_card_filled_there_is_a_message_or_a_visible_wait(start, machine, arrived, tmp_path):
    box = machine([16384, 16384])
    start(box, "hold(15065 * MIB, 1); stay('x', 15065 * MIB)")
    wait_for(lambda: arrived("x"))
    code = """
        try:
            isolate.map(where, range(4), per_device=4)
        except isolate.DeviceError as error:
            tell(str(error))
        tell(len(isolate.map(lambda _: hold(4 * GIB), range(4), memory="4GB")))
    """
    run = start(box, code)
    assert waits(run) and "GPU 1: 819 MiB free of 16.0 GiB, in use by another process" in run.stderr
    (tmp_path / "go.x").touch()
    refusal, count = run.finish()
    assert "4 trials at once cannot fit" in refusal and count == 4 and not box.events("oom")


def test_memory_that_a_stranger_takes_during_the_sweep_is_not_booked(start, machine, arrived, tmp_path):
    box = machine([16384])
    code = """
        def work(number):
            if number < 3:
                Path(f"in.a{number}").touch()
                wait_for(Path("in.x").exists)
            else:
                hold(4 * GIB)
        tell(len(isolate.map(work, range(9), memory="4GB")))
    """
    run = start(box, code)
    wait_for(lambda: arrived("a") == 3)
    start(box, "stay('x', 9 * GIB)")
    assert run.finish() == [9] and not box.events("oom")


@pytest.mark.parametrize("process_info", ["full", "none"])
def test_a_booking_counts_before_its_memory_shows(start, machine, arrived, tmp_path, process_info):
    box = machine([Card(16384, process_info=process_info)])
    code = """
        def late(name):
            Path(f"in.{name}").touch()
            wait_for(Path("go.a").exists)
            hold(6 * GIB)
        tell(len(isolate.map(late, ["a0", "a1"], memory="6GB")))
    """
    first = start(box, code)
    wait_for(lambda: arrived("a") == 2)
    second = start(box, "tell(len(isolate.map(lambda _: hold(6 * GIB), range(2), memory='6GB')))")
    assert waits(second) and "booked by another sweep" in second.stderr and not box.ledger()
    (tmp_path / "go.a").touch()
    assert first.finish() == second.finish() == [2] and not box.events("oom")


def test_capped_sweeps_share_a_card(start, machine, arrived):
    box = machine([16384])
    runs = [start(box, "isolate.map(lambda _: [hold(6 * GIB), meet(2)], [0], memory='6GB')") for _ in "ab"]
    assert [run.finish() for run in runs] == [[], []]


def test_sweeps_that_start_together_pick_different_free_cards(start, machine):
    box = machine([16384] * 3)
    code = """
        meet(3, "callers")
        tell(isolate.map(lambda _: [meet(3), isolate.current().gpus[0]][1], [0], devices="free", memory="1GB")[0])
    """
    runs = [start(box, code) for _ in range(3)]
    assert sorted(run.finish()[0] for run in runs) == sorted(box.uuids)


def test_a_sweep_that_waits_for_a_free_card_holds_nobody_up(start, machine, arrived, tmp_path):
    box = machine([16384])
    start(box, "stay('x')")
    wait_for(lambda: arrived("x"))
    choosy = start(box, "tell(isolate.map(where, [0], devices='free'))")
    assert waits(choosy) and "a GPU that nobody else uses" in choosy.stderr
    assert start(box, "tell(len(isolate.map(where, range(2))))").finish() == [2]
    assert not choosy.told
    (tmp_path / "go.x").touch()
    assert choosy.finish() == [[box.uuids[0]]]


def test_a_sweep_that_waits_for_a_strangers_memory_leaves_the_line(start, machine):
    box = machine([Card(16384, used_mib=6000)])
    assert waits(start(box, "isolate.map(where, [0], memory='12GB')"))
    assert start(box, "tell(len(isolate.map(where, range(2))))").finish() == [2]


def test_a_killed_sweeps_bookings_vanish(start, machine, arrived, tmp_path):
    box = machine([16384])
    first = start(box, "isolate.map(stay, ['a'])")
    wait_for(lambda: arrived("a"))
    second = start(box, "tell(len(isolate.map(where, [0])))")
    assert waits(second) and "16.0 GiB booked by another sweep" in second.stderr
    first.process.kill()
    assert second.finish() == [1]
    assert [file.name for file in (tmp_path / "bookings").iterdir()] == ["turn"]


def test_a_suspended_sweep_loses_its_place_in_line(start, machine, arrived, tmp_path):
    box = machine([16384])
    first = start(box, "tell(len(isolate.map(stay, ['a0', 'a1'])))")
    wait_for(lambda: arrived("a"))
    second = start(box, "isolate.map(where, [0])")
    assert waits(second)
    second.process.send_signal(signal.SIGSTOP)
    (tmp_path / "go.a").touch()
    assert first.finish() == [2]


@pytest.mark.parametrize("options", ["", "per_device=3, reuse=True"])
def test_two_busy_sweeps_take_turns(start, machine, tmp_path, options):
    box, log = machine([16384]), tmp_path / "log"
    code = """
        import itertools
        def work(_):
            with open("log", "a") as log:
                log.write("{}")
            time.sleep(0.05)
        for trial in isolate.imap(work, itertools.count(), {}):
            assert trial.ok
    """
    for name in "ab":
        start(box, code.format(name, options))
    wait_for(lambda: log.exists() and "ab" in log.read_text() and "ba" in log.read_text())


def test_idle_processes_give_way_to_a_map_in_the_same_caller(start, machine):
    code = """
        with isolate.Pool(reuse=True) as pool:
            before = pool.submit(os.getpid).result()
            assert pool.submit(os.getpid).result() == before
            isolate.map(where, range(2))
            tell(pool.submit(os.getpid).result() != before)
        stream = isolate.imap(where, range(50), reuse=True)
        next(stream)
        isolate.map(where, range(2))
        tell(1 + sum(trial.ok for trial in stream))
    """
    assert start(machine([16384]), code).finish() == [True, 50]


def test_a_sweep_inside_a_trial_does_not_queue_behind_those_who_wait_for_that_trial(
    start, machine, arrived, tmp_path
):
    box = machine([16384])
    outer = start(box, "tell(isolate.map(lambda name: [stay(name), isolate.map(where, range(2))][1], ['a']))")
    wait_for(lambda: arrived("a"))
    other = start(box, "tell(len(isolate.map(where, [0])))")
    assert waits(other)
    (tmp_path / "go.a").touch()
    assert outer.finish() == [[[box.uuids[0]] * 2]] and other.finish() == [1]


def test_sweeps_inside_packed_trials_stay_within_their_shares(start, machine):
    code = """
        def inner(_):
            meet(2)  # both run at once
            hold(isolate.current().memory_limit)
            meet(2, "full")
            return isolate.current().memory_limit
        def outer(_):
            hold(GIB)
            return isolate.map(inner, [0])[0]
        tell(isolate.map(outer, range(2), per_device=2))
    """
    box = machine([16384])
    assert start(box, code).finish() == [[(8192 - 1524 - 640) << 20] * 2]
    assert not box.events("oom")


def test_without_a_folder_for_bookings_the_sweep_warns_and_runs(start, machine, tmp_path):
    (tmp_path / "file").touch()
    run = start(
        machine([16384]), "tell(len(isolate.map(where, [0])))", ISOLATE_STATE_DIR=str(tmp_path / "file")
    )
    assert run.finish() == [1] and "Set ISOLATE_STATE_DIR" in run.stderr


ENTRY = SweepBookings("", [Booking(["GPU-0"], 1 << 30, [41, 42], False)], {"GPU-0": 5}, ["GPU-1"], 1.5, 2.5)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The folder of bookings, in which a sweep called 1-0123abcd is alive."""
    (folder := tmp_path / "bookings").mkdir()
    monkeypatch.setenv("ISOLATE_STATE_DIR", str(folder))
    with open(folder / "1-0123abcd.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


def test_bookings_are_read_back_and_unknown_fields_are_passed_over(folder):
    ours, other = BookingFiles(), BookingFiles()
    ours.publish(ENTRY)
    assert other.others() == {ours.name: ENTRY}
    named = json.loads((folder / f"{ours.name}.bookings").read_text())
    assert named["version"] == 1 and named["bookings"][0]["size"] == 1 << 30
    (folder / "1-0123abcd.bookings").write_text(json.dumps(named | {"scope": "x", "added_later": 0}))
    assert other.others()["1-0123abcd"] == ENTRY._replace(scope="x")


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ('{"version": 2}', "format 2"),
        ('{"version": 1}', "KeyError"),
        ("", "JSONDecodeError"),
        ('{"version": 1, "bookings": [{"gpus": [], "size": "much"}]}', "much"),
    ],
)
def test_bookings_that_cannot_be_read_are_named_once(folder, content, why):
    (folder / "1-0123abcd.bookings").write_text(content)
    said = []
    files = BookingFiles(said.append)
    assert files.others() == files.others() == {}
    assert len(said) == 1 and why in said[0] and "1-0123abcd" in said[0]


def test_a_sweep_warns_of_bookings_that_it_cannot_read_or_write(start, machine, folder):
    (folder / "1-0123abcd.bookings").write_text("{")
    code = """
        import errno
        def full(*_): raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        Path.write_text = full
        tell(len(isolate.map(where, range(3))))
    """
    run = start(machine([16384]), code)
    assert run.finish() == [3]
    assert run.stderr.count("cannot be read") == run.stderr.count("No space left on device") == 1
