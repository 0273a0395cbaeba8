"""Tracebacks that mark the right line after pickling.

tblib's frames claim that their function begins at the failing line. IPython counts from there, and so marks
the `def` of any function in a cell.
"""

from __future__ import annotations

import ast
import itertools
import sys
from collections.abc import Sequence
from types import TracebackType
from typing import Any

from isolate._public import public

# The file, the function, its first line, the failing line, what failed within it, and the frame's globals.
_Frame = tuple[str, str, int, int, tuple[int, int, int] | None, dict[str, Any]]


def reduce(trace: TracebackType | None) -> tuple[Any, ...]:
    frames: list[_Frame] = []
    while trace:
        code, names = trace.tb_frame.f_code, trace.tb_frame.f_globals
        line = trace.tb_lineno or code.co_firstlineno
        kept: dict[str, Any] = {name: names[name] for name in ("__name__", "__file__") if name in names}
        frames.append((code.co_filename, code.co_name, code.co_firstlineno, line, _span(trace), kept))
        trace = trace.tb_next
    return _traceback, (frames,)


def _span(trace: TracebackType) -> tuple[int, int, int] | None:
    """Return how many more lines the failing expression has, and the columns where it begins and ends."""
    if sys.version_info >= (3, 11) and trace.tb_lasti >= 0:
        positions = itertools.islice(trace.tb_frame.f_code.co_positions(), trace.tb_lasti // 2, None)
        line, last, begin, end = next(positions, (None,) * 4)
        if line == trace.tb_lineno and last is not None and begin is not None and end is not None:
            return last - line, begin, end
    return None


@public
def _traceback(frames: Sequence[_Frame]) -> TracebackType | None:
    trace = None
    for file, name, first, line, span, names in reversed(frames):
        first = min(first, line)
        more, begin, end = span or (0, -1, -1)
        stub = ast.parse("pass\nraise Exception")  # with `pass`, the code begins at line 1
        for node in ast.walk(stub.body[1]):
            at = line - first + 1
            vars(node).update(lineno=at, end_lineno=at + more, col_offset=begin, end_col_offset=end)
        renamed: dict[str, Any] = {"co_qualname": name} if sys.version_info >= (3, 11) else {}
        code = compile(stub, file, "exec").replace(co_name=name, co_firstlineno=first, **renamed)
        try:
            exec(code, dict(names), {})
        except Exception as error:
            raised = error.__traceback__ and error.__traceback__.tb_next
            assert raised
            raised.tb_next, trace = trace, raised
    return trace
