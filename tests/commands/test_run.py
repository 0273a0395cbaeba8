"""`isolate run`: its flags, what people write for it, and how it ends."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import isolate
from isolate._api.options import OPTIONS
from isolate._cli.main import main
from support import Script, wait_for

CLEAN = "echo 1e-3 a\necho 0.10 'b, c'\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run the command line in this process. Returns the exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")

    def run(*arguments, file=None):
        if file is not None:
            Path("file").write_bytes(file if isinstance(file, bytes) else file.encode())
        try:
            code = main(["run", *arguments])
        except SystemExit as leaving:
            code = leaving.code
        return code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "text",
    [
        'lr,name\n1e-3,a\n0.10,"b, c"\n',
        '\ufefflr,name\r\n1e-3,a\r\n0.10,"b, c"',
        'lr,name\r1e-3,a\r0.10,"b, c"\r',
        "sep=;\nlr;name\n1e-3;a\n;\n0.10;b, c\n",
        "lr;name\n1e-3;a\n0,10;b, c\n",
        "Name\tLR\na\t1e-3\n\nb, c\t0.10\n",
        'My sweep,,\n,,\n"lr","name",\n1e-3,a,\n0.10,"b, c",\n,,\n',
        '# tried, lr\nlr, name\n1e-3, a \n# 5, z\n0.10, "b, c"\n',
        ',lr,name\n,1e-3,a\n,lr,name\n, 0.10 ,"b, c"\n',
        '[{"lr": "1e-3", "name": "a"}, {"name": "b, c", "lr": "0.10"}]',
        '{"lr": "1e-3", "name": "a"}\n\n{"lr": "0.10", "name": "b, c"}\n',
    ],
)
def test_a_points_file_as_people_save_it(run, text):
    assert run("--dry-run", "--points", "file", "--", "echo", "{lr}", "{name}", file=text) == (0, CLEAN, "")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("lr,name\n1,a\n2,é\n".encode("cp1252"), "file, line 3: this is not UTF-8"),
        ("lr,name\n1,a\n".encode("utf-16"), "file, line 1: this is not UTF-8"),
        ("lr,name\n1,a\n".encode("utf-16-le"), "file, line 1: '\\x00' is not text"),
        ("lr,name\n1,a\n\n0,1,b\n", "line 4: this row has 3 values, and the header has 2"),
        ("lr,name\n1\n", "line 2: this row has 1 value"),
        ('lr,name\n1,"a\n2,b\n', "line 2: unexpected end of data"),
        ('lr, name\n1, "a\n2, b\n', "line 2: unexpected end of data"),
        ("lr,lr\n1,2\n", "line 1: two columns are called 'lr'"),
        (",lr,name\n0,1,a\n", "line 2: '0' is in a column that has no name"),
        ("lr,name,note\n1,a,x\n1,a,y\n", "line 3: the parameter 'note' would not reach the program"),
        ('lr,name\n"0,1",a\n', "line 2: lr is '0,1', which seems to have a decimal comma"),
        ("lr\tname\n1\ta\n1,5E-03\tb\n", "line 3: lr is '1,5E-03', which seems to have a decimal comma"),
        ("lr;name\n0.1;a\n0,2;b\n", "line 3: lr is '0,2', which seems to have a decimal comma"),
        ("lr;name\n0,1;1.500\n", "line 2: name is '1.500', which may have a thousands separator"),
        ("lr;name\n1;10.000\n", "thousands separator"),
        ("lr;name\n1;1\u202f000,5\n", "thousands separator"),
        ('lr,name\n0.1,"10,000"\n', "thousands separator"),
        ("lr,name\n1,a\n2 # best,b\n", "line 3: lr is '2 # best' here"),
        ("name,lr\na,1\nTotal,1\n", "line 3: this row says 'Total'"),
        ('{"lr": {"0": 1, "1": 2}, "name": {"0": "a", "1": "b"}}', "pandas"),
        ("lr   name\n1    a\n", "line 1: the columns are separated by spaces"),
        ("lr,name\n1,a\n#2,b\n", "line 3: this row looks commented out"),
        (
            '{"method": "grid", "parameters": {"lr": {"values": [1]}, "name": {"value": 2}}}',
            "as in a W&B sweep",
        ),
        ("rate,name\n1,a\n", "no parameter is called 'lr'"),
        ("lr,name\n1,a\n2,b\nTotal,\n", "line 4: lr is 'Total' here"),
        ("lr,name\n#DIV/0!,a\n,b\n2,c\n", "line 2: lr is '#DIV/0!' here"),
        ("1,a\nlr,name\n2,b\n", "line 1: this looks like a point"),
        ("lr,name\n", "file has no points"),
        ("", "file has no points"),
        ('[\n{"lr": 1,}]', "line 2: this is not JSON"),
        ('[{"lr": 1, "name": 2}, {"lr": 1}]', "point 2: the command has {name}"),
        ("[1]", "point 1: a point is an object"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_line(run, text, words):
    code, out, err = run("--points", "file", "--", "touch", "{lr}", "{name}", file=text)
    assert (code, out, os.listdir()) == (2, "", ["file"]) and words in err


def test_axes_are_as_typed_and_multiply_the_points(run):
    axis = """v=007, 1e-3,"a,b",'c,d',it's,"say ""x"" ","",$(id),{k}"""
    out = run("--dry-run", "--grid", axis, "--", "echo", "{v}")[1]
    values = subprocess.run(["sh"], input=out, capture_output=True, text=True).stdout.splitlines()
    assert values == ["007", "1e-3", "a,b", "c,d", "it's", 'say "x" ', "", "$(id)", "{k}"]
    arguments = (
        "--dry-run",
        "--points",
        "file",
        "--grid",
        "b=1,2",
        "--fixed",
        "c=3",
        "echo {a} {b} {c} {index}",
    )
    assert run(*arguments, file='{"a": [true]}')[1] == "echo true 1 3 0\necho true 2 3 1\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--grid a -- echo", "name=value"),
        ("--grid a=1,2, -- echo {a}", "empty value"),
        ("--grid a=[1,2],[3,4] -- echo {a}", "inside its brackets"),
        ('--grid a="1,2 -- echo {a}', "does not close"),
        ("--grid a=1 --grid a=2 -- echo {a}", "given twice"),
        ("--metric a=( -- echo", "not a regular expression"),
        ("--memory 4 -- echo", "--memory: memory=4 has no unit"),
        ("--per-device many -- echo", "--per-device"),
        ("--devices 7 -- echo", "GPU"),
        ("--points gone.csv -- echo", "No such file"),
        ("--grid a=1 2 --dry-run -- echo {a}", "separated by commas"),
        ("--grid a=1", "give the command"),
        ("--commands file -- echo", "whole commands"),
        ("-- python gone.py", "'gone.py' does not exist"),
    ],
)
def test_wrong_usage(run, arguments, words):
    code, out, err = run(*arguments.split())
    assert (code, out) == (2, "") and words in err


