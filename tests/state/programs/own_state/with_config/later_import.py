"""A later import reads what the script set before it."""

from pathlib import Path

from runner import run, tell

import config

Path("rows").write_text("abc")
config.PATH = "rows"
import data

tell(run(lambda _: data.ROWS, [0]))
