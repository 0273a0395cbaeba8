"""The process of a reference import. It reads its order from standard input, and answers on standard output."""

from __future__ import annotations

import os
import pickle
import sys
from typing import NoReturn

from isolate._state.snapshot import reference

from .repeated_import import sparing_files


def main() -> NoReturn:
    job, subject, sys.argv = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # for what the import prints
        with sparing_files():
            pickle.dump(getattr(reference, job)(*subject), answers)
    os._exit(0)
