"""What type checkers, Tab and `help` know of the options."""

import inspect
import os
import pydoc
import re
import subprocess
import sys

import pytest

import isolate
from isolate._api.options import OPTIONS
from support import ROOT

SCRIPT = """\
from pathlib import Path

import isolate


def train(lr: float) -> float:
    return lr


grid = {"lr": [0.1]}
results = isolate.map(train, grid, per_device="auto", devices=[0, 1], directory=Path("runs"), env={"A": None})
isolate.map(train, param_grid=grid, memory=lambda p: "2GB" if p["lr"] else None, trial_timeout=5, seed=None)
best: float = results.best("max").value
first: float = results[0] + results.trials[0].value + next(isolate.imap(train, grid, memory=0.5)).value
ranks: list[float] = isolate.launch(train, 0.1, ranks=2, devices=isolate.devices())
bare: isolate.Results = results
with isolate.Pool(n_jobs=2, devices="cpu") as pool:
    value: float = pool.options(memory="1GB").submit(train, lr=0.1).result()
    pool.options(retries=1)  # wrong

isolate.map(train, grid, per_devices=2)  # wrong
isolate.map(train, grid, per_device="many")  # wrong
isolate.map(train, grid, on_error="ignore")  # wrong
isolate.map(train, grid, devices=2)  # wrong
isolate.imap(train, grid, retries="3")  # wrong
isolate.Pool(resume="sweep.db")  # wrong
isolate.launch(train, ranks=2, reuse="yes")  # wrong
isolate.optimize(results.to_pandas(), train, trial_timout=5)  # wrong
results.best("max").value.upper()  # wrong
"""


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "checker", [["mypy", "--strict", "--follow-imports=silent", "--no-site-packages"], ["basedpyright"]]
)
def test_a_type_checker_finds_each_mistake_and_nothing_else(tmp_path, checker):
    (tmp_path / "sweep.py").write_text(SCRIPT)
    (tmp_path / "pyrightconfig.json").write_text(
        f'{{"typeCheckingMode": "standard", "extraPaths": ["{ROOT}"]}}'
    )
    command, env = [sys.executable, "-m", *checker, "sweep.py"], os.environ | {"MYPYPATH": str(ROOT)}
    said = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    found = {int(line) for line in re.findall(r"sweep.py:(\d+)[:\d -]*error", said)}
    assert found == {n for n, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# wrong")}, said


@pytest.mark.parametrize("name", ["map", "imap", "Pool", "launch", "optimize"])
def test_signatures_and_help_have_the_options_that_apply(name):
    entry = getattr(isolate, name)
    applying = OPTIONS.keys() - (set() if name.endswith("map") else {"unpack", "on_error", "resume", "prune"})
    applying -= {"minimize", "maximize"} if name in ("Pool", "launch") else set()
    assert inspect.signature(entry).parameters.keys() & OPTIONS.keys() == applying
    assert "per_device: Trials at once on each GPU" in pydoc.render_doc(entry)


@pytest.mark.frameworks
def test_tab_completes_options(script):
    code = """
        from IPython.core.completer import provisionalcompleter
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("import isolate")
        for call in ("map(abs, [1], ", "imap(abs, [1], ", "Pool(", "launch(abs, ", "optimize(None, abs, "):
            line = f"isolate.{call}per_d"
            with provisionalcompleter():
                tell(sorted({found.text for found in shell.Completer.completions(line, len(line))}))
    """
    assert script(code, env={"IPYTHONDIR": "ipython"}).finish() == [["per_device="]] * 5
