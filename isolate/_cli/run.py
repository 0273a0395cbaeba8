"""`isolate run`: a sweep of commands."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import functools
import itertools
import json
import os
import shlex
import shutil
import sys
import warnings
from typing import Any

from isolate._api.grid import MOST_POINTS, expand
from isolate._api.map import last_results
from isolate._api.map import map as run_sweep
from isolate._api.options import Options, parse, spelt
from isolate._api.sampling import sample
from isolate._api.search import search
from isolate._commands import locating, reading, shell_lines
from isolate._commands.command import Command
from isolate._commands.metrics import checked
from isolate._commands.plan import environment_of
from isolate._commands.scripts import PythonScript
from isolate._errors import GoalError, IsolateError, StateError, require
from isolate._results.abridging import abridged, best_first
from isolate._results.results import Results, SweepError
from isolate._results.table_row import TableRow, row_of, totals
from isolate._results.wording import left_out
from isolate._store.database import Location
from isolate._store.status import read_status, status_of_results
from isolate._text import count, escaped, printable, suggestion

from . import flags, report, space, written_points
from .text_table import room_on_screen, show, table_lines
from .written_points import Points

_EXAMPLES = """examples:
  isolate run --grid lr=1e-3,1e-2 --per-device 4 -- python train.py --lr {lr} --out {directory}
  isolate run --points points.csv --metric 'acc=accuracy: (\\S+)' -- python train.py --lr {lr}
  isolate run --search 'lr=loguniform(1e-4,1e-1)' --trials 50 --metric 'loss=loss: (\\S+)' --minimize loss --prune \\
      -- python train.py --lr {lr}
  isolate run --commands jobs.txt --memory 6GB

