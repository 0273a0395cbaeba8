"""The process of a reference import. It reads its order from standard input, and answers on standard output."""

from __future__ import annotations

import os
import pickle
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import NoReturn

from isolate._state.snapshot import reference
from isolate._system import origins

from .repeated_import import sparing_files


def main() -> NoReturn:
    job, subject, sys.argv = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # for what the import prints
        _compile_users_modules()
        with sparing_files():
            pickle.dump(getattr(reference, job)(*subject), answers)
    os._exit(0)


def _compile_users_modules() -> None:
    """Python trusts cached bytecode by whole seconds, so it would miss a quick edit that workers see."""
    origins.installed_folders()  # it imports, which must not happen from inside the loader
    get_code = SourceFileLoader.get_code

    def from_source(loader: SourceFileLoader, name: str) -> CodeType | None:
        if origins.is_ours(name) or origins.is_installed_path(loader.path):
            return get_code(loader, name)
        return loader.source_to_code(loader.get_data(loader.path), loader.path)

    SourceFileLoader.get_code = from_source  # type: ignore[method-assign,assignment]
