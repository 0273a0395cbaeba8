"""Set-up by one of the user's modules."""

from runner import run, tell

import lib
import boot

boot.VERSION  # noqa: B018
tell(run(lambda _: lib.mode(), [0, 1]))