Exit code: 0 if every trial succeeded, 1 if one failed, 2 for wrong usage, 130 after Ctrl-C."""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a program once for each point, pinned and capped",
        usage="isolate run [options] -- COMMAND ...\n       isolate run [options] --commands FILE",
        description="Run a program once for each point. {name} in its arguments is that parameter's value.\n"
        "{*name} is any number of arguments. {directory}, {index} and {seed} are the trial's.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    axis, pair = flags.explained(written_points.axis), flags.explained(flags.pair)
    add("--grid", type=axis, action="append", default=[], metavar="NAME=A,B", help="an axis; may be repeated")
    add(
        "--search",
        type=flags.explained(space.dimension),
        action="append",
        default=[],
        metavar="NAME=...",
        help="sample from uniform(a,b), loguniform(a,b), randint(a,b) or a list; may be repeated",
    )
    add("--trials", type=flags.whole_number, metavar="N", help="how many points to sample, over all calls")
    add("--sampler", choices=("random", "tpe"), help="tpe learns from the results so far (default: random)")
    add("--points", metavar="FILE", help="a CSV or JSON file with a point in each row; - for standard input")
    add("--commands", metavar="FILE", help="a file with a shell command on each line; - for standard input")
    add(
        "--metric",
        type=pair,
        action="append",
        default=[],
        metavar="NAME=REGEX",
        help="keep the last match in the output, or its first group; may be repeated",
    )
    add("--dry-run", action="store_true", help="print the commands, and run nothing")
    add("--json", action="store_true", help="end with one JSON object; all else goes to standard error")
    add("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    flags.add_options(parser)
    parser.set_defaults(run=_run)


@spelt("--{flag} {value}")
def _run(args: argparse.Namespace) -> int:
    given = flags.options_of(args)
    given["on_error"] = "stop" if given.get("on_error") == "stop" else "keep"
    try:
        options = parse("isolate run", given)
        _check_search(args, options)
        command, points = _sweep_of(args, options)
        _check(command, points, options)
    except (TypeError, ValueError, ImportError) as error:
        return _refuse(error)
    if args.dry_run:
        if args.sampler == "tpe":
            print("isolate: TPE chooses its points as it goes. These are random ones.", file=sys.stderr)
        for index, (_, point) in enumerate(points):
            print(_as_typed(command, {**options.fixed, **point}, index))
        return 0
    interrupted, problem = False, None
    try:
        with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            if args.sampler == "tpe":
                results = _search(command, dict(args.search), args.trials, options)
            else:
                results = run_sweep(command, [point for _, point in points], **given)
    except SweepError as error:
        results = error.results
    except GoalError as error:
        results, problem = error.results, error
    except StateError as error:
        _refuse(error)
        return 1
    except KeyboardInterrupt:
        results, interrupted = last_results() or Results(), True
    except (IsolateError, OSError) as error:
        return _refuse(error)
    with contextlib.suppress(BrokenPipeError):
        if args.json:
            print(
                json.dumps(
                    status_of_results(results, options.directory, interrupted or bool(problem)), indent=2
                )
            )
        else:
            _show([row_of(trial) for trial in results.trials], options)
    if problem:
        return _refuse(problem)
    if interrupted:
        return 130
    return 0 if all(trial.ok for trial in results.trials) else 1


def _check_search(args: argparse.Namespace, options: Options) -> None:
    if not args.search and (args.trials or args.sampler):
        raise ValueError(
            "--trials and --sampler belong to --search, such as --search 'lr=loguniform(1e-4,1e-1)'"
        )
    if args.search and not args.trials:
        raise ValueError("--search needs --trials, the number of points to sample")
    if args.sampler == "tpe":
        if not options.goal:
            raise ValueError("--sampler tpe needs a goal: give --minimize NAME or --maximize NAME")
        if args.grid or args.points:
            raise ValueError(
                "--sampler tpe takes no --grid or --points: give those values to --search or --fixed"
            )
        require("optuna", "--sampler tpe")


def _search(command: Command, dimensions: dict[str, Any], trials: int, options: Options) -> Results:
    from isolate._integrations.optuna.tpe import TpeSampler

    assert options.goal
    record = options.directory or options.resume
    recorded = read_status(record).rows if record and Location.of(record).file.exists() else []
    earlier = [
        row.params
        for row in recorded
        if isinstance(row.params, dict) and row.params.keys() == dimensions.keys()
    ]
    sampler = TpeSampler(dimensions, options.goal, options.seed or 0, options.directory)
    return search(command, sampler, earlier, trials, options)


def _show_warning(message: object, *_: object, **__: object) -> None:
    """Leave out the file and the line, which are none of the user's."""
    print(f"isolate: {printable(str(message))}", file=sys.stderr)


def _refuse(error: Exception) -> int:
    print(f"isolate run: {printable(str(error))}", file=sys.stderr)
    return 2


def _sweep_of(args: argparse.Namespace, options: Options) -> tuple[Command, Points]:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if words is args.words and "--" in words:
        raise ValueError(
            f"{words[0]!r} belongs to no option. The command comes after --, and values are separated by "
            "commas: --grid lr=1,2"
        )
    metrics, axes = _distinct("--metric", args.metric), _distinct("--grid", args.grid)
    dimensions = _distinct("--search", args.search)
    if args.commands:
        if words or axes or dimensions or args.points or "fixed" in args:
            raise ValueError(
                "--commands has whole commands: give no other, and no --grid, --search, --points or --fixed"
            )
        return shell_lines.ShellLines((), checked(metrics)), written_points.commands_in(args.commands)
    if not words:
        raise ValueError(
            "give the command after --, as in `isolate run --grid lr=1,2 -- python train.py {lr}`"
        )
    is_one_string = len(words) == 1 and not shutil.which(words[0])
    command = Command.of(words[0] if is_one_string else words, metrics)
    rows: Points = [("", {})]
    if args.points:
        rows = written_points.points_in(args.points, command.words, _show_warning)
    sources = {
        "--search": set(dimensions),
        "--grid": set(axes),
        args.points: {name for _, row in rows for name in row},
    }
    for (one, names), (other, others) in itertools.combinations(sources.items(), 2):
        if both := names & others:
            raise ValueError(f"{min(both)!r} is both in {one} and in {other}")
    grid = expand(axes)
    if (total := (grid.total or 1) * len(rows) * (args.trials or 1)) > MOST_POINTS:
        raise ValueError(f"a sweep takes up to {MOST_POINTS:,} points, and this one has {total:,}")
    # The samples come first, so that more --trials only add to the end.
    parts = itertools.product(sample(dimensions, args.trials or 1, options.seed or 0), rows, grid.points)
    return command, [(where, drawn | row | combination) for drawn, (where, row), combination in parts]


