"""An attribute that the script set survives a library's lossy pickling."""

import os

from runner import run, tell

import lib
import pandas

env, table = lib.Env(), pandas.DataFrame({"a": [1]})
env.gravity, table.name = 5, "train"
tell(run(lambda _: [env.gravity, env.pid == os.getpid(), table.name], [0]))
