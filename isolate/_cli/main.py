"""The `isolate` command."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from isolate import __version__
from isolate._gpu.variables import VISIBLE
from isolate._text import count, printable, size

from . import doctor, results, run, status

_EXIT_CODES = {"ok": 0, "failed": 1, "incomplete": 3}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="isolate", description="Train many models on the GPUs you have.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    run.add_parser(subparsers)
    status.add_parser(subparsers)
    results.add_parser(subparsers)
    _add_doctor(subparsers)
    args, code = parser.parse_args(argv), 1
    try:
        code = int(args.run(args))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`; Python would meet it again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return code


def _add_doctor(subparsers: Any) -> None:
    command = subparsers.add_parser(
        "doctor",
        help="check that trials can be pinned and capped on this machine",
        description="List the GPUs and frameworks, then run a small trial on each GPU with each framework.",
        epilog="Exit code: 0 if every check passed, 1 if one failed, 3 if none failed but some could not run.",
    )
    command.add_argument("--json", action="store_true", help="print one JSON object")
    command.add_argument(
        "--framework",
        action="append",
        choices=[*doctor.FRAMEWORKS, "none"],
        help="check only this one; may be repeated (default: all that are installed)",
    )
    command.set_defaults(run=_doctor)


def _doctor(args: argparse.Namespace) -> int:
    report = doctor.inspect()
    if not args.json:
        _show_machine(report)
    report["checks"] = []
    for check in doctor.checks(report, args.framework):
        report["checks"].append(check)
        if not args.json:
            where = "CPU" if check["gpu"] is None else f"GPU {check['gpu']}"
            _show(f"  {check['result']:<7}  {where}, {check['framework']}: {check['detail']}")
    verdict = report["verdict"] = doctor.verdict(report)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _show(f"\nVerdict: {verdict}{'' if report['gpus'] else ' (no GPU was checked)'}")
    return _EXIT_CODES[verdict]


def _show_machine(report: dict[str, Any]) -> None:
    _show(f"isolate {report['isolate']}, Python {report['python']}, {count(report['cores'], 'core')}")
    _show("\nGPUs" if report["gpus"] else "\nNo GPU is visible: trials run on the CPU.")
    if report["cuda_visible_devices"] is not None:
        _show(f"  {VISIBLE}={report['cuda_visible_devices']!r}")
    for gpu in report["gpus"]:
        state = "lost" if gpu["lost"] else f"{size(gpu['memory_free'])} free of {size(gpu['memory_total'])}"
        mode = "" if gpu["mode"] == "default" else f", {gpu['mode']} mode"
        _show(f"  {gpu['index']}: {gpu['name']}, {state}{mode}, {gpu['uuid']}")
        for user in gpu["users"]:
            who = f" ({user['name']}, of {user['user']})" if user["name"] else ""
            _show(
                f"     pid {user['pid']}{who} holds {size(user['memory']) if user['memory'] else 'some of it'}"
            )
        for sweep in gpu["sweeps"]:
            _show(f"     a sweep in pid {sweep['pid']} has booked {size(sweep['memory'])}")
    for problem in report["problems"]:
        _show(f"  Problem: {problem}")
    _show("\nFrameworks")
    for name, version in report["frameworks"].items():
        _show(f"  {name}: {version or 'not installed'}")
    _show("\nChecks")


def _show(text: str) -> None:
    print(printable(text), flush=True)
