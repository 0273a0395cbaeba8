"""`isolate status`: what a sweep is doing, or how it ended, read from its folder."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from isolate._errors import IsolateError
from isolate._goal import VALUE
from isolate._results.ranking import shown_ranking, shown_score
from isolate._results.table_row import TableRow, count_states
from isolate._results.wording import labels_of
from isolate._store import known
from isolate._store.status import SweepStatus, read_status
from isolate._system import conventions
from isolate._system.collector import collector_paused
from isolate._text import brief, count, duration, escaped, keywords, one_line

from . import report
from .text_table import Column, room_on_screen, show, table_lines

_MOST_RUNNING = 64
_MOST_ENDED = 12
_MOST_BEST = 5  # among those
_PAUSE = 1.0
_NONE = "No sweep has used directory= on this machine lately. Only those leave a record."


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "status",
        help="show what a sweep is doing, or how it ended",
        description="Read the folder that a sweep has as directory=. With no folder, list your sweeps on this machine.",
        epilog="Exit code: 0 if the record was read, whatever it says; 1 if it could not be.",
    )
    parser.add_argument("directory", nargs="?", metavar="DIRECTORY")
    parser.add_argument("--json", action="store_true", help="print one JSON object, on one line")
    parser.add_argument(
        "--watch", action="store_true", help="show it again every second, until nothing is running"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    try:
        while _show(args) and args.watch:
            time.sleep(_PAUSE)
    except BrokenPipeError:  # as under `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (IsolateError, OSError) as error:
        print(f"isolate status: {one_line(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


@collector_paused()
def _show(args: argparse.Namespace) -> bool:
    """Returns whether anything is running."""
    if args.directory is None:
        sweeps = _known_sweeps()
        if args.json:
            _print_json({"sweeps": [sweep.as_json() for sweep in sweeps]})
        else:
            _print(_listing(sweeps), args.watch)
        return any(sweep.state == "running" for sweep in sweeps)
    sweep = read_status(args.directory)
    if args.json:
        _print_json(sweep.as_json())
    else:
        _print(_in_detail(sweep), args.watch)
    return sweep.state == "running"


def _known_sweeps() -> list[SweepStatus]:
    sweeps = []
    for folder in known.folders():
        try:
            sweeps.append(read_status(folder))
        except IsolateError as error:
            print(f"isolate status: {one_line(str(error))}", file=sys.stderr)
    return sweeps


def _print_json(data: dict[str, Any]) -> None:
    print(json.dumps(data, check_circular=False), flush=True)


def _print(lines: Iterable[str], watching: bool) -> None:
    is_drawn = watching and conventions.can_draw_on(sys.stdout)
    show(lines, before="\x1b[H\x1b[2J" * is_drawn, after="\n" * (watching and not is_drawn))


def _listing(sweeps: list[SweepStatus]) -> Iterator[str]:
    if not sweeps:
        yield _NONE
    for position, sweep in enumerate(sorted(sweeps, key=lambda sweep: sweep.state != "running")):
        if position:
            yield ""
        yield from _heading(sweep)
        yield from _table(_in_state(sweep, "running")[:_MOST_RUNNING], sweep)


def _in_detail(sweep: SweepStatus) -> Iterator[str]:
    yield from _heading(sweep)
    running = _in_state(sweep, "running")
    ended = [row for row in sweep.rows if row.attempts and row.has_ended]
    best = shown_ranking(ended, sweep.goal)[:_MOST_BEST]
    # Those that were cancelled all ended last, and tell the least.
    others = sorted(
        (row for row in ended if row not in best),
        key=lambda row: (row.state != "cancelled", row.began + row.seconds),
    )
    latest = others[len(best) - _MOST_ENDED :]
    if shown := running[:_MOST_RUNNING] + best + sorted(latest, key=lambda row: row.index):
        yield ""
        yield from _table(shown, sweep)
    if hidden := len(running) + len(ended) - len(shown):
        yield f"and {hidden} more; `isolate results` lists all that have finished"
    yield from report.failure_lines(sweep.rows)


def _in_state(sweep: SweepStatus, state: str) -> list[TableRow]:
    return [row for row in sweep.rows if row.state == state]


def _heading(sweep: SweepStatus) -> Iterator[str]:
    rows, states = sweep.rows, count_states(sweep.rows)
    pruned = sum(row.pruned for row in rows)
    earlier = sum(row.earlier for row in rows)
    outdated = sum(row.outdated for row in rows)
    spent = duration(max((sweep.ended or time.time()) - sweep.began, 0))
    if sweep.state == "running":
        yield f"{escaped(sweep.directory)}: running for {spent}, as pid {sweep.pid} on {sweep.host}"
        unread = max((sweep.total or 0) - (len(rows) - earlier), 0)  # points that have no row yet
    else:
        ended = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(sweep.ended))
        yield f"{escaped(sweep.directory)}: {sweep.state} {ended}, after {spent}"
        unread = 0
    numbers = {
        "ok": states["ok"] - pruned,
        "outdated": outdated,
        "pruned": pruned,
        "failed": states["failed"],
        "cancelled": states["cancelled"],
        "running": states["running"],
        "waiting": states["waiting"] + unread,
    }
    parts = [f"{number} {name}" for name, number in numbers.items() if number]
    if sweep.seconds_left is not None:
        parts.append(f"about {duration(sweep.seconds_left)} left")
    function = f" of {sweep.function}()" if sweep.function else ""
    yield f"{count(len(rows) + unread, 'trial')}{function}: {', '.join(parts)}".removesuffix(": ")
    if earlier:
        yield f"That includes {earlier} from earlier calls."
    if outdated:
        yield f"{count(outdated, 'result')} came wholly or partly from other code or inputs than the latest call's."
    yield from report.best_lines(rows, sweep.goal)


def _table(rows: Sequence[TableRow], sweep: SweepStatus) -> Iterable[str]:
    if not rows:
        return ()
    scores = [shown_score(row, sweep.goal.name) if sweep.goal else None for row in rows]
    others = 0 if sweep.goal else 2
    columns = [
        Column("trial", [str(row.index) for row in rows], need=3),
        Column("state", ["pruned" if row.pruned else row.state for row in rows], need=3),
        Column("note", [_notes(row) for row in rows]),
        Column("where", [_where(row, sweep.host) for row in rows], need=0),
        Column("time", [row.time_cell for row in rows], need=0),
        Column("parameters", _parameters(rows, sweep)),
        Column(
            sweep.goal.name if sweep.goal else "", ["" if score is None else brief(score) for score in scores]
        ),
        Column("value", [_value(row, sweep) for row in rows], others),
        Column("metrics", [_others(row.metrics, sweep) for row in rows], others),
    ]
    return table_lines(columns, room_on_screen())


def _value(row: TableRow, sweep: SweepStatus) -> str:
    if row.value is None or row.value == row.metrics or (sweep.goal and sweep.goal.name == VALUE):
        return ""
    return _others(row.value, sweep, 60)


def _others(values: Any, sweep: SweepStatus, width: int = 200) -> str:
    """The goal has a column of its own."""
    if sweep.goal and isinstance(values, dict):
        values = {name: value for name, value in values.items() if name != sweep.goal.name}
    return keywords(values, width)


def _notes(row: TableRow) -> str:
    notes = {f"attempt {row.attempts}": row.attempts > 1, "earlier": row.earlier, "outdated": row.outdated}
    return ", ".join(note for note, applies in notes.items() if applies)


def _where(row: TableRow, host: str) -> str:
    device = f"GPU {row.gpu_cell}" if row.gpu_indices else "CPU"
    return device if row.node == host else f"{one_line(row.node or '')} {device}"


def _parameters(rows: Sequence[TableRow], sweep: SweepStatus) -> list[str]:
    """Those that vary. The first trials help to tell which do, where few are shown."""
    return labels_of([row.params for row in (*rows, *sweep.rows[:_MOST_RUNNING])], 64)[: len(rows)]
