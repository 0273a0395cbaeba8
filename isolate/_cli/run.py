"""`isolate run`: a sweep of commands."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shlex
import sys
import warnings
from typing import Any

from isolate._api.map import last_results
from isolate._api.map import map as run_sweep
from isolate._api.options import Options, parse, spelt
from isolate._api.search import search
from isolate._commands import shell_lines
from isolate._commands.command import Command
from isolate._errors import GoalError, IsolateError, StateError
from isolate._results.abridging import abridged, best_first
from isolate._results.results import Results, SweepError
from isolate._results.table_row import TableRow, row_of, totals
from isolate._results.wording import left_out
from isolate._store.database import Location
from isolate._store.status import read_status, status_of_results
from isolate._text import count, escaped, printable

from . import flags, report, space, written_points
from .run_plan import command_and_points
from .text_table import room_on_screen, show, table_lines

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
        command, points = command_and_points(args, options, _show_warning)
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
            status = status_of_results(results, options.directory, interrupted or bool(problem))
            print(json.dumps(status, indent=2))
        else:
            _show([row_of(trial) for trial in results.trials], options)
    if problem:
        return _refuse(problem)
    if interrupted:
        return 130
    return 0 if all(trial.ok for trial in results.trials) else 1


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
    rows, where_the_rest_is = abridged(every_row, goal), ""
    if record and goal:
        where_the_rest_is = (
            f"; `isolate results {_quoted(record.removeprefix(os.getcwd() + os.sep))}` lists all"
        )
    elif len(rows) < len(every_row):  # this may be their only list
        rows = [
            row for row in (best_first(every_row, goal) if goal else every_row) if row.state != "cancelled"
        ]
    lines = ["", *table_lines(report.columns_of(rows, every_row, goal), room_on_screen())]
    if len(rows) < len(every_row):
        lines.append(f"Not shown: {left_out(every_row, rows)}{where_the_rest_is}")
    counts = {"succeeded" if name == "ok" else name: number for name, number in totals(every_row).items()}
    lines.append(", ".join([count(len(every_row), "trial"), *(f"{n} {name}" for name, n in counts.items())]))
    show([*lines, *report.settings_lines(every_row), *report.best_lines(every_row, goal)])
