"""`isolate run`: a sweep of commands."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import shlex
import shutil
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from isolate._api.grid import MOST_POINTS, expand
from isolate._api.map import last_results
from isolate._api.map import map as run_sweep
from isolate._api.options import Options, parse, spelt
from isolate._commands import locating, placeholders, shell_lines
from isolate._commands.command import Command
from isolate._commands.metrics import checked
from isolate._commands.plan import environment_of
from isolate._errors import IsolateError, StateError
from isolate._results.results import Results, SweepError
from isolate._results.table_row import TableRow, count_states, row_of
from isolate._store.status import status_of_results
from isolate._text import brief, count, one_line, printable, shorten

from . import flags, written_points
from .text_table import Column, table_lines
from .written_points import Points

_EXAMPLES = """examples:
  isolate run --grid lr=1e-3,1e-2 --per-device 4 -- python train.py --lr {lr} --out {directory}
  isolate run --points points.csv --metric 'acc=accuracy: (\\S+)' -- python train.py --lr {lr}
  isolate run --commands jobs.txt --memory 6GB

Exit code: 0 if every trial succeeded, 1 if one failed, 2 for wrong usage, 130 after Ctrl-C."""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a program once for each point, pinned and capped",
        usage="isolate run [options] -- COMMAND ...\n       isolate run [options] --commands FILE",
        description="Run a program once for each point. {name} in its arguments is that parameter's value.\n"
        "{directory}, {index} and {seed} are the trial's.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    axis, pair = flags.explained(written_points.axis), flags.explained(flags.pair)
    add("--grid", type=axis, action="append", default=[], metavar="NAME=A,B", help="an axis; may be repeated")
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


def _run(args: argparse.Namespace) -> int:
    given = flags.options_of(args)
    try:
        options = parse("isolate run", given)
        command, points = _sweep_of(args)
        _check(command, points, options)
    except (TypeError, ValueError) as error:
        return _refuse(error)
    if args.dry_run:
        for index, (_, point) in enumerate(points):
            print(_as_typed(command, {**options.fixed, **point}, index))
        return 0
    given["on_error"] = "stop" if options.on_error == "stop" else "keep"
    interrupted = False
    try:
        with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            with spelt("--{flag} {value}"):
                results = run_sweep(command, [point for _, point in points], **given)
    except SweepError as error:
        results = error.results
    except StateError as error:
        _refuse(error)
        return 1
    except KeyboardInterrupt:
        results, interrupted = last_results() or Results(), True
    except (IsolateError, OSError) as error:
        return _refuse(error)
    with contextlib.suppress(BrokenPipeError):
        if args.json:
            print(json.dumps(status_of_results(results, options.directory, interrupted), indent=2))
        else:
            _show([row_of(trial) for trial in results.trials])
    if interrupted:
        return 130
    return 0 if all(trial.ok for trial in results.trials) else 1


def _show_warning(message: object, *_: object, **__: object) -> None:
    """Leave out the file and the line, which are none of the user's."""
    print(f"isolate: {printable(str(message))}", file=sys.stderr)


def _refuse(error: Exception) -> int:
    print(f"isolate run: {printable(str(error))}", file=sys.stderr)
    return 2


def _sweep_of(args: argparse.Namespace) -> tuple[Command, Points]:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if words is args.words and "--" in words:
        raise ValueError(
            f"{words[0]!r} belongs to no option. The command comes after --, and values are separated by "
            "commas: --grid lr=1,2"
        )
    metrics, axes = _distinct("--metric", args.metric), _distinct("--grid", args.grid)
    if args.commands:
        if words or axes or args.points or "fixed" in args:
            raise ValueError(
                "--commands has whole commands: give no other, and no --grid, --points or --fixed"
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
        rows = written_points.points_in(args.points, placeholders.in_braces(command.words))
    if both := next((name for _, row in rows for name in row if name in axes), None):
        raise ValueError(f"{both!r} is both in --grid and in {args.points}")
    grid = expand(axes)
    if (total := (grid.total or 1) * len(rows)) > MOST_POINTS:
        raise ValueError(f"a sweep takes up to {MOST_POINTS:,} points, and this one has {total:,}")
    combinations = list(grid.points)
    return command, [(where, row | combination) for where, row in rows for combination in combinations]


def _distinct(flag: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"{flag} {twice} is given twice")
    return dict(pairs)


def _check(command: Command, points: Points, options: Options) -> None:
    """Do as `map` will, but say where the point is written."""
    find = functools.cache(functools.partial(locating.locate, environment=environment_of(options)))
    for where, point in points:
        try:
            if both := point.keys() & options.fixed.keys():
                raise ValueError(f"{min(both)!r} is both a parameter and in --fixed")
            if isinstance(command, shell_lines.ShellLines):
                shell_lines.check(point["command"])
            command.check(params := {**options.fixed, **point})
            if (head := command.first_program(params)) and not options.cluster:
                find(head)
        except (ValueError, OSError) as error:
            is_the_commands = isinstance(error, OSError) and command.words and command.head({})
            raise ValueError(f"{where}: {error}" if where and not is_the_commands else error) from None


def _as_typed(command: Command, params: dict[str, Any], index: int) -> str:
    """The folder and the seed are known only once the sweep runs."""
    if isinstance(command, shell_lines.ShellLines):
        return str(params["command"])
    variables, words = command.arguments(
        params, lambda name: str(index) if name == "index" else f"{{{name}}}"
    )
    return " ".join([*(f"{name}={shlex.quote(text)}" for name, text in variables.items()), shlex.join(words)])


def _show(rows: Sequence[TableRow]) -> None:
    if first_error := next((row.error for row in rows if row.state == "failed"), None):
        print(f"\n{first_error.text}", file=sys.stderr, flush=True)
    columns = [
        Column("trial", [str(row.index) for row in rows]),
        *_column_for_each_name([row.params for row in rows]),
        *_column_for_each_name([row.value if row.ok else row.metrics for row in rows]),
        Column("time", [row.time_cell for row in rows]),
        Column("GPU", [row.gpu_cell for row in rows]),
        Column("attempts", [row.attempts_cell for row in rows]),
        Column("folder", [os.path.relpath(row.directory) if row.directory else "" for row in rows]),
        Column("result", [_result(row) for row in rows]),
    ]
    print()
    for line in table_lines(columns):
        print(line)
    states = count_states(rows)
    counts = {
        "succeeded": states["ok"],
        "failed": states["failed"],
        "cancelled": states["cancelled"],
        "outdated": sum(row.outdated for row in rows),
    }
    print(", ".join([count(len(rows), "trial"), *(f"{n} {what}" for what, n in counts.items() if n)]))


def _column_for_each_name(records: Sequence[Mapping[str, Any]]) -> list[Column]:
    names = dict.fromkeys(name for record in records for name in record)
    return [Column(name, [_cell(record.get(name, "")) for record in records]) for name in names]


def _result(row: TableRow) -> str:
    return _cell(row.error.summary) if row.error else ", ".join(["ok", *row.marks])


def _cell(value: Any) -> str:
    return shorten(one_line(value), 100) if isinstance(value, str) else brief(value)
