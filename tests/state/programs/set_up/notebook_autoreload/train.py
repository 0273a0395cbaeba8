"""In a notebook, an edit counts under autoreload."""

import os
import time
from pathlib import Path

from runner import tell

from IPython.core.interactiveshell import InteractiveShell

os.environ["IPYTHONDIR"] = "."
shell = InteractiveShell.instance()


def cell(text):
    outcome = shell.run_cell(text, store_history=True)
    return str(outcome.error_in_exec) if outcome.error_in_exec else outcome.result


cell("import config, lib, random\nfrom runner import run\n%time 1")

cell("%load_ext autoreload\n%autoreload 2")
assert cell("run(lambda _: config.size(), [0])") == [1]
Path("config.py").write_text("def size(): return 22")
os.utime("config.py", (time.time() + 2,) * 2)
value = cell("run(lambda _: config.size(), [0])")
print()
tell(str(value))
