"""Set-up in a function that imports the package under another name."""

from runner import run, tell

import lib


def prepare():
    import lib as other

    other.set_mode(1)


prepare()
tell(run(lambda _: lib.mode(), [0, 1]))
