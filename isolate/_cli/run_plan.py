"""What the arguments of `isolate run` ask for: a command and its points, checked before anything starts."""

from __future__ import annotations

import argparse
import difflib
import functools
import itertools
import shutil
from collections.abc import Callable
from typing import Any

from isolate._api.grid import MOST_POINTS, expand
from isolate._api.options import Options
from isolate._api.sampling import sample
from isolate._commands import locating, reading, shell_lines
from isolate._commands.command import Command
from isolate._commands.metrics import checked
from isolate._commands.plan import environment_of
from isolate._commands.scripts import PythonScript
from isolate._errors import require
from isolate._text import suggestion

from . import written_points
from .written_points import Points


def command_and_points(
    args: argparse.Namespace, options: Options, say: Callable[[str], None]
) -> tuple[Command, Points]:
    """Raises ValueError or TypeError with words for the user."""
    _check_search(args, options)
    command, points = _as_given(args, options, say)
    _check(command, points, options)
    return command, points


def _as_given(
    args: argparse.Namespace, options: Options, say: Callable[[str], None]
) -> tuple[Command, Points]:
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
        scores = {*metrics, options.goal.name} if options.goal else set(metrics)
        rows = written_points.points_in(args.points, command.words, scores, say)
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
