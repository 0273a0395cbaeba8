"""The findings as a table and as JSON."""

import json
import textwrap
from pathlib import Path

LABELS = {
    "gpu": "Measured on a real GPU.",
    "simulated": "SIMULATED DRIVER: this only checks the script. No figure here comes from a GPU.",
    "cpu": "NO GPU: this only checks the script, with tiny models. No figure here comes from a GPU.",
}


def heading(found):
    facts = [f"  {name}: {value}" for name, value in found["machine"].items() if name != "kind"]
    return "\n".join([found["label"], *facts, ""])


def table(part):
    took = f", {part['seconds']:.0f} s" if "seconds" in part else ""
    lines = [f"{part['title']} [{part['state']}{took}]" + (f": {part['why']}" if part["why"] else "")]
    width = max((len(row["what"]) for row in part["rows"]), default=0)
    for row in part["rows"]:
        value = row["value"]
        value = ("yes" if value else "no") if isinstance(value, bool) else f"{value} {row['unit']}".strip()
        note = textwrap.shorten(row["note"], 240)  # the JSON has all of it
        lines.append(f"  {row['what']:<{width}}  {value:>16}  {note}".rstrip())
    if part["why"] and part.get("output"):
        lines += [f"  | {line}" for line in part["output"].splitlines()[-5:]]
    return "\n".join([*lines, ""])


def write(found, stem):
    Path(f"{stem}.json").write_text(json.dumps(found, indent=1) + "\n")
    Path(f"{stem}.txt").write_text("\n".join([heading(found), *map(table, found["parts"])]), encoding="utf-8")
