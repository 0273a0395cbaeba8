"""A package that a tool put on the path is not the user's."""

import os
import sys

from runner import run, tell

sys.path.append(os.path.abspath("target"))
import mine
import tool

callers = [mine.DRAWN, tool.DRAWN]
tell(run(lambda _: [callers[0] == mine.DRAWN, callers[1] == tool.DRAWN], [0]))
