"""Set-up by a function that was imported under another name."""

from runner import run, tell

import lib
from lib import set_mode as choose

choose("fast")
tell(run(lambda _: lib.mode(), [0, 1]))
