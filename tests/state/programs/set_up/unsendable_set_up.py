"""A package is set up with something that cannot be sent."""

import threading

from runner import run

import lib

lib.LOCK = threading.Lock()
run(lambda _: lib.parse(1), [0])
