"""Progress bars, as their libraries really draw them: each leaves one line."""

import io
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from isolate._results.lines import Lines, Tail
from isolate._results.live.streams import Streams

EAGER = {"mininterval": 0, "miniters": 1, "bar_format": "{desc} {percentage:.0f}% {n}/{total}"}


def nested(file, leave, depth=2):
    def loop(level):
        for _ in tqdm(range(3), "abc"[level], file=file, leave=leave or not level, **EAGER):
            if level + 1 < depth:
                loop(level + 1)

    loop(0)


def with_messages(file):
    for epoch in tqdm(range(2), "a", file=file, **EAGER):
        for _ in tqdm(range(3), "b", file=file, leave=False, **EAGER):
            pass
        tqdm.write(f"epoch {epoch}", file=file)


def one_after_another(file):
    for name in "ab":
        for _ in tqdm(range(3), name, file=file, **EAGER):
            pass
        print("then\n", file=file)


def validating(file):
    with tqdm(desc="a", total=3, file=file, **EAGER) as bar:
        bar.update(3)
        for _ in tqdm(range(3), "b", file=file, leave=False, **EAGER):
            pass


def with_rich(file):
    from rich.console import Console
    from rich.progress import Progress

    console = Console(file=file, force_terminal=True, _environ={"TERM": "xterm"})
    with Progress("{task.description} {task.completed}", console=console, auto_refresh=False) as progress:
        outer, inner = progress.add_task("a"), progress.add_task("b")
        for epoch in range(2):
            for _ in range(3):
                progress.update(inner, advance=1, refresh=True)
            console.print("epoch", epoch)
            progress.update(outer, advance=1, refresh=True)


A, B, C = (f"{name} 100% 3/3" for name in "abc")
PROGRAMS = {
    "inner bars vanish": (lambda file: nested(file, False), [A]),
    "inner bars stay": (lambda file: nested(file, True), [B, B, B, A]),
    "three deep": (lambda file: nested(file, False, 3), [A]),
    "three deep, all stay": (lambda file: nested(file, True, 3), [C, C, C, B] * 3 + [A]),
    "messages": (with_messages, ["epoch 0", "epoch 1", "a 100% 2/2"]),
    "in a row": (one_after_another, [A, "then", "", B, "then"]),
    "below a full bar": (validating, [A]),
    "rich": (with_rich, ["epoch 0", "epoch 1", "a 2", "b 6"]),
    "by hand": (lambda file: file.write("1%\r50%\r99%\r\ncrlf\r\n|\b/\b-\bdone\n"), ["99%", "crlf", "done"]),
}


def written(program):
    program(file := io.StringIO())
    return file.getvalue().encode()


def fed(pieces):
    lines = Lines()
    texts = [*map(lines.feed, pieces), lines.end()]
    return "\n".join(text for text in texts if text is not None).rstrip("\n").split("\n")


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_bar_leaves_one_line_wherever_the_pipe_cuts_its_output(name):
    program, expected = PROGRAMS[name]
    data = written(program)
    assert fed(data[at : at + 1] for at in range(len(data))) == expected
    for at in range(0, len(data), 7):
        assert fed([data[:at], data[at:]]) == expected


@given(
    st.lists(st.sampled_from(["a", "é", "\n", "\r", "\b", "\x1b", "[", "A", "\x1b[A", "\x1b[2B", "\x1b[J"]))
)
def test_any_output_becomes_harmless_text(parts):
    assert not re.search("[\x00-\x09\x0b-\x1f]", "".join(fed(part.encode() for part in parts)))


def test_a_bar_is_held_back_only_until_other_output_or_silence(monkeypatch):
    streams = Streams()

    def texts(stream, data):
        return [said.text for said in streams.feed(0, 0, stream, data)]

    assert texts(1, b"one\n\ntwo\nthr") == ["one\n\ntwo"]
    assert texts(2, b"\r 50%") == []
    assert streams.bars(0) == ["50%"]
    assert texts(2, b"\r100%\n") == []  # an inner bar may be about to be drawn
    assert texts(1, b"ee\n") == ["100%", "three"]
    assert texts(2, b"\rstep 7\n") == streams.at_rest() == []
    later = time.monotonic() + 60
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert [said.text for said in streams.at_rest()] == ["step 7"]
    assert streams.bars(0) == streams.end(0) == []


def test_the_outer_bar_stays_in_view_while_the_inner_is_drawn():
    lines = Lines()
    lines.feed(b"\router\n\rinner")
    assert lines.bars() == ["outer", "inner"]


def test_the_last_output_keeps_prints_out_of_bars():
    tail = Tail(30)
    for piece in [(1, b"old\n" * 99), (1, b"\n" * 30), (2, b"\r 10%"), (1, b"val 1\n"), (2, b"\r 40%")]:
        tail.add(*piece)
    assert [line for line in tail.lines() if line] == ["val 1", " 40%"]


def test_twenty_trials_with_nested_bars_print_twenty_lines(script):
    run = script("""
        from tqdm.auto import trange
        def f(x):
            for epoch in trange(4, desc="epochs", mininterval=0):
                for _ in trange(10, desc="batches", leave=False, mininterval=0):
                    assert (x, epoch) != (20, 3)
        isolate.map(f, range(20))
        tell(str(isolate.map(f, [20], on_error="keep", output="quiet", progress=False)[0]))
    """)
    [error] = run.finish()
    lines = [line for line in run.stderr.splitlines() if not line.startswith("isolate:")]
    assert sorted(int(re.match(r"\[(\d+)\] epochs: 100%.* 4/4 ", line)[1]) for line in lines) == [*range(20)]
    assert error.partition("Last output:")[2].count("epochs") == 1
