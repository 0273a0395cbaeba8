"""A module's second import, in a trial, undoes no file."""

import os
from pathlib import Path

from runner import run, tell

import utils


def note(n):
    utils.LOG.warning(n), utils.TABLE.write(f"{n}\n"), Path(utils.OUT, str(n)).touch()


note(0), run(note, [1, 2], n_jobs=1), note(3)
tell(
    [sorted(os.listdir(utils.OUT)), *(Path(utils.OUT, name).read_text().split() for name in ("log", "table"))]
)
