"""`isolate status`: what a sweep is doing, or how it ended, read from its folder."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from isolate._errors import IsolateError
from isolate._results.table_row import TableRow, count_states
from isolate._results.varying import Varying
from isolate._store import known
from isolate._store.logs import LOG
from isolate._store.snapshot import listed
from isolate._store.status import SweepStatus, read_status
from isolate._system import conventions
from isolate._system.collector import collector_paused
from isolate._text import count, duration, keywords, one_line

from .text_table import Column, table_lines

_MOST_RUNNING = 64
_MOST_ENDED = 12
_MOST_CAUSES = 8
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
    text = "\n".join(one_line(line).rstrip() for line in lines)
    if watching:
        text = f"\x1b[H\x1b[2J{text}" if conventions.can_draw_on(sys.stdout) else f"{text}\n"
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "replace").decode(encoding), flush=True)


def _listing(sweeps: list[SweepStatus]) -> Iterator[str]:
    if not sweeps:
        yield _NONE
    for position, sweep in enumerate(sorted(sweeps, key=lambda sweep: sweep.state != "running")):
        if position:
            yield ""
        yield from _heading(sweep)
        yield from _table(_in_state(sweep, "running")[:_MOST_RUNNING], sweep.host)


def _in_detail(sweep: SweepStatus) -> Iterator[str]:
    yield from _heading(sweep)
    running = _in_state(sweep, "running")
    ended = [row for row in sweep.rows if row.attempts and row.has_ended]
    latest = sorted(ended, key=lambda row: row.began + row.seconds)[-_MOST_ENDED:]
    if shown := running[:_MOST_RUNNING] + sorted(latest, key=lambda row: row.index):
        yield ""
        yield from _table(shown, sweep.host)
    if hidden := len(running) + len(ended) - len(shown):
        yield f"and {hidden} more; --json lists all"
    yield from _failures(sweep)


def _in_state(sweep: SweepStatus, state: str) -> list[TableRow]:
    return [row for row in sweep.rows if row.state == state]


def _heading(sweep: SweepStatus) -> Iterator[str]:
    rows, states = sweep.rows, count_states(sweep.rows)
    pruned = sum(row.pruned for row in rows)
    earlier = sum(row.earlier for row in rows)
    outdated = sum(row.outdated for row in rows)
    spent = duration(max((sweep.ended or time.time()) - sweep.began, 0))
    if sweep.state == "running":
        yield f"{sweep.directory}: running for {spent}, as pid {sweep.pid} on {sweep.host}"
        unread = max((sweep.total or 0) - (len(rows) - earlier), 0)  # points that have no row yet
    else:
        ended = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(sweep.ended))
        yield f"{sweep.directory}: {sweep.state} {ended}, after {spent}"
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


def _table(rows: Sequence[TableRow], host: str) -> Iterable[str]:
    if not rows:
        return ()
    columns = [
        Column("trial", [str(row.index) for row in rows]),
        Column("state", ["pruned" if row.pruned else row.state for row in rows]),
        Column("note", [_notes(row) for row in rows]),
        Column("where", [_where(row, host) for row in rows]),
        Column("time", [row.time_cell for row in rows]),
        Column("parameters", _parameters([row.params for row in rows])),
        Column("value", [keywords(row.value, 60) if row.value is not None else "" for row in rows]),
        Column("metrics", [keywords(row.metrics) for row in rows]),
    ]
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    return table_lines(columns, room)


def _notes(row: TableRow) -> str:
    notes = {f"attempt {row.attempts}": row.attempts > 1, "earlier": row.earlier, "outdated": row.outdated}
    return ", ".join(note for note, applies in notes.items() if applies)


def _where(row: TableRow, host: str) -> str:
    device = f"GPU {row.gpu_cell}" if row.gpu_indices else "CPU"
    return device if row.node == host else f"{one_line(row.node or '')} {device}"


def _parameters(points: list[Any]) -> list[str]:
    varying = Varying()
    varying.note(points)
    return [keywords(varying.first(point), 80) for point in points]


def _failures(sweep: SweepStatus) -> Iterator[str]:
    causes: dict[tuple[str, str], list[TableRow]] = {}
    for row in _in_state(sweep, "failed"):
        if row.error:
            causes.setdefault((row.error.summary, row.error.place), []).append(row)
    for (summary, place), rows in list(causes.items())[:_MOST_CAUSES]:
        subject = "Trials" if len(rows) > 1 else "Trial"
        yield ""
        yield f"{subject} {listed([row.index for row in rows])} {summary}"
        if place:
            yield f"    at {place}"
        if directory := rows[0].directory:
            yield f"    see {os.path.join(directory, LOG)}"
    if len(causes) > _MOST_CAUSES:
        yield ""
        yield f"and {count(len(causes) - _MOST_CAUSES, 'other cause')}; --json lists all"
