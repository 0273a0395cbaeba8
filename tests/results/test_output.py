"""Trials' output: it never blocks a sweep, never fills the caller's memory, and stays text."""

import pytest

from support import wait_for

PEAK = """
        import resource
        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
"""


def test_awkward_output_stays_text(script, tmp_path):
    run = script(r"""
        def trial(index):
            for percent in range(101):
                os.write(2, b"\r%d%%|###|" % percent)
            os.write(2, b"\n")
            os.write(1, b"bad \xff\xfe bytes\n")
            os.write(1, "split \u00e9\n".encode()[:7]); os.write(1, "split \u00e9\n".encode()[7:])
            print("<b>bold</b> [red]red[/red] [/nothing] \x1b[2J\x1b]0;title\x07cleared")
            print("no newline", end="")
            raise ValueError("[/red] \x1b[31m<i>")

        error = isolate.map(trial, [0], on_error="keep", log_dir="logs")[0]
        tell(str(error))
    """)
    [text] = run.finish()
    assert run.stdout.splitlines()[:4] == [
        "[0] bad \ufffd\ufffd bytes",
        "[0] split \u00e9",
        "[0] <b>bold</b> [red]red[/red] [/nothing] cleared",
        "[0] no newline",
    ]
    assert "[0] 100%|###|\n" in run.stderr and "99%" not in run.stderr + text
    assert "raised ValueError: [/red] <i>" in text
    assert "\x1b" not in run.stdout + run.stderr + text
    assert b"bad \xff\xfe bytes\n" in (tmp_path / "logs" / "trial-0.log").read_bytes()


@pytest.mark.slow
def test_a_gigabyte_of_output_takes_no_memory(script):
    [(values, written, growth)] = script(f"""{PEAK}
        class Counter:
            written = 0
            def write(self, text): self.written += len(text)
            def flush(self): pass

        def trial(ending):
            block = (b"x" * (MIB // 64 - 1) + ending.encode()) * 64
            for _ in range(342):
                sys.stdout.buffer.write(block)
            return "fine"

        isolate.map(abs, [0])
        before, sys.stdout = peak(), (counter := Counter())
        values = isolate.map(trial, ["\\n", "\\r", "x"], n_jobs=3)
        sys.stdout = sys.__stdout__
        tell([values, counter.written // MIB, (peak() - before) // MIB])
    """).finish()
    assert values == ["fine"] * 3
    assert written >= 2 * 342
    assert growth < 64


def test_a_reader_that_is_away_holds_up_no_trial(script, tmp_path):
    run = script(f"""{PEAK}
        def trial(mebibytes):
            if mebibytes:
                wait_for(Path("away").exists)
                for _ in range(mebibytes): print("x" * (MIB - 1))
                Path("printed").touch()

        before = peak()
        for t in isolate.imap(trial, [0, 100], log_dir="logs"):
            Path("away").touch()
            wait_for(Path("printed").exists)
        tell((peak() - before) // MIB)
    """)
    [growth] = run.finish()
    assert growth < 64
    assert f"faster than it was read. All of it is in {tmp_path / 'logs'}." in run.stderr
    log = tmp_path / "logs" / "trial-1.log"
    assert log.stat().st_size == 100 << 20
    log.unlink()


@pytest.mark.parametrize("reuse", [False, True])
def test_each_trial_has_its_own_log(script, tmp_path, reuse):
    run = script(f"""
        import ctypes, subprocess

        def trial(index):
            print("python", index, "attempt", isolate.current().attempt)
            subprocess.run(["echo", "child", str(index)])
            ctypes.CDLL(None).puts(b"C %d" % index)
            assert index != 1, "broken"

        isolate.map(trial, range(3), n_jobs=1, reuse={reuse}, retries=1, on_error="keep", log_dir="a/b", output="quiet")
    """)
    run.finish()
    logs = [(tmp_path / "a/b" / f"trial-{index}.log").read_text() for index in range(3)]
    assert run.stdout == ""
    assert logs[::2] == [f"python {index} attempt 1\nchild {index}\nC {index}\n" for index in (0, 2)]
    assert "python 1 attempt 1" in logs[1] and "python 1 attempt 2" in logs[1]
    assert logs[1].count("isolate: trial 1 raised AssertionError: broken") == 2


def test_output_is_shown_and_logged_while_the_trial_runs(script, tmp_path):
    run = script("""
        isolate.map(lambda _: print("epoch 1") or wait_for(Path("gate").exists), [0], log_dir=".")
    """)
    wait_for(lambda: run.stdout == "[0] epoch 1\n")
    assert (tmp_path / "trial-0.log").read_text() == "epoch 1\n"
    (tmp_path / "gate").touch()
    run.finish()


def test_a_log_that_cannot_be_written_costs_no_result(script):
    run = script("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MIB, 8 * MIB))
        tell(isolate.map(lambda x: print("x" * 9 * MIB) or x, range(3), log_dir="logs", output="quiet"))
    """)
    assert run.finish() == [[0, 1, 2]]
    assert run.stderr.count("Some output could not be written") == 1
