"""What hardware.py tells a part, and how the part answers. It works in the part's trials too."""

import contextlib
import json
import os
import time
import traceback

KIND = os.environ["HARDWARE_KIND"]


def seconds_left():
    return float(os.environ["HARDWARE_DEADLINE"]) - time.monotonic()


def record(what, value, unit="", note="", ok=True):
    """Write a row at once, so that it outlives a crash or a hang."""
    value = round(value, 3) if isinstance(value, float) else value
    with open(os.environ["HARDWARE_ROWS"], "a") as file:
        file.write(json.dumps({"what": what, "value": value, "unit": unit, "note": note, "ok": ok}) + "\n")


@contextlib.contextmanager
def trying(what):
    """Turn an error into a row, and go on."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        record(what, "FAILED", note=f"{type(error).__name__}: {error}"[:2000], ok=False)
