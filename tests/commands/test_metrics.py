"""A metric is the last one that the program printed."""

import contextlib
import random
import re
import sys
import time

import pytest

import isolate
from isolate._commands.metrics import Matcher


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trial_of(tmp_path, name, text, pattern=r"acc: (\S+)", **options):
    (tmp_path / name).write_text(text)
    command = isolate.command(
        [sys.executable if name.endswith(".py") else "bash", name], metrics={"acc": pattern}
    )
    return isolate.map(command, [{}], directory="runs", **options).trials[0]


@pytest.mark.parametrize("has_narrow_pipes", [True, False])
def test_reports_come_in_the_order_of_printing_across_both_streams(monkeypatch, capsys, has_narrow_pipes):
    if not has_narrow_pipes:  # as on a Mac
        monkeypatch.setattr("isolate._system.pipes.narrow_pipe", lambda: None)
    seen, choose = [], random.Random(0).choice
    monkeypatch.setattr("isolate._context.report", lambda acc: seen.append(acc))
    lines = "; ".join(f"echo acc: {n} >&{choose('12')}" for n in range(500))
    assert isolate.command(["sh", "-c", lines], metrics={"acc": r"acc: (\S+)"})() == {"acc": 499}
    assert seen == list(range(500)) and bool(capsys.readouterr().err) == has_narrow_pipes


@pytest.mark.usefixtures("both_ways")
def test_a_bar_that_closes_after_the_final_score_does_not_replace_it(tmp_path):
    text = r"""printf '\r50%% acc: 0.1 ' >&2; echo acc: 0.9; echo >&2; printf '\rsaving' >&2"""
    assert trial_of(tmp_path, "bar.sh", text, r"(?:^|% )acc: (\S+)").value == {"acc": 0.9}


@pytest.mark.usefixtures("both_ways")
def test_a_filter_that_outlives_the_script_is_read_to_its_end(tmp_path):
    text = 'exec > >(while read line; do sleep 0.2; echo "> $line"; done)\necho acc: 0.1; echo acc: 0.9; echo bye'
    trial = trial_of(tmp_path, "filtered.sh", text)
    assert trial.value == {"acc": 0.9} and "> bye" in (trial.directory / "trial.log").read_text()


@pytest.mark.usefixtures("both_ways")
def test_a_script_may_close_every_descriptor(tmp_path):
    text = """import os, isolate
os.closerange(3, 4096)
for fd in range(3, 256):
    try: os.close(fd)
    except OSError: pass
files = [open(f"own-{n}", "w") for n in range(20)]
isolate.report(loss=1)
print("acc: 0.9")
"""
    assert trial_of(tmp_path, "daemon.py", text).value == {"acc": 0.9, "loss": 1}
    assert {path.read_text() for path in tmp_path.glob("own-*")} == {""}


def test_text_among_numbers_is_pointed_out(tmp_path):
    with pytest.warns(isolate.IsolateWarning, match="'acc' is the text 'improved' in trial 0"):
        trial_of(tmp_path, "words.sh", "echo acc: 0.9; echo acc: improved")
    with pytest.warns(isolate.IsolateWarning, match="leave the ']' out"):
        trial_of(tmp_path, "words.sh", "echo [acc: 0.9]")


def last_of(pattern, text, piece=4096):
    matcher, data = Matcher({"m": re.compile(pattern)}), text.encode()
    pieces = [*(data[at : at + piece] for at in range(0, len(data), piece)), b""]
    return [found["m"] for each in pieces for found in matcher.feed(1, each)]


@pytest.mark.parametrize(
    "pattern", [r"acc=([\d.]+)", r".*acc=([\d.]+)", r"([\d.]+);", r"(?i)\S*ACC=([\d.]+).*"]
)
def test_a_value_is_found_whole_wherever_it_lies_in_a_long_line(pattern):
    began = time.process_time()
    for before in (0, 64_500, 65_530, 97_275, 98_296, 200_000):
        for piece in (4096, 1 << 20):
            assert last_of(pattern, "x" * before + "acc=0.12345;" + "y" * 150_000, piece) == [0.12345]
    assert time.process_time() - began < 3  # one such line takes longer if every start is tried


def test_guarding_a_leading_repeat_changes_no_match():
    generator = random.Random(0)
    patterns = [
        r".*a(\d)",
        r".*?a(\d)",
        r"(\d+)a",
        r"\s*(\d)",
        r"[ab]+(\d)|(b)",
        r"(?:\d+)(a)",
        r"(\d+a)+",
        r"(\d+)a\1",
    ]
    for pattern in patterns * 100:
        line = "".join(generator.choices("ab12 ", k=12))
        expected = []
        with contextlib.suppress(IndexError):
            expected = [next(filter(None, list(re.finditer(pattern, line))[-1].groups()))]
        assert list(map(str, last_of(pattern, line))) == expected, (pattern, line)
