"""A worker's name in `ps` and `top`."""

from os import putenv, unsetenv  # as they are before a worker guards them

from setproctitle import setproctitle


def set_title(title: str) -> None:
    # Without the variable it writes over /proc/PID/environ, by which tools find a job's processes.
    putenv("SPT_NOENV", "1")
    setproctitle(title)
    unsetenv("SPT_NOENV")