def test_every_option_that_is_text_has_a_flag(run):
    shown = run("--help")[1]
    missing = {name for name in OPTIONS if f"--{name.replace('_', '-')}" not in shown}
    assert missing == {"initializer", "initargs", "unpack"}


JOBS = """\
#!/bin/bash
# first the plain one\r
python job.py 'a # b' {index}  # it's plain

  python job.py \\
      second
WHO=me; echo "n $WHO" | awk '{print}' > "{directory}/out put" && cat {directory}/out*
exit 4
"""


def test_a_list_of_commands(run):
    Path("job.py").write_text("import sys, isolate\nisolate.report(argv=sys.argv[1:])")
    arguments = ("--commands", "file", "--json", "--directory", "it's $here", "--metric", r"n=n (\w+)")
    code, out, err = run(*arguments, file=JOBS)
    assert "isolate: The metric 'n' matched no line" in err
    trials = json.loads(out)["trials"]
    assert code == 1 and [trial["state"] for trial in trials] == ["ok", "ok", "ok", "failed"]
    assert [trial["value"] for trial in trials[:3]] == [
        {"argv": ["a # b", "0"]},
        {"argv": ["second"]},
        {"n": "me"},
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("echo 'a", "cannot read it as one whole command"),
        ("if true; then", "cannot read it as one whole command"),
        ("for i in 1 2; do", "a loop would not make several"),
        ("while true; do echo; done", "a loop would not make several"),
        ("train() { echo $1; }", "this function"),
        ("function train {", "this function"),
        ("sleep 1 &", "ends with &"),
        ("cd elsewhere", "a shell of its own"),
        ("conda activate ml", "a shell of its own"),
        ("A=1", "this variable"),
        ('OUT="$(dirname "$PWD")/a b"', "this variable"),
        ("SEEDS+=(1 2)", "this variable"),
        ("declare -A sizes", "this variable"),
        ('[ -n "$A" ] || A=1', "this variable"),
        ('if [ -z "$A" ]; then A=1; fi', "this variable"),
        ("export A=1 && true\necho ${A}", "line 4 would not get its A"),
        ("export A=1 && ls\nls", "its A would not reach line 4"),
        ("cd .. || exit 1\nls", "its cd would not reach line 4"),
        ("source env.sh && echo done\nls", "its source would not reach line 4"),
        ("test -d data || exit 1\nls", "line 4 would run all the same"),
        ("exit 0\nls", "line 4 would run all the same"),
        ('ls "$(dirname "$0")"', "has no $0"),
        ("cat <<END", "here-document"),
        ("wait", "none waits for another"),
        ("((n++))", "a shell of its own"),
        ("shopt -s nullglob", "a shell of its own"),
        ("set -e; umask 077", "a shell of its own"),
        ("mkdir -p out && cd out", "a shell of its own"),
        ('eval "$(echo hook)"', "a shell of its own"),
        ("exec > log 2>&1", "a shell of its own"),
        ("CUDA_VISIBLE_DEVICES=1 true", "pins each trial"),
        ("echo \u2013lr 1", "word processor"),
        ("pyhton a.py", "'pyhton' is not on PATH"),
        ("python gone.py; true", "'gone.py' does not exist"),
    ],
)
def test_a_line_that_would_mislead_is_refused(run, line, words):
    code, _, err = run("--commands", "file", file=f"touch ran\n\n{line}\n")
    assert code == 2 and "file, line 3: " in err and words in err and not Path("ran").exists()


