"""Where in the user's code a trial failed, read from the text of its traceback or its stacks."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Iterator

from isolate._engine.events import Failure
from isolate._errors import PACKAGE_FOLDER, TrialCrashed
from isolate._system import ipython, origins
from isolate._text import one_line, shorten

# Only a traceback has the second comma, and only one of an exception group has the bar.
_FRAME = re.compile(
    r'^(?P<indent>[ |]+)File "(?P<file>.*)", line (?P<line>\d+)(?:,? in (?P<function>.*))?$', re.MULTILINE
)
_AWAITING_THREAD = re.compile(r'concurrent.futures.|threading\.py", line \d+ in join')
THREAD = re.compile(r"^(?=Thread |Current thread |Stack \()", re.MULTILINE)


def place_of(failure: Failure) -> str:
    """Return the innermost line of the user's own, with its code. Failing that, a library's."""
    frames = [frame for frame in _frames(failure) if not _is_ours(frame["file"])]
    if not frames:
        return ""
    frame = next((frame for frame in frames if is_users(frame["file"])), frames[0])
    indent, file, line, function = frame.group("indent", "file", "line", "function")
    following = frame.string[frame.end() + 1 :].partition("\n")[0]
    if _traceback(failure):  # it has the text that ran, which may have been edited since
        code = following.removeprefix(indent) if following.startswith(f"{indent}  ") else ""
    else:
        code = linecache.getline(file, int(line))
    place = f"{ipython.cell_name(file) or _short(file)}, line {line}"
    if function:
        place += f", in {function}"
    return one_line(f"{place}: {shorten(code.strip(), 100)}" if code.strip() else place)


def with_cells(text: str) -> str:
    """Name a notebook's cells as IPython does."""

    def named(frame: re.Match[str]) -> str:
        file = frame["file"]
        cell = ipython.cell_name(file)
        return frame[0].replace(f'File "{file}"', cell) if cell else frame[0]

    return _FRAME.sub(named, text)


def is_users(file: str) -> bool:
    return not (_is_ours(file) or file.startswith("<frozen ") or origins.is_installed_path(file))


def _is_ours(file: str) -> bool:
    return (
        file.startswith(PACKAGE_FOLDER) or f"{os.sep}isolate_backends{os.sep}" in file or file == "<string>"
    )


def _traceback(failure: Failure) -> str:
    """A command that exits with a status has printed its own, if it is a Python script."""
    is_command = failure.code is not None and failure.kind is not TrialCrashed
    return failure.traceback or (failure.output if is_command else "")


def _frames(failure: Failure) -> Iterator[re.Match[str]]:
    """Yield the frames, the most telling first."""
    yield from reversed(list(_FRAME.finditer(_traceback(failure))))
    for stacks in failure.stacks:
        threads = THREAD.split(stacks)[::-1]  # the main thread is listed last
        if failure.code is not None:  # only in a crash is the current thread the one at fault
            threads.sort(key=lambda thread: not thread.startswith("Current"))
        elif _AWAITING_THREAD.search(threads[0]):  # that one is where it hangs
            threads.append(threads.pop(0))
        for thread in threads:
            yield from _FRAME.finditer(thread)


def _short(file: str) -> str:
    try:
        return file.removeprefix(os.path.join(os.getcwd(), ""))
    except FileNotFoundError:
        return file
