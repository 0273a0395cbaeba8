"""`isolate status`: what a sweep is doing, or how it ended, read from its folder."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from isolate._errors import IsolateError
from isolate._results.varying import Varying
from isolate._store import known
from isolate._store.logs import LOG
from isolate._store.snapshot import listed
from isolate._store.status import status_of_folder
from isolate._system import conventions
from isolate._system.collector import collector_paused
from isolate._text import count, duration, keywords, one_line, shorten

_Status = dict[str, Any]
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

    if args.directory is not None:
        sweeps = [status_of_folder(args.directory)]
    else:
        sweeps = []
        for folder in known.folders():
            try:
                sweeps.append(status_of_folder(folder))
            except IsolateError as error:
                print(f"isolate status: {one_line(str(error))}", file=sys.stderr)
    if args.json:
        whole = sweeps[0] if args.directory is not None else {"sweeps": sweeps}
        print(json.dumps(whole, check_circular=False), flush=True)
    else:
        _print(list(_whole(sweeps[0]) if args.directory is not None else _listing(sweeps)), args.watch)
    return any(sweep["state"] == "running" for sweep in sweeps)


def _print(lines: list[str], watching: bool) -> None:
    text = "\n".join(one_line(line).rstrip() for line in lines)
    if watching:
        text = f"\x1b[H\x1b[2J{text}" if conventions.can_draw_on(sys.stdout) else f"{text}\n"
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "replace").decode(encoding), flush=True)


def _listing(sweeps: list[_Status]) -> Iterator[str]:
    if not sweeps:
        yield _NONE
    for position, sweep in enumerate(sorted(sweeps, key=lambda sweep: sweep["state"] != "running")):
        yield from [""] if position else []
        yield from _heading(sweep)
        yield from _table(_in_state(sweep, "running")[:_MOST_RUNNING], sweep)


def _whole(sweep: _Status) -> Iterator[str]:
    yield from _heading(sweep)
    running = _in_state(sweep, "running")
    ended = [
        trial
        for trial in sweep["trials"]
        if trial["attempts"] and trial["state"] not in ("running", "waiting")
    ]
    latest = sorted(ended, key=lambda trial: trial["began"] + trial["seconds"])[-_MOST_ENDED:]
    if shown := running[:_MOST_RUNNING] + sorted(latest, key=lambda trial: trial["index"]):
        yield ""
        yield from _table(shown, sweep)
    if hidden := len(running) + len(ended) - len(shown):
        yield f"and {hidden} more; --json lists all"
    yield from _failures(sweep)


def _in_state(sweep: _Status, state: str) -> list[_Status]:
    return [trial for trial in sweep["trials"] if trial["state"] == state]


def _heading(sweep: _Status) -> Iterator[str]:
    state, trials = sweep["state"], sweep["trials"]
    spent = duration(max((sweep["ended"] or time.time()) - sweep["began"], 0))
    if state == "running":
        yield f"{sweep['directory']}: running for {spent}, as pid {sweep['pid']} on {sweep['host']}"
    else:
        ended = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(sweep["ended"]))
        yield f"{sweep['directory']}: {state} {ended}, after {spent}"
    pruned, earlier, outdated = (
        sum(trial[name] for trial in trials) for name in ("pruned", "earlier", "outdated")
    )
    counts = sweep["counts"]
    unread = max((sweep["total"] or 0) - (len(trials) - earlier), 0) if state == "running" else 0
    numbers = {
        "ok": counts["ok"] - pruned,
        "outdated": outdated,
        "pruned": pruned,
        **{name: counts[name] for name in ("failed", "cancelled", "running")},
        "waiting": counts["waiting"] + unread,
    }
    parts = [f"{number} {name}" for name, number in numbers.items() if number]
    parts += [f"about {duration(sweep['seconds_left'])} left"] if sweep["seconds_left"] is not None else []
    function = f" of {sweep['function']}()" if sweep["function"] else ""
    yield f"{count(len(trials) + unread, 'trial')}{function}: {', '.join(parts)}".removesuffix(": ")
    if earlier:
        yield f"That includes {earlier} from earlier calls."
    if outdated:
        yield f"{count(outdated, 'result')} came wholly or partly from other code or inputs than the latest call's."


def _table(trials: Sequence[_Status], sweep: _Status) -> Iterator[str]:
    if not trials:
        return
    columns = {
        "trial": [str(trial["index"]) for trial in trials],
        "state": ["pruned" if trial["pruned"] else trial["state"] for trial in trials],
        "note": [_notes(trial) for trial in trials],
        "where": [_where(trial, sweep["host"]) for trial in trials],
        "time": [duration(trial["seconds"]) for trial in trials],
        "parameters": _parameters([trial["params"] for trial in trials]),
        "value": [keywords(trial["value"], 60) if trial["value"] is not None else "" for trial in trials],
        "metrics": [keywords(trial["metrics"]) for trial in trials],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    widths = [max(map(len, (name, *cells))) for name, cells in columns.items()]
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    while sum(widths) + 2 * (len(widths) - 1) > room and max(widths) > 12:
        widths[widths.index(max(widths))] -= 1
    for row in (columns, *zip(*columns.values(), strict=True)):
        yield "  ".join(shorten(cell, width).ljust(width) for cell, width in zip(row, widths, strict=True))


def _notes(trial: _Status) -> str:
    again = [f"attempt {trial['attempts']}"] if trial["attempts"] > 1 else []
    return ", ".join([*again, *(name for name in ("earlier", "outdated") if trial[name])])


def _where(trial: _Status, host: str) -> str:
    device = f"GPU {','.join(map(str, trial['gpus']))}" if trial["gpus"] else "CPU"
    return device if trial["node"] == host else f"{one_line(trial['node'])} {device}"


def _parameters(points: list[Any]) -> list[str]:
    varying = Varying()
    varying.note(points)
    return [keywords(varying.first(point), 80) for point in points]


def _failures(sweep: _Status) -> Iterator[str]:
    causes: dict[tuple[str, str], list[_Status]] = {}
    for trial in _in_state(sweep, "failed"):
        causes.setdefault((trial["error"].partition(": ")[2], trial["place"]), []).append(trial)
    for (cause, place), trials in list(causes.items())[:_MOST_CAUSES]:
        yield ""
        yield f"{'Trials' if trials[1:] else 'Trial'} {listed([trial['index'] for trial in trials])} {cause}"
        yield from [f"    at {place}"] if place else []
        if trials[0]["directory"]:
            yield f"    see {os.path.join(trials[0]['directory'], LOG)}"
    if len(causes) > _MOST_CAUSES:
        yield ""
        yield f"and {count(len(causes) - _MOST_CAUSES, 'other cause')}; --json lists all"