def test_the_table_and_resuming(run):
    Path("job.sh").write_text('echo run >> runs; echo "acc 0.$1 $MARK"; test $1 != 2')
    arguments = ("--grid", "x=1,2", "--env", "MARK=[red]", "--metric", "acc=acc (.*)", "--directory", "7")
    for runs in (2, 3):
        code, out, err = run(*arguments, "--output", "quiet", "--", "sh", "job.sh", "{x}")
        header, first, second, total = out.strip().splitlines()
        assert code == 1 and {"trial", "x", "acc", "time", "folder", "result"} <= set(header.split())
        assert first.split()[:4] == ["0", "1", "0.1", "[red]"] and second.endswith("exited with code 1")
        assert total == "2 trials, 1 succeeded, 1 failed" and "Last output" in err
        assert Path("runs").read_text().count("run") == runs and "changed" not in err


def test_a_metric_may_share_a_parameters_name(run):
    out = run("--grid", "m=a", "--metric", r"m=(\d\S*)", "--", "echo", "{m}", "0.7")[1]
    assert out.splitlines()[-2].split()[:3] == ["0", "a", "0.7"]


def test_commands_from_standard_input_and_ctrl_c(tmp_path):
    command = [sys.executable, "-m", "isolate", "run", "--json", "--n-jobs", "1", "--commands"]
    done = subprocess.run(
        [*command, "-"], input="cat\necho hi\n", cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and len(json.loads(done.stdout)["trials"]) == 2 and "[1] hi" in done.stderr
    (tmp_path / "jobs").write_text("true\ntouch begun; sleep 600\ntrue\n")
    running = Script([*command, "jobs"], tmp_path, dict(os.environ), "run")
    try:
        wait_for((tmp_path / "begun").exists)
        running.process.send_signal(signal.SIGINT)
        running.finish(130)
    finally:
        running.kill()
    status = json.loads(running.stdout)
    assert status["state"] == "interrupted"
    assert [trial["state"] for trial in status["trials"]] == ["ok", "cancelled", "cancelled"]


@pytest.mark.parametrize(
    "line",
    [
        "cd .. && ls && cd -",
        "export A=$HOME && printenv A",
        "(cd .. && A=1 && ls)",
        "cd .. && ls\nls",
        "cd .. && echo a\ncd .. && echo b",
        "ls | awk '{print $1}'",
        "ls > out 2>&1 || exit 1",
        "ls | while read name; do echo $name; done",
        "ls & ls & wait",
        "time ls a=b",
        "exec env A=$(pwd)",
        "bash -c 'for i in 1; do A=1; done'",
        "if [[ -d . && -n $HOME ]]; then ls; fi",
    ],
)
def test_a_line_that_needs_only_its_own_shell_is_taken(run, line):
    assert run("--dry-run", "--commands", "file", file=line) == (0, f"{line}\n", "")


@pytest.mark.parametrize(
    ("text", "values", "said"),
    [
        ("a;b\n\u22120,5;1,5E-03\nauto;2\n", "-0.5 1.5E-03 auto 2", ""),
        ("a;b\n0.1;64,32\n", "0.1 64,32", ""),
        ("a;b\n1;64,32\n2;8,8,8\n", "1 64,32 2 8,8,8", ""),
        ("a;b\n1;2,5\n", "1 2.5", "b=2,5 is read as 2.5"),
        ('a,b\n1.500,"128,256"\n', "1.500 128,256", ""),
        ("a,b,why\n1,2,3\n3,4,\n", "1 2 3 4", "does not use 'why'"),
    ],
)
def test_commas_in_numbers_and_in_lists(run, text, values, said):
    code, out, err = run("--dry-run", "--points", "file", "--", "echo", "{a}", "{b}", file=text)
    assert (
        (code, out.replace("echo", "").split()) == (0, values.split())
        and said in err
        and bool(said) == bool(err)
    )


def test_a_remark_is_recorded_and_editing_it_runs_nothing_again(run):
    arguments = (
        "--points",
        "file",
        "--directory",
        "runs",
        "--seed",
        "0",
        "--json",
        "--",
        "sh",
        "-c",
        "echo {lr} >> ran",
    )
    first = json.loads(run(*arguments, file="lr,why\n1e-3,low\n0.02,\n10,high\n")[1])["trials"]
    again = json.loads(run(*arguments, file="lr,why\n1e-3,best\n0.02,\n10,high\n")[1])["trials"]
    assert len(Path("ran").read_text().split()) == 3 and again[0]["params"] == {"lr": "1e-3", "why": "best"}
    assert Path(first[0]["directory"]).name[:-8] == "lr-1e-3-" and first[0]["seed"] == again[0]["seed"]
    frame = isolate.load("runs").to_pandas()
    assert frame["lr"].tolist() == [0.001, 0.02, 10] and frame["why"].tolist() == ["best", "", "high"]


def test_a_remark_does_not_split_a_mean(run, capsys):
    arguments = (
        "--points",
        "file",
        "--directory",
        "runs",
        "--metric",
        r"loss=(\d+)",
        "--",
        "echo",
        "{lr}{fold}",
    )
    run(*arguments, file="lr,fold\n1,0\n1,2\n")
    run(*arguments, file="lr,fold,why\n1,0,first\n1,2,second\n3,0,\n3,4,last\n")
    assert main(["results", "runs", "--mean-over", "fold", "--csv", "means.csv"]) == 0
    rows = [line.split(",") for line in Path("means.csv").read_text("utf-8-sig").splitlines()[1:]]
    assert [(lr, mean, count) for lr, mean, _, count in rows] == [("1", "11.0", "2"), ("3", "32.0", "2")]
    results = isolate.load("runs")
    assert results.mean_over("fold", key="loss")["mean"].to_dict() == {1: 11, 3: 32}
    assert [ax.get_xlabel() for ax in results.plot_params("loss").axes] == ["lr", "fold"]


def test_a_remark_never_passes_for_a_metric_and_goes_with_its_column(run):
    arguments = "--points", "file", "--directory", "runs", "--metric", r"acc=(\d+)", "--", "echo", "{lr}"
    run(*arguments, file="lr,acc\n1,77\n2,88\n")
    frame = isolate.load("runs").to_pandas()
    assert frame["acc"].tolist() == [1, 2] and frame["remark_acc"].tolist() == [77, 88]
    run(*arguments, file="lr\n1\n2\n")
    assert [trial.params for trial in isolate.load("runs").trials] == [{"lr": "1"}, {"lr": "2"}]
    assert "give that a name" in run(*arguments, file="lr,\n1,good\n2,\n")[2]


def test_a_list_in_a_file_is_spread(run):
    points = '[{"v": [64, "a b"]}, {"v": null}, {"v": "--x  1"}]'
    assert (
        run("--dry-run", "--points", "file", "--", "echo", "{*v}", file=points)[1]
        == "echo 64 'a b'\necho\necho --x 1\n"
    )
    assert "whole arguments" in run("--grid", "v=1", "--", "echo", "--v={*v}")[2]
    assert (
        "takes a list, a text or None"
        in run("--points", "file", "--", "echo", "{*v}", file='{"v": [true]}')[2]
    )


def test_escape_codes_stay_text(run):
    value, folder = "\x1b[2J\\it's\n", "runs\x1b]0;title\x07"
    line = run("--dry-run", "--fixed", f"v={value}", "--", "printf", "%s", "{v}")[1]
    assert "\x1b" not in line and subprocess.check_output(["bash", "-c", line], text=True) == value
    _, out, err = run(
        "--fixed", f"v={value}", "--directory", folder, "--", "sh", "-c", 'echo "$0" >&2; exit 1', "{v}"
    )
    assert "\x1b" not in out + err and "runs\\x1b]0;title\\x07/trial-" in out and "\\x07/trial-" in err
    log = next(Path(folder).glob("*/trial.log")).read_text()
    assert log.count("\x1b") == 1 and "isolate: trial 0" in log  # the program's own output has every byte


def test_a_file_for_bash_is_read_as_bash_would(run):
    assert run("--dry-run", "--commands", "file", file="ls &&\n  # then\n  ls |\n  wc\n")[1].split() == [
        "ls",
        "&&",
        "ls",
        "|",
        "wc",
    ]
    assert "line 2: each line runs" in run("--commands", "file", file="#!/bin/bash\ncd .. && ls\nls\n")[2]
