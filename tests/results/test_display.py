"""What a sweep shows on a terminal and in a log file."""

import fcntl
import os
import re
import select
import signal
import struct
import termios
import textwrap
import time
import unicodedata

import numpy as np
import pytest

from isolate import Results, Trial, TrialFailed
from isolate._api.options import Options
from isolate._engine.events import Running, Status
from isolate._results.live import Display
from isolate._results.live.screen import Screen
from isolate._results.live.tally import Tally
from isolate._results.live.view import view_of
from isolate._results.results import AttemptRecord
from isolate._results.table_row import row_of
from isolate._workers.protocol import GpuReading
from support import wait_for

GIB = 1 << 30


class Terminal:
    """A pseudo-terminal of 80 by 24, and what a screen attached to it would show."""

    _TOKEN = re.compile(r"\x1b\[([\d;]*)([A-Za-z])|\x1b([^\[])|(.)", re.DOTALL)

    def __init__(self):
        self.master, self.slave = os.openpty()
        fcntl.ioctl(self.slave, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
        self.raw = b""

    def lines(self):
        while select.select([self.master], [], [], 0.02)[0]:
            self.raw += os.read(self.master, 1 << 16)
        rows, y, x, saved = {}, 0, 0, None
        for number, command, escape, char in self._TOKEN.findall(self.raw.decode(errors="replace")):
            if command == "A":
                y -= int(number)
            elif command in ("J", "K"):
                rows[y] = rows.get(y, [])[:x]
                rows = {n: row for n, row in rows.items() if n <= y or command == "K"}
            elif escape == "7":
                saved = y, x
            elif escape == "8":
                y, x = saved
            elif escape == "D" or char == "\n":
                y += 1
            elif char == "\r":
                x = 0
            elif char:
                cells = [char, ""] if unicodedata.east_asian_width(char) == "W" else [char]
                y, x = (y + 1, 0) if x + len(cells) > 80 else (y, x)
                row = rows.setdefault(y, [])
                row += " " * (x - len(row))
                row[x : x + len(cells)] = cells
                x += len(cells)
            else:
                assert command == "m", "a code that changes the terminal's state"
        return (
            "\n".join("".join(rows.get(n, [])) for n in range(max(rows, default=0) + 1)).rstrip().split("\n")
        )

    def wait(self, pattern):
        return wait_for(lambda: re.search(pattern, "\n".join(lines := self.lines())) and lines, limit=60)


@pytest.fixture
def terminal(script):
    """Start a script whose standard output and error are `terminal`."""
    terminal = Terminal()

    def start(code, env=None, **settings):
        attach = (
            f"for fd in (1, 2): os.dup2(os.open({os.ttyname(terminal.slave)!r}, os.O_WRONLY | os.O_NOCTTY), fd)\n"
            "sys.stdout.reconfigure(line_buffering=True)\n"
        )
        env = {"TERM": "xterm", "PYTHONIOENCODING": "utf-8", **(env or {})}
        return script(attach + textwrap.dedent(code), env=env, **settings)

    terminal.start = start
    yield terminal
    os.close(terminal.master)
    os.close(terminal.slave)


@pytest.fixture
def clock(monkeypatch):
    """Let a test move time on: `clock[0] += 30`."""
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def test_a_terminal_shows_each_gpu_with_its_trials_and_is_left_clean(terminal, machine, tmp_path):
    run = terminal.start(
        """
        def f(x):
            if x == 1: raise ValueError("[bold]bad[/]")
            if x > 1:
                isolate.report(loss=9)
                isolate.report(loss=x / 10, note="[red]<b>\\x1b[2J", wide="語" * 40)
                wait_for(Path("go").exists)
        isolate.map(f, {"x": range(6)}, per_device=2, on_error="keep")
        """,
        on=machine([16384, 8192]),
    )
    lines = terminal.wait(
        r"(?s)1 of 6 done, 1 failed, 4 running, about \d+ s left(.*note=){4}.*as of .* \S+:\d\d \S"
    )
    assert lines[0] == "isolate: Trial 1 (x=1) raised ValueError: [bold]bad[/]"
    assert re.fullmatch(
        r"    at script_0.py, line \d+, in f: if x == 1: raise ValueError\(.*\)", lines.pop(1)
    )
    assert re.fullmatch(r"as of \d{4}-\d\d-\d\d \d\d:\d\d:\d\d \S+", lines.pop())
    assert len(lines) == 9  # no row has wrapped
    assert re.fullmatch(r"GPU 0 .* 0.\d of 16.0 GiB, 0% busy", lines[3])
    assert re.fullmatch(r"GPU 1 .* 0.\d of 8.0 GiB, 0% busy", lines[6])
    for line in lines[4:6] + lines[7:]:
        assert re.match(r"  trial (\d) .* s  loss=0.\1, note='\[red\]<b>\\x1b\[2J'", line)
    (tmp_path / "go").touch()
    run.finish()
    [_, _, last] = terminal.lines()
    assert last.startswith("isolate: 5 of 6 done, 1 failed in ")


def test_prints_logs_and_unfinished_lines_stay_whole_above_the_view(terminal, tmp_path):
    run = terminal.start("""
        import logging
        logging.basicConfig(format="%(message)s")  # holds on to sys.stderr, as Optuna's handler does
        def f(x):
            wait_for(Path(f"go{x}").exists)
            print("from", x)
        print("before...", end="")
        for trial in isolate.imap(f, range(3), n_jobs=1):
            logging.warning("logged\\ntwice")
            print("half", end=" ", flush=True)
            print("whole")
        print("write" in vars(sys.stdout), "write" in vars(sys.stderr))
    """)
    for number in range(3):
        terminal.wait(f"{number} of 3 done, 1 running")
        (tmp_path / f"go{number}").touch()
    run.finish()
    *lines, summary, hooked = terminal.lines()
    expected = "".join(f"[{n}] from {n}\nlogged\ntwice\nhalf whole\n" for n in range(3))
    assert lines == f"before...{expected}".splitlines()
    assert summary.startswith("isolate: 3 of 3 done")
    assert hooked == "False False"


def test_ctrl_c_takes_the_view_away_on_an_ascii_terminal(terminal):
    run = terminal.start(
        """
        try: isolate.map(time.sleep, [0, 600], n_jobs=1)
        except KeyboardInterrupt: print("stopped")
        """,
        env={"PYTHONIOENCODING": "ascii"},
    )
    terminal.wait(r"#+-+  1 of 2 done, 1 running")
    run.process.send_signal(signal.SIGINT)
    run.finish()
    [summary, last] = terminal.lines()
    assert summary.startswith("isolate: 1 of 2 done, 1 cancelled in ")
    assert last == "stopped"


def test_a_pool_draws_only_when_asked_and_from_its_own_thread(terminal, tmp_path):
    run = terminal.start("""
        with isolate.Pool() as pool: pool.submit(time.sleep, 1).result()
        isolate.map(time.sleep, [1], progress=False)
        print("nothing so far")
        with isolate.Pool(progress=True) as pool:
            pool.submit(wait_for, Path("go").exists)
            wait_for(Path("seen").exists)
            print("from the\\nmain thread")
            Path("go").touch()
    """)
    terminal.wait("0 done, 1 running")
    assert terminal.raw.startswith(b"nothing so far")
    (tmp_path / "seen").touch()
    run.finish()
    *lines, summary = terminal.lines()
    assert lines == ["nothing so far", "from the", "main thread"]
    assert summary.startswith("isolate: 1 done in ")


def test_a_log_file_gets_failures_when_they_happen_and_no_codes(script, tmp_path):
    run = script("""
        def f(x):
            if x == 0: raise KeyError("\\x1b[31m<b>")
            os.write(1, b"\\x1b[1m[red]<b>\\xff\\n 10%\\r 50%\\r100%\\nno newline")
            wait_for(Path("go").exists)
        isolate.map(f, range(2), n_jobs=2, on_error="keep")
    """)
    wait_for(lambda: "isolate: Trial 0 (0) raised KeyError" in run.stderr)
    (tmp_path / "go").touch()
    run.finish()
    assert run.stdout == "[1] [red]<b>\ufffd\n[1] 100%\n[1] no newline\n"
    assert "\x1b" not in run.stderr


def test_a_log_file_gets_nothing_from_a_quick_sweep_and_little_from_a_long_one(capsys, clock):
    quick = Display(Options(), 1)
    quick.finished(Trial(0, {}))
    clock[0] += 10
    quick.refresh(Status())
    quick.close(Status())
    assert capsys.readouterr() == ("", "")

    long = Display(Options(), 3600)
    for index in range(3600):
        clock[0] += 1
        long.finished(Trial(index, {}))
        long.refresh(Status())
    long.close(Status())
    long.close(Status())
    lines = capsys.readouterr().err.splitlines()
    assert 5 < len(lines) < 15
    assert re.match(r"isolate: 3[01] of 3600 done, 0 running", lines[0])
    assert [line.startswith("isolate: 3600 of 3600 done in") for line in lines[-2:]] == [False, True]


def test_failures_and_retries_do_not_flood_but_a_new_cause_is_shown(capsys, clock):
    display = Display(Options(), None)
    for index in range(500):
        display.retrying(index, "raised KeyError")
        display.finished(Trial(index, {}, error=TrialFailed("raised KeyError")))
    display.finished(Trial(500, {}, error=TrialFailed("died of SIGSEGV")))
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 8
    assert lines[-1] == "isolate: Trial 500 died of SIGSEGV"
    for index in range(501, 1000):
        display.finished(Trial(index, {}, error=TrialFailed(f"raised KeyError: {index}")))
    clock[0] += 60
    display.finished(Trial(1000, {}, error=TrialFailed("much later")))
    display.close(Status())
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 18
    assert lines[-2:] == ["isolate: Trial 1000 much later", "isolate: 980 more failures not shown."]


def test_a_trial_is_starting_until_its_initializer_is_done(terminal, tmp_path):
    run = terminal.start("""
        def until(name): wait_for(Path(name).exists)
        isolate.map(until, ["end"], initializer=until, initargs=("begin",))
    """)
    terminal.wait(r"(?s)0 of 1 done, 1 starting, .*trial 0 .* s  starting  'end'")
    (tmp_path / "begin").touch()
    terminal.wait(r"(?s)0 of 1 done, 1 running, .*trial 0 .* s  'end'")
    (tmp_path / "end").touch()
    run.finish()


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_sweep_outlives_its_terminal(terminal, tmp_path, unbuffered):
    run = terminal.start(
        """
        def f(x):
            wait_for(Path("closed").exists)
            print("epoch", x)
            time.sleep(0.3)  # so that the view is drawn again
            return x
        Path("values").write_text(str(list(isolate.map(f, range(3), n_jobs=1))))
        """,
        env={"PYTHONUNBUFFERED": unbuffered},
    )
    terminal.wait("1 running")
    with open(os.devnull) as null:
        os.dup2(null.fileno(), terminal.master)
    (tmp_path / "closed").touch()
    run.process.wait(60)
    assert (tmp_path / "values").read_text() == "[0, 1, 2]"


def test_a_screen_that_fails_gives_way_to_plain_lines(capsys, monkeypatch):
    class Broken(Screen):
        delay = 0

        def draw(self, view):
            raise KeyError("font")

    monkeypatch.setattr("isolate._results.live.display.find_screen", Broken)
    display = Display(Options(), 1)
    display.refresh(Status())
    display.finished(Trial(0, {}))
    display.close(Status())
    failed, last = capsys.readouterr().err.splitlines()
    assert "The live view failed (KeyError('font'))" in failed and last.startswith("isolate: 1 of 1 done")


def test_a_closed_stream_does_not_end_the_sweep(script, tmp_path):
    script("""
        sys.stdout.close()
        sys.stderr.close()
        results = isolate.map(lambda x: print(x) or 1 / x, [0, 1], on_error="keep", progress=True)
        isolate.map(lambda _: os.environ.update(CUDA_VISIBLE_DEVICES="7"), [0])  # it warns
        Path("value").write_text(str(results[1]))
    """).finish()
    assert (tmp_path / "value").read_text() == "1.0"


def test_time_left_counts_waves_and_not_resumed_trials():
    tally = Tally()
    start = tally.opened
    for index in range(100):
        tally.add(row_of(Trial(index, {}, history=(AttemptRecord(start - 9999, 1, "", (), (), "ok"),))))
    assert tally.seconds_left(112, [], start) is None
    for index in range(100, 104):
        tally.add(row_of(Trial(index, {}, history=(AttemptRecord(start, 60, "", (), (), "ok"),))))
    second_wave = [Running(index, "", (), start + 60, {}) for index in range(104, 108)]
    assert tally.seconds_left(112, second_wave, start + 90) == pytest.approx(90)
    assert tally.seconds_left(None, second_wave, start + 90) is None


@pytest.mark.parametrize("gpus", [1, 8, 64])
def test_the_view_fits_its_rows_and_says_what_it_leaves_out(gpus):
    cards = tuple((f"node{n // 8}", GpuReading(f"u{n}", n % 8, 16 * GIB, used=4 * GIB)) for n in range(gpus))
    running = tuple(Running(n, cards[n % gpus][0], (f"u{n % gpus}",), 0, {}) for n in range(20 * gpus))
    view = view_of(Tally(), None, Status(running, cards), {0: {"lr": 0.1}}, rows=14)
    assert sum(1 + len(device.trials) for device in view.devices) <= 14
    first, last = view.devices[0], view.devices[-1]
    assert first.fill == 0.25
    if gpus == 1:
        assert (first.note, first.trials[0].params) == ("4.0 of 16.0 GiB, 7 more running", "lr=0.1")
    else:
        assert first.note == "4.0 of 16.0 GiB, 20 running"
        assert (first.name, last.name) == (
            ("GPU 0", "GPU 7") if gpus == 8 else ("node0 GPU 0", "and 51 more")
        )


def test_the_view_says_when_the_sweep_waits_and_when_a_gpu_is_lost():
    status = Status(gpus=(("host", GpuReading("u", 0, 0, lost=True)),), waiting=True)
    view = view_of(Tally(), 2, status, {}, rows=14)
    assert view.headline == "0 of 2 done, 0 running, waiting for room on a GPU"
    assert view.devices[0].note == "lost"


def ended(index, began, seconds, error=None, **facts):
    return Trial(index, {}, error=error, history=(AttemptRecord(began, seconds, "", (), (), ""),), **facts)


def test_an_early_failure_does_not_shorten_the_time_left():
    tally = Tally()
    start = tally.opened
    tally.add(row_of(ended(0, start, 0.4, TrialFailed("bad"))))
    first_wave = [Running(index, "", (), start, {}) for index in (1, 2)]
    assert tally.seconds_left(21, first_wave, start + 5) is None
    for index in (1, 2):
        tally.add(row_of(ended(index, start, 20)))
    second_wave = [Running(index, "", (), start + 20, {}) for index in (3, 4)]
    assert tally.seconds_left(21, second_wave, start + 20) == pytest.approx(180, rel=0.02)


def test_the_view_counts_pruned_trials_and_says_how_busy_a_card_is():
    tally = Tally()
    for index, facts in enumerate([{}, {"pruned": True}, {"pruned": True}, {"error": TrialFailed("bad")}]):
        tally.add(row_of(Trial(index, {}, **facts)))
    view = view_of(tally, 4, Status(gpus=(("", GpuReading("u", 0, GIB, utilization=0.15)),)), {}, rows=14)
    assert view.headline.startswith("1 of 4 done, 2 pruned, 1 failed, ")
    assert (view.fill, view.failures) == (1, "1 failed")
    assert view.devices[0].note == "0.0 of 1.0 GiB, 15% busy"


def test_a_bar_moves_into_its_trials_row_when_rows_are_short():
    status = Status(tuple(Running(n, "", (), 0, {}) for n in range(4)))
    bar = "50%|##  | 2/4"
    roomy, tight = (
        view_of(Tally(), 4, status, {}, rows, lambda _: [bar]).devices[0].trials for rows in (9, 8)
    )
    assert [(row.metrics, row.bar) for row in roomy] == [("", bar)] * 4
    assert [(row.metrics, row.bar) for row in tight] == [("50% 2/4", "")] * 4


SETTINGS = {f"setting_{n}": n for n in range(25)}


def test_what_varies_comes_first_on_a_terminal_with_its_bars(terminal, tmp_path):
    run = terminal.start(f"""
        from tqdm import trange
        def f(lr, **settings):
            assert lr, "zero"
            for _ in trange(2, desc="epochs"):
                for _ in trange(3, desc="batches", leave=False):
                    wait_for(Path("go").exists)
        Path("error").write_text(str(isolate.map(f, {{**{SETTINGS}, "lr": [0, 0.5]}}, on_error="keep")[0]))
    """)
    terminal.wait(r"trial 1 .* s  lr=0.5, setting_0=0.*\n    epochs: 0% 0/2 .*  batches: 0% 0/3")
    (tmp_path / "go").touch()
    run.finish()
    assert (tmp_path / "error").read_text().startswith("Trial 0 (lr=0, setting_0=0")
    lines = terminal.lines()
    assert lines[0].startswith("isolate: Trial 0 (lr=0, setting_0=0")
    assert [line[:16] for line in lines if "epochs" in line or "batches" in line] == ["[1] epochs: 100%"]


def test_tables_lead_with_what_varies_and_the_value():
    results = Results(Trial(n, {**SETTINGS, "<b>": "<i>", "lr": n / 100}, n) for n in range(40))
    table = results._repr_html_()
    assert re.findall("<th>(.*?)</th>", table.partition("</thead>")[0]) == ["trial", "lr", "value"]
    assert "setting_24=24, &lt;b&gt;=&#x27;&lt;i&gt;&#x27;" in table
    assert list(results.to_pandas().columns[:28]) == ["lr", "value", *SETTINGS, "<b>"]
    wide = Results(Trial(n, dict.fromkeys(SETTINGS, n), n) for n in range(2))
    assert "<th>...</th><th>value</th>" in wide._repr_html_()


def test_parameters_that_cannot_be_compared_count_as_varying():
    class Dotted(dict):
        __getattr__ = dict.__getitem__

    def point():
        return {**SETTINGS, "config": Dotted(), "arrays": [np.ones(2)]}

    assert list(Results([Trial(0, point()), Trial(1, point())]).to_pandas())[:3] == [
        "config",
        "arrays",
        "value",
    ]


def test_tables_mark_pruned_trials():
    results = Results([Trial(0, {}, 1.0), Trial(1, {}, pruned=True)])
    assert results.to_pandas()["pruned"].tolist() == [False, True]
    assert results._repr_html_().count(">pruned</td>") == 1


def test_the_table_leaves_out_a_metric_that_only_repeats_the_value():
    table = Results([Trial(0, {}, {"acc": 0.5, "loss": 1}, metrics={"acc": 0.5, "loss": 2})])._repr_html_()
    assert re.findall("<th>(.*?)</th>", table) == ["trial", "acc", "loss", "metric_loss", "0"]
