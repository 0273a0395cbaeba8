"""A notebook's cells are read like a script, and any global may be read later."""

import os

from runner import tell

from IPython.core.interactiveshell import InteractiveShell

os.environ["IPYTHONDIR"] = "."
shell = InteractiveShell.instance()


def cell(text):
    outcome = shell.run_cell(text, store_history=True)
    return str(outcome.error_in_exec) if outcome.error_in_exec else outcome.result


cell("import config, lib, random\nfrom runner import run\n%time 1")

cell("config.EPOCHS = lib.LIMIT = 5\nlib.set_mode(1)")
cell("def f(n): return config.EPOCHS, lib.LIMIT, lib.mode(), random.random()")
cell("%%time\ntable = {}\ndef g(n):\n  table[n] = 1")
values = [cell(text) for text in ["random.seed(0)\nrun(f, [0])"] * 2 + ["run(g, [0])"]]
print()
tell(values)
