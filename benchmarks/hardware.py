"""Check and measure isolate on this machine's GPU, in under 8 minutes. isolate need not be installed.

It uses one card, which should be idle, and skips what needs a framework that is missing. Each part runs in
its own process with a time limit, and whatever it has found by then is kept.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from hardware_parts import PARTS, ROOT, report

SOURCES = [str(ROOT), str(ROOT / "backends"), str(ROOT / "tests" / "gpusim"), str(ROOT / "benchmarks")]
PACKAGES = ("torch", "torchvision", "lightning", "transformers", "tensorflow", "jax", "joblib", "pytest")
LATER_PARTS_KEEP = 0.75  # of their shares; most parts end early, so one that is slow may borrow the rest


def version(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def missing_dependencies():
    block = re.search(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1]
    return [f"'{whole}'" for whole, name in re.findall(r'"(([\w.-]+)[^"]*)"', block) if not version(name)]


def describe_machine(card):
    import isolate

    kind = "cpu" if not card else "simulated" if "GPUSIM_DIR" in os.environ else "gpu"
    machine = {
        "kind": kind,
        "isolate": isolate.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "cores": len(os.sched_getaffinity(0)),
    }
    if card:
        sizes = f"{card.memory_free >> 20} of {card.memory_total >> 20} MiB free"
        machine["card"] = f"{card.name}, {sizes}"
    return machine | {package: version(package) for package in PACKAGES if version(package)}


def why_skipped(part, kind):
    if kind not in part.kinds:
        return "it needs a GPU" if kind == "cpu" else "the simulated driver cannot run it"
    if missing := [name for name in part.needs if not find_spec(name)]:
        return f"{' and '.join(missing)} would have to be installed"
    if "jax" in part.needs and kind != "cpu" and not find_spec("jax_plugins"):
        return "JAX is installed without its CUDA extra"
    return None


def end(process):
    """Kill a part and whatever it has started. Workers have process groups of their own."""
    import psutil

    descendants = []
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # a driver that hangs can keep it from dying
        process.wait(2)


def run(part, seconds, variables):
    """Return a part's rows, and how it ended."""
    with tempfile.TemporaryDirectory(prefix="isolate-hardware-", ignore_cleanup_errors=True) as folder:
        rows, log, began = Path(folder, "rows"), Path(folder, "log"), time.monotonic()
        rows.touch()
        given = variables | {"HARDWARE_ROWS": str(rows), "HARDWARE_DEADLINE": str(began + seconds)}
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "hardware_parts", part.name],
                cwd=folder,
                env=os.environ | given,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            code = process.wait(seconds)
            state, why = ("failed", f"it ended with status {code}") if code else ("ok", None)
        except subprocess.TimeoutExpired:
            state, why = "failed", f"it was stopped after {seconds:.0f} s"
        except KeyboardInterrupt:
            state, why = "interrupted", None
        finally:
            end(process)
        found = [json.loads(line) for line in rows.read_text().split("\n")[:-1]]
        if state == "ok" and not all(row["ok"] for row in found):
            state = "failed"
        result = {"state": state, "why": why, "seconds": round(time.monotonic() - began, 1), "rows": found}
        return result | ({"output": log.read_text(errors="replace")[-4000:]} if state == "failed" else {})


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    names = [part.name for part in PARTS]
    parser.add_argument("--gpu", type=int, help="the N of cuda:N (default: the card with most free memory)")
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="PART", help=", ".join(names)
    )
    parser.add_argument("--seconds", type=int, default=460, help="for all parts together (default: 460)")
    parser.add_argument("--output", default="hardware-report", help="writes OUTPUT.txt and OUTPUT.json")
    args = parser.parse_args()
    if args.seconds < 1:
        parser.error("--seconds must be at least 1")
    if not os.access(Path(args.output).parent, os.W_OK):
        parser.error(f"--output: cannot write in {Path(args.output).parent}")
    return parser, args


def main():
    parser, args = parse_arguments()
    deadline = time.monotonic() + args.seconds
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if missing := missing_dependencies():
        sys.exit(
            f"isolate needs these small packages:\n  {sys.executable} -m pip install {' '.join(missing)}"
        )
    sys.path[:0] = SOURCES
    import isolate

    cards = [card for card in isolate.devices() if args.gpu in (None, card.index)]
    if args.gpu is not None and not cards:
        parser.error(f"--gpu: there is no GPU {args.gpu}")
    card = max(cards, key=lambda card: card.memory_free, default=None)
    machine = describe_machine(card)
    variables = {
        "HARDWARE_KIND": machine["kind"],
        "CUDA_VISIBLE_DEVICES": card.uuid if card else "",
        "PYTHONPATH": os.pathsep.join([*SOURCES, *filter(None, [os.environ.get("PYTHONPATH")])]),
    }
    found = {"label": report.LABELS[machine["kind"]], "machine": machine, "parts": []}
    print(report.heading(found), flush=True)

    chosen = [(part, why_skipped(part, machine["kind"])) for part in PARTS if part.name in args.only]
    for place, (part, why) in enumerate(chosen):
        result = {"state": "skipped", "why": why, "rows": []}
        if not why:
            later = LATER_PARTS_KEEP * sum(other.share for other, skip in chosen[place + 1 :] if not skip)
            left = max(0, deadline - time.monotonic())
            result = run(part, left * part.share / (part.share + later), variables)
        found["parts"].append({"name": part.name, "title": part.title, **result})
        report.write(found, args.output)
        print(report.table(found["parts"][-1]), flush=True)
        if result["state"] == "interrupted":
            break
    print(f"{found['label']}\nWritten to {args.output}.txt and {args.output}.json")
    states = {part["state"] for part in found["parts"]}
    return 130 if "interrupted" in states else int("failed" in states)


if __name__ == "__main__":
    sys.exit(main())