def _distinct(flag: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"{flag} {twice} is given twice")
    return dict(pairs)


def _check(command: Command, points: Points, options: Options) -> None:
    """Do as `map` will, but say where the point is written."""
    find = functools.cache(functools.partial(locating.locate, environment=environment_of(options)))
    goal, may_report = options.goal, bool(options.cluster)
    unmatched = goal.name if goal and goal.name not in command.metrics else ""
    is_alike = bool(difflib.get_close_matches(unmatched, command.metrics, cutoff=0.75))
    for where, point in points:
        try:
            if both := point.keys() & options.fixed.keys():
                raise ValueError(f"{min(both)!r} is both a parameter and in --fixed")
            command.check(params := {**options.fixed, **point})
            if (head := command.first_program(params)) and not options.cluster:
                may_report |= _may_report(find(head), is_alike)
            else:
                may_report = True
        except (ValueError, OSError) as error:
            is_the_commands = isinstance(error, OSError) and command.words and command.head({})
            raise ValueError(f"{where}: {error}" if where and not is_the_commands else error) from None
    if goal and unmatched and not may_report:
        hint = suggestion(goal.name, command.metrics) or f" Give --metric '{goal.name}=REGEX'."
        raise ValueError(f"--{goal.option} {goal.name} names no metric.{hint}")


@functools.cache
def _may_report(script: PythonScript | None, is_goal_like_a_metric: bool) -> bool:
    """Only a script in our own Python can call `isolate.report`. In doubt, its trials will show whether it does."""
    if script is None or not is_goal_like_a_metric:
        return script is not None
    return any(b"isolate" in text for _, text in reading.read(script, [])[0].sources)


def _as_typed(command: Command, params: dict[str, Any], index: int) -> str:
    """The folder and the seed are known only once the sweep runs."""
    if isinstance(command, shell_lines.ShellLines):
        return escaped(params["command"])
    variables, words = command.arguments(
        params, lambda name: str(index) if name == "index" else f"{{{name}}}"
    )
    return " ".join([*(f"{name}={_quoted(text)}" for name, text in variables.items()), *map(_quoted, words)])


def _quoted(word: str) -> str:
    """Quote it for a shell, in a way that a terminal shows and does not obey."""
    if escaped(word) == word:
        return shlex.quote(word)
    return "$'" + escaped(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"


def _show(every_row: list[TableRow], options: Options) -> None:
    if first_error := next((row.error for row in every_row if row.state == "failed"), None):
        print(f"\n{printable(first_error.text)}", file=sys.stderr, flush=True)
    goal, record = options.goal, options.directory or options.resume
    rows = abridged(every_row, goal)
    if len(rows) < len(every_row) and not (record and goal):  # it may be their only list
        rows = [row for row in best_first(every_row, goal) if row.state != "cancelled"]
        rows = rows if goal else sorted(rows, key=lambda row: row.index)
    lines = ["", *table_lines(report.columns_of(rows, every_row, goal), room_on_screen())]
    if len(rows) < len(every_row):
        where = (
            f"; `isolate results {_quoted(record.removeprefix(os.getcwd() + os.sep))}` lists all"
            if record and goal
            else ""
        )
        lines.append(f"Not shown: {left_out(every_row, rows)}{where}")
    parts = (
        f"{number} {'succeeded' if name == 'ok' else name}" for name, number in totals(every_row).items()
    )
    lines.append(", ".join([count(len(every_row), "trial"), *parts]))
    show([*lines, *report.settings_lines(every_row), *report.best_lines(every_row, goal)])
