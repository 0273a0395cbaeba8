"""The call changes its argument, not the package."""

from runner import run, tell

import lib

graph = {}
lib.set_label(graph, lib.parse("x"))
tell(run(lambda _: lib.mode(), [0, 1]))
