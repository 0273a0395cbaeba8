"""`isolate results`: a sweep's finished trials, best first, read from its folder."""

from __future__ import annotations

import argparse
import contextlib
import csv
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from isolate._errors import IsolateError
from isolate._goal import VALUE, Goal
from isolate._results.abridging import best_first
from isolate._results.columns import Columns, user_columns
from isolate._results.parameters import MISSING, is_number, means
from isolate._results.ranking import is_complete, names_in, ranked, what_they_have
from isolate._results.table_row import TableRow, totals
from isolate._store.status import read_status
from isolate._system.collector import collector_paused
from isolate._text import count, one_line

from . import flags, report
from .text_table import room_on_screen, show, table_lines

_STANDARD_OUTPUT = "-"
_FORMULA = ("=", "+", "-", "@")  # a spreadsheet would run a cell that begins so


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "results",
        help="list a sweep's finished trials, best first",
        description="Read the folder that a sweep has as directory=. No pickle is loaded.",
        epilog="Exit code: 0 if the trials were listed, 1 if they could not be, 2 for wrong usage.",
    )
    parser.add_argument("directory", nargs="?", metavar="DIRECTORY")
    goal = parser.add_mutually_exclusive_group()
    goal.add_argument("--minimize", metavar="NAME", help="rank by this, in place of the sweep's goal")
    goal.add_argument("--maximize", metavar="NAME", help="the same, where higher is better")
    parser.add_argument("--top", type=flags.whole_number, metavar="N", help="only the best N")
    parser.add_argument(
        "--mean-over",
        action="append",
        default=[],
        metavar="NAME",
        help="a row for each setting of the other parameters; may be repeated",
    )
    parser.add_argument(
        "--csv",
        nargs="?",
        const=_STANDARD_OUTPUT,
        metavar="FILE",
        help="write the table for a spreadsheet, to standard output or to FILE",
    )
    parser.set_defaults(run=lambda args: _run(parser, args))


@collector_paused()
def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if args.directory is None:
        if args.csv in (None, _STANDARD_OUTPUT):
            parser.error("give the sweep's folder")
        args.directory, args.csv = args.csv, _STANDARD_OUTPUT  # `--csv DIRECTORY`
    try:
        sweep = read_status(args.directory)
        goal = _goal_of(args) or sweep.goal
        if args.mean_over:
            _show_means(args, sweep.rows, goal)
        else:
            _show_trials(args, sweep.rows, goal)
    except BrokenPipeError:
        raise
    except (IsolateError, OSError, LookupError, TypeError, ValueError) as error:
        text = error.args[0] if isinstance(error, KeyError) else str(error)
        print(f"isolate results: {one_line(text)}", file=sys.stderr)
        return 1
    return 0


def _goal_of(args: argparse.Namespace) -> Goal | None:
    if args.minimize:
        return Goal(args.minimize, "min")
    return Goal(args.maximize, "max") if args.maximize else None


def _needs_goal(flag: str, rows: Sequence[TableRow]) -> ValueError:
    names = ", ".join(names_in(rows))
    return ValueError(
        f"{flag} needs a goal, and the sweep has none: give --minimize NAME or --maximize NAME"
        + (f", with one of {names}" if names else "")
    )


def _show_trials(args: argparse.Namespace, every_row: list[TableRow], goal: Goal | None) -> None:
    finished = [row for row in every_row if row.state in ("ok", "failed")]
    rows = best_first(finished, goal) if goal else finished
    if goal and _goal_of(args) and finished and goal.name not in (names := names_in(finished)):
        raise ValueError(f"no trial has {goal.name!r}. {what_they_have(goal.name, names)}")
    if args.top and not goal:
        raise _needs_goal("--top", finished)
    if goal and (args.top or _goal_of(args)) and any(map(is_complete, finished)):
        ranking = ranked(finished, goal.mode, goal.name)  # which says why, if they cannot be ranked
        rows = ranking[: args.top] if args.top else rows
    if args.csv:
        return _write(args.csv, _whole_columns(rows))
    lines = [*table_lines(report.columns_of(rows, finished, goal), room_on_screen()), "", _totals(every_row)]
    lines += [*report.settings_lines(finished), *report.best_lines(finished, goal)]
    show([*lines, *report.failure_lines(finished)])


def _show_means(args: argparse.Namespace, every_row: list[TableRow], goal: Goal | None) -> None:
    finished = [row for row in every_row if row.state in ("ok", "failed")]
    if not finished:
        raise ValueError("no trial has finished yet")
    names = names_in(finished)
    if not goal and (args.top or (VALUE not in names and len(names) != 1)):
        raise _needs_goal("--top" if args.top else "--mean-over", finished)
    key = goal.name if goal else min(names, key=lambda name: name != VALUE)
    over = [name.strip() for given in args.mean_over for name in given.split(",")]
    found = means(finished, over, key, goal.mode if goal else None)[: args.top]
    numbers: Columns = {
        "mean": [each.mean for each in found],
        "std": [each.std if each.trials > 1 else MISSING for each in found],
        "count": [each.trials for each in found],
    }
    settings = {
        f"param_{name}" if name in numbers else name: [each.setting[name] for each in found]
        for name in found[0].setting
    }
    if args.csv:
        return _write(args.csv, settings | numbers)
    columns = [report.text_column(name, cells) for name, cells in settings.items()]
    columns += [report.text_column(name, cells, need=3) for name, cells in numbers.items()]
    caption = f"The mean of {key} over {', '.join(over)}. {_totals(every_row)}"
    show([*table_lines(columns, room_on_screen()), "", caption, *report.failure_lines(finished)])


def _totals(rows: Sequence[TableRow]) -> str:
    parts = ", ".join(f"{number} {name}" for name, number in totals(rows).items())
    return f"{count(len(rows), 'trial')}: {parts}".removesuffix(": ")


def _whole_columns(rows: Sequence[TableRow]) -> Columns:
    facts: Columns = {
        "state": ["pruned" if row.pruned else row.state for row in rows],
        "outdated": [row.outdated for row in rows],
        "error": [row.error.line if row.error else None for row in rows],
        "seconds": [round(row.seconds, 3) for row in rows],
        "attempts": [row.attempts for row in rows],
        "folder": [row.directory for row in rows],
    }
    params, outcomes, _ = user_columns(rows, (), taken=["trial", *facts])
    return {"trial": [row.index for row in rows]} | params | outcomes | facts


def _write(path: str, columns: Columns) -> None:
    with contextlib.ExitStack() as opened:
        is_file = path != _STANDARD_OUTPUT
        target = os.path.expanduser(path) if is_file else os.dup(sys.stdout.fileno())
        encoding = "utf-8-sig" if is_file else "utf-8"  # without the mark, Excel guesses the encoding
        file = opened.enter_context(
            open(target, "w", encoding=encoding, errors="backslashreplace", newline="")
        )
        for cells in (list(columns), *zip(*columns.values(), strict=True)):
            csv.writer(file).writerow(map(_spreadsheet_cell, cells))


def _spreadsheet_cell(value: Any) -> Any:
    if value is MISSING or value is None:
        return ""
    if isinstance(value, (list, dict)):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    text = "\n".join(map(one_line, value.split("\n")))  # standard output may be a terminal
    return f"'{text}" if text.lstrip().startswith(_FORMULA) and not is_number(text) else text
