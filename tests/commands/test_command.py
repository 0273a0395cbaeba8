"""`isolate.command`: arguments, metrics, failures, and scripts that behave as from a shell."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import client
import isolate
from isolate._commands import locating, reading
from isolate._commands.metrics import Matcher, checked
from support import is_alive

ON_PATH = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
AWKWARD = [
    "a b",
    "it's",
    '"q"',
    "$(touch pwned)",
    "`id`; x",
    "{x}",
    "{{}}",
    "${HOME}",
    "",
    "-",
    "é\n*",
    "\\1",
]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write the user's files in the working folder, where `python` is ours."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", ON_PATH["PATH"])

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))

    return write


@pytest.fixture
def installed(write, tmp_path, monkeypatch):
    """An installed package that reads a variable as it is imported, and notes who imported it."""
    write("site-packages/heavy.py", "import os\nMODE, PID = os.environ.get('MODE'), os.getpid()")
    write("site-packages/setter.py", "import os\ndef apply(): os.environ['MODE'] = 'set'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))


def test_a_value_reaches_the_program_as_one_unchanged_argument(write):
    write("show.py", "import sys, isolate\nisolate.report(argv=sys.argv[1:])")
    write("show.sh", 'printf %s "$1" > "arg.$2"')
    results = isolate.map(
        isolate.command("python show.py {x} '--x={x} !' '{\"a\": 1}' ${x} {}"), {"x": AWKWARD}
    )
    assert [value["argv"] for value in results] == [
        [x, f"--x={x} !", '{"a": 1}', "${x}", "{}"] for x in AWKWARD
    ]
    isolate.map(isolate.command(["sh", "show.sh", "{x}", "{index}"]), {"x": AWKWARD})
    assert [Path(f"arg.{index}").read_text() for index in range(len(AWKWARD))] == AWKWARD
    line = """cd . && printf %s {x} "<{x}>" '<{x}>' > line.{index}"""
    isolate.map(isolate.command(["sh", "-ec", line]), {"x": AWKWARD})
    assert [Path(f"line.{index}").read_text() for index in range(len(AWKWARD))] == [
        f"{x}<{x}><{x}>" for x in AWKWARD
    ]
    assert not Path("pwned").exists()


def test_what_only_a_shell_or_a_format_would_expand_is_refused(write, recwarn):
    write("a.csv", "")
    isolate.command("echo '$PATH' \"*.csv\" ${oc.env:x} *.none {a:1} {a} price$")
    assert not recwarn
    for word in ("$PATH/x", "*.csv", "{lr:.0e}"):
        with pytest.raises(ValueError, match=re.escape(f"the command has {word}, but")):
            isolate.command(f"echo {{lr}} {word}")


@pytest.mark.usefixtures("both_ways")
def test_a_wrapper_that_does_not_wait_is_pointed_out(write, recwarn):
    isolate.map(isolate.command(["sh", "-c", "true & wait"]), [{}])
    assert not recwarn
    isolate.map(isolate.command(["sh", "-c", "sleep 600 > log 2>&1 &"]), [{}])
    assert "with `wait`" in str(recwarn.pop().message)


def test_the_trials_placeholders(write):
    write("show.py", "import sys, isolate\nisolate.report(argv=sys.argv[1:], seed=isolate.current().seed)")
    show = isolate.command("python show.py {directory} {index} {seed} {model.lr}")
    results = isolate.map(show, {"model.lr": [1, 2]}, seed=3, directory="runs")
    for trial in results.trials:
        expected = [trial.directory, trial.index, trial.value["seed"], trial.params["model.lr"]]
        assert trial.value["argv"] == list(map(str, expected))
    assert len({int(value["argv"][2]) for value in isolate.map(show, {"model.lr": [1, 1]})}) == 2
    assert isolate.map(show, {"seed": ["mine"]}, fixed={"model.lr": 5})[0]["argv"][2:] == ["mine", "5"]


@pytest.mark.parametrize(
    ("template", "grid", "kind", "words"),
    [
        ("python ok.py {lrr}", {"lr": [1]}, ValueError, "no parameter is called 'lrr'. Did you mean 'lr'"),
        ("python ok.py {lr}", [{"lr": 1}, {"lr": 1, "wd": 2}], ValueError, "the command has no {wd}"),
        ("python ok.py {lr:.2f}", {"lr": [1]}, ValueError, "the command has no {lr}"),
        ("python ok.py {lr}", [1], TypeError, "maps its placeholders to values"),
        ("python ok.py {lr}", {"lr": ["a", "\0"]}, ValueError, "NUL"),
        (["sh", "-c", 'echo "$(cat {x})"'], {"x": ["a b"]}, ValueError, "cannot be quoted"),
        ("python okk.py", [{}], FileNotFoundError, "Did you mean 'ok.py'"),
        ("python {name}.py", {"name": ["ok", "gone"]}, FileNotFoundError, "'gone.py' does not exist"),
        ("python -m no.such", [{}], FileNotFoundError, "no module 'no.such'"),
        ("bash gone.sh", [{}], FileNotFoundError, "'gone.sh' does not exist"),
        ("no-such-program", [{}], FileNotFoundError, "is not on PATH"),
        ("./ok.py", [{}], FileNotFoundError, "is not executable"),
        ("python ok.py > log", [{}], ValueError, "no shell runs it"),
        ("python 'ok.py", [{}], ValueError, "No closing quotation"),
        ("CUDA_VISIBLE_DEVICES=0 python ok.py", [{}], ValueError, "choose GPUs with devices="),
        ("", [{}], ValueError, "empty"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(write, template, grid, kind, words):
    write("ok.py", "open('ran', 'w')")
    with pytest.raises(kind, match=re.escape(words)):
        isolate.map(isolate.command(template), grid)
    assert not Path("ran").exists()


@pytest.mark.parametrize("step", [1, 7, 1 << 16])
def test_metrics_do_not_depend_on_where_the_output_is_cut(step):
    patterns = {
        "loss": r"loss=(\S+)",
        "acc": r"^précision: ([0-9.]+)",
        "best": r"best (\w+)$",
        "n": r"n=(\d+)",
    }
    output = (
        "\r10% loss=0.5\r20% loss=\x1b[1m1e-3\x1b[0m \r\nprécision: 0.93.\nbest model\r\nn=1 n=12e-1".encode()
    )
    matcher = Matcher(checked(patterns))
    pieces = [*(output[at : at + step] for at in range(0, len(output), step)), b""]
    found = [metrics for piece in pieces for metrics in matcher.feed(1, piece)]
    assert found == [{"loss": 0.5}, {"loss": 0.001}, {"acc": 0.93}, {"best": "model"}, {"n": 1.2}]


def test_a_line_without_end_takes_bounded_memory_and_cuts_no_number():
    matcher, found = Matcher(checked({"n": r"n: (\d+)"})), []
    for piece in [*[b"x" * 70_000] * 20, b"x" * 70_000 + b" n: 12", b"345 " + b"y " * 40_000, b""]:
        found += matcher.feed(1, piece)
        assert len(matcher._streams[1]._begun) <= 1 << 16
    assert found == [{"n": 12345}]


def test_metrics_come_from_any_writer_and_join_the_reports(write):
    code = """
        import ctypes, os, sys, isolate
        print("err 1", file=sys.stderr)
        ctypes.CDLL(None).printf(b"c 2")
        os.system("echo child 3")
        isolate.report(told=[4])
    """
    write("train.py", code)
    metrics = {name: rf"{name} (\d)" for name in ("err", "c", "child", "never")}
    with pytest.warns(isolate.IsolateWarning, match="'never' matched no line"):
        [trial] = isolate.map(isolate.command("python train.py", metrics), [{}]).trials
    assert trial.value == trial.metrics == {"err": 1, "c": 2, "child": 3, "told": [4]}


def test_every_way_to_end(write):
    write("end.py", "import os, sys\nprint('last words', flush=True)\nexec(sys.argv[1])")
    endings = {
        "pass": None,
        "sys.exit()": None,
        "sys.exit(0)": None,
        "os._exit(0)": None,
        "os.execvp('true', ['true'])": None,
        "assert sys.stdin.read() == ''": None,
        "sys.exit(3)": (3, None, "exited with code 3"),
        "os._exit(113)": (113, None, "exited with code 113"),
        "sys.exit('no data')": (1, None, "exited with code 1: no data"),
        "1 / 0": (1, None, "exited with code 1: ZeroDivisionError: division by zero"),
        "import ctypes; ctypes.string_at(0)": (None, 11, "died of SIGSEGV"),
    }
    results = isolate.map(isolate.command("python end.py {how}"), {"how": list(endings)}, on_error="keep")
    errors = [trial.error for trial in results.trials]
    assert [e and (e.exit_code, e.signal, e.summary) for e in errors] == list(endings.values())
    assert all("last words" in str(error) for error in errors if error)
    assert type(errors[-1]) is isolate.TrialCrashed and 'end.py", line 3' in str(errors[-1])
    assert "script_process" not in str(errors[-2])


LOOK = """
    import atexit, json, logging, multiprocessing, pickle, sys, threading, time, warnings
    import helper, psutil

    class Point:
        x = 5

    def double(point):
        return point.x * 2, __name__

    print("top level")
    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            doubled = pool.apply(double, [pickle.loads(pickle.dumps(Point()))])
        out = open(sys.argv[1], "w")
        seen = [
            sys.argv[0], sys.argv[2:], sys.path, __file__, __spec__ and __spec__.name, __package__, doubled,
            sorted(globals()), helper.VALUE, psutil.OURS, sys.flags.optimize, sys.getrecursionlimit(),
            logging.root.level, len(logging.root.handlers), [f for f in warnings.filters if f[0] == "error"],
        ]
        print(json.dumps(seen), file=out)
        atexit.register(print, "hook", file=out)
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread", file=out))).start()
"""


def test_a_script_sees_what_it_would_from_a_shell_and_nothing_of_the_caller(write, script):
    for folder in ("job", "."):
        write(f"{folder}/helper.py", f"VALUE = {folder!r}")
    write("job/psutil.py", "OURS = True")
    write("job/look.py", LOOK)
    write("job/package/look.py", LOOK)
    caller = """
        import logging, warnings, helper
        helper.VALUE = "the caller's"
        logging.basicConfig(level=1)
        warnings.simplefilter("error")
        sys.setrecursionlimit(5000)
        sys.path.append("elsewhere")
        for name, flags in (("plain", ""), ("unbuffered", "-u"), ("optimized", "-O")):
            isolate.map(isolate.command(f"python {flags} job/look.py {name} a"), [{}])
        look = isolate.command("python job/look.py {out} a")
        isolate.map(lambda out: (helper.VALUE, look(out=out)), ["held"])
        isolate.map(look, {"out": ["first", "reused"]}, reuse=True, n_jobs=1)
        isolate.map(look, {"out": ["clean"]}, preload=False)
        look(out="outside")
        os.chdir("job")
        isolate.map(isolate.command("python -m package.look ../module a"), [{}])
    """
    running = script(caller)
    running.finish()
    assert running.stdout.count("top level") == 2 * 9  # as from a shell, once more in each spawned child

    def from_a_shell(*words, cwd="."):
        subprocess.run(["python", *words, os.path.abspath("expected"), "a"], cwd=cwd, check=True)
        return Path("expected").read_text()

    expected = from_a_shell("job/look.py")
    assert expected.endswith("thread\nhook\n")
    for name in ("plain", "unbuffered", "held", "first", "reused", "clean", "outside"):
        assert Path(name).read_text() == expected, name
    assert Path("optimized").read_text() == from_a_shell("-O", "job/look.py")
    assert Path("module").read_text() == from_a_shell("-m", "package.look", cwd="job")


def test_imports_are_preloaded_unless_a_variable_comes_first_and_no_line_runs_twice(installed, write, script):
    tail = "import isolate\nisolate.report(seen=[heavy.MODE, heavy.PID != os.getpid()])"
    write("plain.py", f"import os\nimport heavy\n{tail}")
    sets = "import os, sys\nprint('begun')\nif sys.argv[1] == '1': os.environ['MODE'] = 'set'\nimport heavy"
    write("sets.py", f"{sets}\n{tail}")
    caller = """
        import heavy
        plain, sets = isolate.command("python plain.py"), isolate.command("python sets.py {on}")
        tell(isolate.map(plain, [{}]))
        tell(isolate.map(sets, {"on": [0, 0, 1]}, n_jobs=1))
        tell(isolate.map(lambda _: [plain(), plain()], [0])[0])
        tell(isolate.map(lambda _: [heavy.MODE, sets(on=1)], [0])[0][1:])
        tell(isolate.map(lambda _: os.environ.update(MODE="trial's") or plain(), [0]))
        tell(isolate.map(isolate.command("MODE={mode} python plain.py"), {"mode": ["a b"]}))
        with isolate.Pool() as pool:
            tell([pool.submit(plain).result()])
    """
    running = script(caller)
    assert [[value["seen"] for value in told] for told in running.finish()] == [
        [[None, True]],
        [[None, False], [None, False], ["set", False]],
        [[None, True], [None, True]],
        [["set", False]],
        [["trial's", False]],
        [["a b", False]],
        [[None, True]],
    ]
    assert running.stdout.count("begun") == 4


@pytest.mark.parametrize(
    ("before", "is_early"),
    [
        ("import argparse; args = argparse.ArgumentParser().parse_args()", True),
        ("x = os.environ.get('A') or os.environ['B'] or 'C' in os.environ or 'heavy' in sys.modules", True),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '0'", True),
        ("def later(): os.environ['A'] = '1'", True),
        ("import own", True),
        ("import setter", True),
        ("try: import absent\nexcept ImportError: pass", True),
        ("os.environ['A'] = '1'", False),
        ("os.environ.setdefault('A', '1')", False),
        ("from os import environ as e", False),
        ("getattr(os, 'environ')['A'] = '1'", False),
        ("def set_up(): os.putenv('A', '1')\nset_up()", False),
        ("import own; own.Config()", False),
        ("from own import Config as C; C()", False),
        ("import own_sets", False),
        ("import setter; setter.apply()", False),
        ("from setter import *; apply()", False),
        ("if sys.argv[1:]: import setter", False),
        ("sys.path.insert(0, 'vendored')", False),
        ("import random; random.seed(0)", False),
        ("exec(open('x').read())", False),
    ],
)
def test_what_may_come_before_a_preloaded_import(installed, write, before, is_early):
    write("own.py", "import os\nclass Config:\n    def __init__(self): os.environ.update(A='1')")
    write("own_sets.py", "import os\ndel os.environ['A']")
    write(
        "a.py",
        f"import os, sys\n{before}\ndef main():\n    import heavy\nif __name__ == '__main__': sys.exit(main())",
    )
    found, _ = reading.read(locating.locate(locating.head_of({}, ["python", "a.py"]), os.environ), [])
    assert ("heavy" in found.early) == is_early
    assert found.imports_late or is_early


def test_only_our_own_interpreter_runs_a_script_as_a_trial(write, recwarn):
    write("a.py", "")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    write("shims/python", f'#!/bin/sh\nexec {sys.executable} "$@"')
    os.chmod("shims/python", 0o755)

    def is_ours(line):
        return bool(locating.locate(locating.head_of({}, line.split()), os.environ))

    ours = [f"{sys.executable} a.py", "python3 -uWignore -X dev a.py", "python -m a", "shims/python a.py"]
    assert all(map(is_ours, ours))
    assert not any(
        map(is_ours, ["other/bin/python a.py", "python -c pass", "python -i a.py", "env python a.py"])
    )

    for line in ("other/bin/python a.py", "python a.py"):
        isolate.map(isolate.command(line), [{}], env={"PATH": os.path.abspath("other/bin")})
    [warning] = recwarn
    assert str(warning.message).startswith(f"python is {os.path.abspath('other/bin/python')}, not the Python")


def test_a_timeout_shows_the_scripts_stack_lets_it_save_and_ends_its_children(write):
    code = """
        import signal, subprocess, sys, time
        open("child", "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
        signal.signal(signal.SIGTERM, lambda *_: (print("saved"), sys.exit(0)))
        time.sleep(600)
    """
    write("hang.py", code)
    points = [{"program": "python", "argument": "hang.py"}, {"program": "sleep", "argument": 600}]
    ours, other = isolate.map(
        isolate.command("{program} {argument}"), points, trial_timeout=3, on_error="keep"
    )
    assert type(ours) is type(other) is isolate.TrialTimeout
    assert "time.sleep(600)" in str(ours) and str(ours).endswith("saved") and "another program" in str(other)
    assert not is_alive(int(Path("child").read_text()))


def test_edits_do_not_reach_a_running_sweep_and_are_noticed_on_resume(write):
    write("own.py", "VALUE = 1")
    write("train.py", "import own\nprint('value', own.VALUE)\nopen('own.py', 'w').write('VALUE = 22')")

    def sweep(template="python train.py {n}", pattern=r"value (\d+)", env=None):
        return isolate.map(
            isolate.command(template, {"v": pattern}), {"n": [0, 1]}, n_jobs=1, resume="done.db", env=env
        )

    assert sweep() == [{"v": 1}] * 2
    assert sweep() == [{"v": 22}] * 2
    assert sweep(pattern=r"value (\d)") == [{"v": 2}] * 2  # a resume file has no log to read again


def test_another_program_that_chooses_among_several_gpus_is_refused(write, script, machine):
    quiet = [
        "# CUDA_VISIBLE_DEVICES=0",
        "CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0}",
        ": $CUDA_VISIBLE_DEVICES",
    ]
    write("job.sh", "\n".join([*quiet, "export CUDA_VISIBLE_DEVICES=0,1"]))
    code = """
        job = isolate.command("sh job.sh")
        tell(isolate.map(job, [{}], may_differ="job.sh") + isolate.map(job, [{}], devices="cpu"))
        isolate.map(job, [{}])
    """
    run = script(code, on=machine([8192, 8192]))
    assert run.finish(code=1) == [[{}, {}]]
    assert "StateError: job.sh, line 4 sets CUDA_VISIBLE_DEVICES" in run.stderr and "devices=" in run.stderr
    assert isolate.map(isolate.command("sh job.sh"), [{}]) == [{}]  # there is no choice here


def test_optuna_and_pool_get_the_value_or_the_exit_code(write):
    optuna = pytest.importorskip("optuna")
    write("train.py", "import sys\nprint('acc', sys.argv[1])\nsys.exit(sys.argv[1] == '2' and 7)")
    train = isolate.command("python train.py {x}", metrics={"acc": r"acc (\d)"})
    study = optuna.create_study(sampler=optuna.samplers.GridSampler({"x": [1, 2, 3]}))
    isolate.optimize(
        study, lambda t: train(x=t.suggest_int("x", 1, 3))["acc"], n_trials=3, catch=(isolate.TrialError,)
    )
    assert {trial.params["x"]: trial.value for trial in study.trials} == {1: 1, 2: None, 3: 3}
    with isolate.Pool() as pool:
        assert pool.submit(train, x=2).exception().exit_code == 7


def test_another_program_is_pinned_watched_and_retried(write, script, machine):
    code = """
        import client, os, sys, time
        client.hold(int(sys.argv[1]) << 20)
        mark = f"pid.{sys.argv[2]}"
        if int(sys.argv[1]) > 2000 and not os.path.islink(mark):
            os.symlink(f"/proc/{os.getpid()}", mark)
            time.sleep(600)
        while not os.path.islink(mark) or os.path.exists(mark):  # its booking leaves the other no room
            time.sleep(0.01)
        print("on", os.environ["CUDA_VISIBLE_DEVICES"])
    """
    write("hold.py", code)
    caller = """
        hold = isolate.command("env python hold.py {mib} {name}", metrics={"gpu": r"on (.+)"})
        for name, options in (("chosen", {"per_device": 2}), ("given", {"memory": "3GB"})):
            options |= {"fixed": {"name": name}, "devices": [1], "on_error": "keep"}
            results = isolate.map(hold, {"mib": [100, 5000]}, **options)
            tell([[trial.value, [each.outcome for each in trial.history]] for trial in results.trials])
        says = isolate.command(["sh", "-c", "test -e said || { touch said; echo $0 >&2; exit 1; }", "{text}"])
        text = "CUDA out of memory. Tried to allocate 2.00 GiB"
        tell(isolate.map(says, {"text": [text]}, per_device=4).trials[0].attempts)
    """
    chosen, given, attempts = script(caller, on=machine([8192, 8192]), env=client.ENV).finish()
    assert chosen == [[{"gpu": 1}, ["ok"]], [{"gpu": 1}, ["TrialOutOfMemory", "ok"]]]
    assert given == [[{"gpu": 1}, ["ok"]], [None, ["TrialOutOfMemory"]]]
    assert attempts == 2
